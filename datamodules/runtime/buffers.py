"""The memory that batches are built in, and their way from a worker process to the main one.

Fresh memory costs a page fault for every 4 KB, which for large images rivals decoding
them. So a worker builds its batches in a few shared buffers that it reuses, and the main process
copies each batch out, which is some twenty times cheaper.
"""

import math
import shutil
import weakref
from collections import deque
from contextlib import suppress
from functools import cache
from typing import TypeVar

import numpy as np
import torch

from datamodules.io.notices import warn
from datamodules.runtime.torch_private import map_leaves, shared_bytes
from datamodules.store.shards import as_array, as_tensor

T = TypeVar("T")

PREFETCH = 2  # batches that each worker is ahead
_INLINE_BYTES = 1 << 16  # below this, a copy through the pipe is cheaper still
_RECYCLED_BYTES = 1 << 20


class PrivateBuffers:
    """Memory of this process. Large blocks come back for reuse once no tensor refers to them."""

    def __init__(self) -> None:
        self._free = deque[np.ndarray](maxlen=12)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _RECYCLED_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        block = self._take(size)
        loan = block[:size]
        weakref.finalize(loan, self._free.append, block)
        return torch.from_numpy(loan).view(dtype).view(shape)

    def release(self) -> None:
        self._free.clear()

    def _take(self, size: int) -> np.ndarray:
        for _ in range(len(self._free)):
            with suppress(IndexError):  # another thread was faster
                block = self._free.popleft()
                if size <= len(block) <= 1.25 * size:
                    return block
                self._free.append(block)
        return np.empty(_with_room(size), np.uint8)


class SharedBuffers:
    """A worker's: a set for each batch that can be under way, and one that is being copied."""

    def __init__(self) -> None:
        self._sets = deque[list[torch.Tensor]]([] for _ in range(PREFETCH + 1))
        self._taken = 0

    def begin_batch(self) -> None:
        """The oldest set is free again."""
        self._sets.rotate()
        self._taken = 0

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _INLINE_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        buffers, at = self._sets[0], self._taken
        if at == len(buffers) or len(buffers[at]) < size:
            buffers[at : at + 1] = [shared_bytes(_with_room(size))]
        self._taken += 1
        return buffers[at][:size].view(dtype).view(shape)

    def send(self, result: T) -> T:
        """Makes it ready for the pipe: a tensor that is not in these buffers travels as numpy."""
        return map_leaves(torch.Tensor, lambda t: t if t.is_shared() else as_array(t), result)


class Receiver:
    """The main process's end: it makes what the workers send its own."""

    def __init__(self, buffers: PrivateBuffers, workers: int) -> None:
        self._buffers, self._workers = buffers, workers
        # Held so that the workers' buffers stay mapped until their next use.
        self._mapped = deque[torch.Tensor](maxlen=4 * (PREFETCH + 1) * workers)
        self._has_received = False

    def receive(self, result: T, *, copied: bool) -> T:
        """`copied` says that the large tensors are out of the shared buffers already."""
        if not self._has_received:
            self._has_received, sizes = True, list[int]()
            map_leaves(torch.Tensor, lambda tensor: sizes.append(tensor.nbytes), result)
            # As much again for validation, and all that for a second rank.
            has_room_in_shm(4 * sum(sizes) * (PREFETCH + 1) * self._workers)
        if not copied:
            result = map_leaves(torch.Tensor, self._copy, result)
        return map_leaves(np.ndarray, as_tensor, result)

    def release(self) -> None:
        self._mapped.clear()

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        self._mapped.append(tensor)
        own = self._buffers.allocate((tensor.numel(),), tensor.dtype)
        own = own.as_strided(tensor.shape, tensor.stride())
        np.copyto(as_array(own), as_array(tensor))  # on this thread alone
        return own


def has_room_in_shm(size: int) -> bool:
    """Warns, once in a process, if /dev/shm has fewer bytes free."""
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError:  # not Linux
        return True
    if free < size:
        _warn_of_small_shm()
    return free >= size


@cache
def _warn_of_small_shm() -> None:
    warn(
        "/dev/shm is small, or nearly full. Batches take another way and training goes on, but "
        "NCCL and other data loaders need it. In Docker, raise it with --shm-size=8g."
    )


def _with_room(size: int) -> int:
    """For a slightly larger bucket."""
    return size + size // 8
