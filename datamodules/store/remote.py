"""A shard on a server, whose rows are fetched one at a time."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from datamodules.io.storage import DataPath
from datamodules.io.versions import Version
from datamodules.store.shards import DTYPES, KEYS, STARTS, parse_header

_TINY_ROW_BYTES, _TINY_SHARE = 16, 0.005


def remote_tensors(file: DataPath, size: int) -> dict[str, Any]:
    """A remote shard's tensors by name. Only those of next to no bytes are read at once."""
    first, version = file.read_with_version(0, 8)
    start = 8 + int.from_bytes(first, "little")
    if version.size != size or start > size:
        raise ValueError("it has another size")
    tensors: dict[str, Any] = {}
    for name, entry in parse_header(file.read_of(version, 8, start - 8), size - start).items():
        (begin, end), (rows, *shape) = entry["data_offsets"], entry["shape"]
        own = _RemoteTensor(file, version, start + begin, np.dtype(DTYPES[entry["dtype"]]), shape)
        is_tiny = own.row_bytes <= _TINY_ROW_BYTES and end - begin <= _TINY_SHARE * size
        tensors[name] = own[0:rows] if name == STARTS or (is_tiny and name != KEYS) else own
    return tensors


@dataclass
class _RemoteTensor:
    file: DataPath
    version: Version
    start: int
    dtype: np.dtype
    row_shape: list[int]

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def __getitem__(self, rows: int | slice) -> np.ndarray:
        if not isinstance(rows, slice):
            return self[rows : rows + 1][0]
        first, count = int(rows.start), int(rows.stop - rows.start)
        offset = self.start + first * self.row_bytes
        content = self.file.read_of(self.version, offset, count * self.row_bytes)
        return np.frombuffer(content, self.dtype).reshape(count, *self.row_shape)
