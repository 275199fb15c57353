"""Every use of a part of torch that is not public. Check these when torch's bounds change."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

T = TypeVar("T")

_CLOSE_ON_EXEC = 1


def shared_bytes(size: int) -> torch.Tensor:
    """New shared memory. On Linux it has no name, and takes none of /dev/shm's room."""
    # Through libc, since conda's Python has no os.memfd_create.
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    if create and (descriptor := create(b"t2i-batch", _CLOSE_ON_EXEC)) >= 0:
        with open(descriptor, "wb") as file:
            file.truncate(size)
            storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)  # type: ignore[attr-defined]
    else:
        storage = torch.UntypedStorage._new_shared(size)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def map_leaves(kind: type[T], function: Callable[[T], object], tree: Any) -> Any:
    """The same dicts, lists and tuples, with `function` applied to each value of that kind."""
    return tree_map_only(kind, function, tree)


def default_store() -> dist.Store:
    """The key-value store through which the process group met."""
    return dist.distributed_c10d._get_default_store()
