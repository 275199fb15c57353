"""The columns that a store's index holds."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.io.cache.arrays import KeptTable
from datamodules.sources.columns import Column
from datamodules.sources.fields import ColumnField
from datamodules.sources.tables.column_types import WIDE
from datamodules.sources.tables.records import CELLS


@dataclass
class StoredColumn(Column):
    stored: ColumnField
    cells: KeptTable
    records: np.ndarray  # the position of each of its cells
    length: int
    digest: str

    def __post_init__(self) -> None:
        kind, shape = self.stored.kind, list(self.stored.shape) or ""
        kinds = [f"float{shape}", WIDE] if kind == "double" else [f"{kind}{shape}"]
        self.kinds = [dict.fromkeys(kinds, ("the store", ""))]

    def pieces(self, field: ColumnField) -> Iterator[pa.Array]:
        rows = np.full(self.length, -1, np.int32)
        rows[self.records] = np.arange(len(self.records))
        for cells in self._cells.take(pa.array(rows, mask=rows < 0)).chunks:
            if pa.types.is_list(cells.type):
                yield pc.binary_join(cells.cast(pa.list_(pa.string())), ",")
            elif (field.dtype is None) != (self.stored.dtype is None):
                yield cells.cast(pa.float64() if field.dtype else pa.string())
            else:
                yield cells

    def value(self, index: int, field: ColumnField) -> Any:
        cell = self._cells[int(self.records.searchsorted(np.int32(index)))].as_py()
        if field.kind == "json":
            return json.loads(cell)
        return np.array(cell, field.dtype).reshape(field.shape) if field.shape else cell

    @property
    def _cells(self) -> pa.ChunkedArray:
        return self.cells.columns[CELLS + self.stored.key]
