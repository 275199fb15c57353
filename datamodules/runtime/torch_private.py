"""Every use of a part of torch that is not public. Check these when torch's bounds change."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

T = TypeVar("T")


def shared_bytes(size: int) -> torch.Tensor:
    """New shared memory. `share_memory_` would first make private memory, and copy it over."""
    storage = torch.UntypedStorage._new_shared(size)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def map_leaves(kind: type[T], function: Callable[[T], object], tree: Any) -> Any:
    """The same dicts, lists and tuples, with `function` applied to each value of that kind."""
    return tree_map_only(kind, function, tree)


def default_store() -> dist.Store:
    """The key-value store through which the process group met."""
    return dist.distributed_c10d._get_default_store()
