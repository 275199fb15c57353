"""The memory that batches are built in, and their way from a worker process to the main one.

Fresh memory costs a page fault for every 4 KB, which for large images rivals decoding
them. So a worker builds its batches in a few shared buffers that it reuses, and the main process
copies each batch out, which is some twenty times cheaper.
"""

import math
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

PREFETCH = 2  # batches that each worker is ahead
_INLINE_BYTES = 1 << 16  # below this, a copy through the pipe is cheaper still
_RECYCLED_BYTES = 1 << 20
_free = deque[np.ndarray](maxlen=12)


class _Ring:
    """A set of buffers for each batch that can be under way, and one for the batch being copied."""

    def __init__(self) -> None:
        self._sets = deque[list[torch.Tensor]]([] for _ in range(PREFETCH + 1))
        self._taken = 0

    def turn(self) -> None:
        self._sets.rotate()
        self._taken = 0

    def take(self, size: int) -> torch.Tensor:
        buffers, at = self._sets[0], self._taken
        if at == len(buffers) or len(buffers[at]) < size:  # with room for a slightly larger bucket
            storage = torch.UntypedStorage._new_shared(size + size // 8)
            buffers[at : at + 1] = [torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)]
        self._taken += 1
        return buffers[at][:size]


_ring: _Ring | None = None  # only in this package's own worker processes


def begin_batch() -> None:
    """In a worker process: the oldest buffers are free again."""
    global _ring
    _ring = _ring or _Ring()
    _ring.turn()


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if _ring is not None and size >= _INLINE_BYTES:
        return _ring.take(size).view(dtype).view(shape)
    return _private(size).view(dtype).view(shape)


def _private(size: int) -> torch.Tensor:
    """Bytes of this process. Large blocks come back for reuse once no tensor refers to them."""
    if size < _RECYCLED_BYTES:
        return torch.from_numpy(np.empty(size, np.uint8))
    for _ in range(len(_free)):
        with suppress(IndexError):  # another thread was faster
            if size <= len(block := _free.popleft()) <= 1.25 * size:
                break
            _free.append(block)
    else:
        block = np.empty(size + size // 8, np.uint8)
    loan = block[:size]
    weakref.finalize(loan, _free.append, block)
    return torch.from_numpy(loan)


def send(result: Any) -> Any:
    """In a worker process: small tensors travel as numpy arrays."""
    return tree_map_only(
        torch.Tensor, lambda t: t.numpy() if t.nbytes < _INLINE_BYTES else t, result
    )


def receive(result: Any, mapped: deque[torch.Tensor]) -> Any:
    """Copies tensors out of a worker's buffers. In `mapped`, those stay mapped for the next use."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        mapped.append(tensor)
        own = _private(tensor.nbytes).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
        np.copyto(own.numpy(), tensor.numpy())  # on this thread alone
        return own

    return tree_map_only(torch.Tensor, copy, result)
