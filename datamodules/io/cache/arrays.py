"""Arrays with an entry for each record, which are too large for every process to hold.

They are kept in the cache and memory-mapped, so the ranks and workers of a node share one copy.
A small data set does without, and so does one whose cache cannot be written.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from datamodules.io.cache.entries import CannotWrite, cached, mark_used
from datamodules.io.storage import DataPath

MANY_RECORDS = 50_000
_FILE, _TABLE = "array.npy", "table.arrow"
_ROWS_IN_A_PIECE = 1 << 18  # finding a row takes longer with each piece
_IN_USE: WeakValueDictionary[int, "_Mapped"] = WeakValueDictionary()


def kept(
    purpose: str, state: str | None, options: object, compute: Callable[[], np.ndarray]
) -> np.ndarray:
    """What `compute` gives, which one process works out for all, and for later runs.

    It must depend on nothing but `state` and `options`. With a state of None, nothing is kept.
    """
    if state is None:
        return compute()
    compute = cache(compute)

    def build(entry: Path) -> None:
        np.save(entry / _FILE, compute())

    try:
        return _mapped(cached(purpose, None, repr((state, options)), None, build) / _FILE)
    except CannotWrite:
        return compute()


def shared(array: np.ndarray) -> np.ndarray:
    """A read-only copy that all processes map. For what is quick to make, and dear to hold."""
    if len(array) < MANY_RECORDS or getattr(array, "file", None):
        return array
    content = xxh3_128(np.ascontiguousarray(array).data).hexdigest()
    return kept("shared", content, (array.dtype.str, array.shape), lambda: array)


def state_of_arrays(*arrays: np.ndarray) -> str | None:
    """For `kept`, of what is worked out from kept or shared arrays. None if any is neither."""
    files = [getattr(array, "file", None) for array in arrays]
    return repr([file.parts[-3:-1] for file in files if file]) if all(files) else None


class KeptTable:
    """Columns of text or lists, kept as `kept` keeps an array, and written a piece at a time."""

    def __init__(
        self, purpose: str, state: str | None, pieces: Callable[[], Iterable[pa.Table]]
    ) -> None:
        def build(entry: Path) -> None:
            with (entry / _TABLE).open("wb") as file:
                _write_stream(pieces(), file)

        with suppress(CannotWrite):
            if state is not None:
                self._bytes = _mapped(cached(purpose, None, state, _TABLE, build) / _TABLE)
                return
        _write_stream(pieces(), sink := pa.BufferOutputStream())
        self._bytes = np.frombuffer(sink.getvalue(), np.uint8)

    def __getstate__(self) -> dict[str, object]:
        return {"_bytes": self._bytes}

    @cached_property
    def columns(self) -> dict[str, pa.ChunkedArray]:
        table = pa.ipc.open_stream(pa.py_buffer(self._bytes)).read_all()
        return dict(zip(table.column_names, table.columns, strict=True))


def _write_stream(pieces: Iterable[pa.Table], sink: Any) -> None:
    pieces = iter(pieces)
    waiting = next(pieces)
    with pa.ipc.new_stream(sink, waiting.schema) as stream:
        for piece in pieces:
            if len(waiting := pa.concat_tables([waiting, piece])) >= _ROWS_IN_A_PIECE:
                stream.write_table(waiting.combine_chunks())
                waiting = waiting[:0]
        stream.write_table(waiting.combine_chunks())


def mark_arrays_used() -> None:
    """Or another job on a shared cache would remove them after a week."""
    for reference in _IN_USE.valuerefs():
        if (array := reference()) is not None and array.file:
            mark_used(array.file.parent)


class _Mapped(np.ndarray):
    """A worker that is spawned maps the file itself, instead of getting a copy."""

    file: Path | None = None  # its parts and copies have none

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.file and self.file.exists():
            return _mapped, (self.file,)
        return np.asarray(self).__reduce_ex__(protocol)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]  # the result of a sum or a comparison is a plain one


def _mapped(file: Path) -> np.ndarray:
    """Not through np.load, whose map would hold a file handle."""
    with file.open("rb") as header:
        if file.name == _FILE:
            np.lib.format.read_magic(header)
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(header)
        else:
            shape, is_fortran, dtype = (-1,), False, np.dtype(np.uint8)
        values = np.frombuffer(DataPath.of(file).map()[header.tell() :], dtype)
    array = values.reshape(shape, order="F" if is_fortran else "C").view(_Mapped)
    array.file, _IN_USE[id(array)] = file, array
    return array
