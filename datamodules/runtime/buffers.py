"""The memory that batches are built in, and their way from a worker process to the main one.

Fresh memory costs a page fault for every 4 KB, which for large images rivals decoding
them. So a worker builds its batches in a few shared buffers that it reuses, and the main process
copies each batch out, which is some twenty times cheaper.
"""

import math
import os
import shutil
import uuid
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

from datamodules.io.notices import warn
from datamodules.runtime.torch_private import shared_bytes
from datamodules.store.shards import as_array, as_tensor

T = TypeVar("T")

PREFETCH = 2  # batches that each worker is ahead
_INLINE_BYTES = 1 << 16  # below this, a copy through the pipe is cheaper still
_RECYCLED_BYTES = 1 << 20
_Place = tuple[int, int, int]  # the worker, the set, and the buffer in it
_IN_MAIN_PROCESS: weakref.WeakValueDictionary[str, "SharedBuffers"] = weakref.WeakValueDictionary()


def map_leaves(kind: type | tuple[type, ...], function: Callable[[Any], object], tree: Any) -> Any:
    """A copy of nested dicts and named tuples, with `function` applied to values of that kind."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(kind, function, value) for key, value in tree.items()}
    if hasattr(tree, "_make"):
        return tree._make(map_leaves(kind, function, value) for value in tree)
    return tree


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
    """A worker's: a set for each batch that can be under way, and one that is being copied.

    Each worker gets a copy of this object, and the main process keeps their buffers mapped in its
    own. To hand over a buffer takes a millisecond, so that is done once, and not with each batch.
    """

    def __init__(self) -> None:
        self._name, self._batches, self._taken = uuid.uuid4().hex, 0, 0
        self._buffers: dict[_Place, torch.Tensor] = {}
        self._unsent: set[_Place] = set()
        _IN_MAIN_PROCESS[self._name] = self

    def begin_batch(self) -> None:
        """The oldest set is free again."""
        self._batches, self._taken = self._batches + 1, 0

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _INLINE_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        place, self._taken = self._place(self._taken), self._taken + 1
        if place not in self._buffers or len(self._buffers[place]) < size:
            self._buffers[place] = shared_bytes(_with_room(size))
            self._unsent.add(place)
        return self._buffers[place][:size].view(dtype).view(shape)

    def send(self, result: T) -> T:
        """Makes it ready for the pipe: a tensor that is not in these buffers travels as numpy."""
        places = {
            self._buffers[own].data_ptr(): own for own in map(self._place, range(self._taken))
        }

        def packed(tensor: torch.Tensor) -> object:
            if (place := places.get(tensor.data_ptr())) is None:
                return as_array(tensor)
            buffer = self._buffers[place] if place in self._unsent else None
            self._unsent.discard(place)
            return _CalledOnArrival(
                _tensor_in_buffer,
                (self._name, place, buffer, tensor.dtype, tensor.shape, tensor.stride()),
            )

        return map_leaves(torch.Tensor, packed, result)

    def mapped(self, place: _Place, buffer: torch.Tensor | None) -> torch.Tensor:
        """In the main process: the buffer that has just come, or else the one that came earlier."""
        if buffer is not None:
            self._buffers[place] = buffer
        return self._buffers[place]

    def _place(self, number: int) -> _Place:
        return os.getpid(), self._batches % (PREFETCH + 1), number


@dataclass
class _CalledOnArrival:
    """It comes out of the pipe as its result."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.function, self.arguments


def _tensor_in_buffer(
    name: str,
    place: _Place,
    buffer: torch.Tensor | None,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    return _IN_MAIN_PROCESS[name].mapped(place, buffer)[:size].view(dtype).as_strided(shape, stride)


class Receiver:
    """The main process's end: it makes what the workers send its own."""

    def __init__(self, buffers: PrivateBuffers, workers: int) -> None:
        self._buffers, self._workers, self._has_received = buffers, workers, False

    def receive(self, result: T, *, copied: bool) -> T:
        """`copied` says that the large tensors are out of the shared buffers already."""
        if not self._has_received:
            self._has_received, sizes = True, list[int]()
            map_leaves(torch.Tensor, lambda tensor: sizes.append(tensor.nbytes), result)
            # As much again for validation, and all that for a second rank.
            has_room_in_shm(4 * sum(sizes) * (PREFETCH + 1) * self._workers)

        def own(value: torch.Tensor | np.ndarray) -> torch.Tensor:
            if isinstance(value, np.ndarray):
                return as_tensor(value)
            return value if copied else self._copy(value)

        return map_leaves((torch.Tensor, np.ndarray), own, result)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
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
