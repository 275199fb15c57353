"""Every use of a part of torch that is not public. Check these when torch's bounds change."""

import ctypes
import sys

import torch
import torch.distributed as dist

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


def default_store() -> dist.Store:
    """The key-value store through which the process group met."""
    return dist.distributed_c10d._get_default_store()
