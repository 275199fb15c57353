"""One column of a source's records, wherever its cells lie."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.sources.fields import ColumnField
from datamodules.sources.index.mapped import IndexedFile
from datamodules.sources.keys import hash_of
from datamodules.sources.tables.column_types import Kinds, typed, value_of
from datamodules.sources.tables.records import CELLS

_PIECE = 1 << 20


class Column(ABC):
    kinds: Sequence[Kinds]  # what `column_field` takes its type from
    digest: str  # of its cells

    @abstractmethod
    def pieces(self, field: ColumnField) -> Iterator[pa.Array]:
        """A cell for each record, as that type."""

    @abstractmethod
    def value(self, index: int, field: ColumnField) -> Any:
        """One record's cell, as a batch holds it."""


@dataclass
class IndexedColumn(Column):
    """A column of the data's own files."""

    name: str
    indexes: Sequence[IndexedFile]
    locate: Callable[[int], tuple[IndexedFile, int]]

    def __post_init__(self) -> None:
        self.kinds = [indexed.info.kinds.get(self.name, {}) for indexed in self.indexes]
        digests = [indexed.info.digests.get(CELLS + self.name) for indexed in self.indexes]
        self.digest = f"{hash_of(repr(digests)):x}"

    def pieces(self, field: ColumnField) -> Iterator[pa.Array]:
        for indexed, kinds in zip(self.indexes, self.kinds, strict=True):
            for cells in indexed.table[CELLS + self.name].chunks:
                yield typed(cells.field("text"), field, kinds)

    def value(self, index: int, field: ColumnField) -> Any:
        indexed, row = self.locate(index)
        return value_of(indexed.table[CELLS + self.name][row].as_py(), field)


@dataclass
class ComputedText(Column):
    """Text that is worked out from the records, as `source_key` is."""

    compute: Callable[[], Iterator[pa.Array]]
    digest: str
    kinds = ({"text": ("", "")},)

    def __getstate__(self) -> dict[str, object]:
        return {"compute": self.compute, "digest": self.digest}

    def pieces(self, field: ColumnField) -> Iterator[pa.Array]:
        return (
            piece if field.dtype is None else piece.cast(pa.float64()) for piece in self.compute()
        )

    def value(self, index: int, field: ColumnField) -> Any:
        return self._cells[index].as_py()

    @cached_property
    def _cells(self) -> pa.ChunkedArray:
        return pa.chunked_array(self.compute())


@dataclass
class JoinedColumn(Column):
    """A side table's column. A record with no row there has a null."""

    column: Column
    row_of: np.ndarray  # for each record, or -1
    digest: str

    def __post_init__(self) -> None:
        self.kinds = self.column.kinds

    def pieces(self, field: ColumnField) -> Iterator[pa.Array]:
        pieces = list(self.column.pieces(field))
        is_text = pa.types.is_string(pieces[0].type)
        cells = pa.concat_arrays(
            [own.cast(pa.large_string()) if is_text else own for own in pieces]
        )
        for start in range(0, len(self.row_of), _PIECE):
            rows = np.asarray(self.row_of[start : start + _PIECE])
            yield cells.take(pa.array(rows, mask=rows < 0)).cast(pieces[0].type)

    def value(self, index: int, field: ColumnField) -> Any:
        row = int(self.row_of[index])
        return None if row < 0 else self.column.value(row, field)


def number_values(values: pa.ChunkedArray) -> np.ndarray:
    """Equal values get equal numbers, counted in order of first appearance. A null gets -1."""
    encoded = values.cast(pa.large_string()).dictionary_encode()
    return np.concatenate([chunk.indices.fill_null(-1).to_numpy() for chunk in encoded.chunks])
