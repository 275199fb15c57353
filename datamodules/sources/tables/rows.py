"""What every layout yields: some rows, under the file's own column names."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.sources.reading import ReadContext
from datamodules.sources.tables.cells import Cells, PythonCells, cells_of

# Columns in which a layout gives the image and the captions that it has found by itself.
IMAGE, CAPTIONS = "(the image)", "(the captions)"
MEMBER_KEY = "(the key)"  # of a shard's sample
LABEL, REPEATS = "(the label)", "(the repeats)"
ROWS_AT_ONCE, ROWS_WITH_IMAGES = 1 << 15, 128

Row = Mapping[str, Any]


@lru_cache(maxsize=1 << 15)
def plain(name: object) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold()) if name not in _OF_LAYOUTS else str(name)


_OF_LAYOUTS = (IMAGE, CAPTIONS, MEMBER_KEY, LABEL, REPEATS)


def find_name(names: Iterable[str], wanted: str) -> str | None:
    """`wanted` itself, or else the first name that differs from it only in its spelling."""
    alike = [name for name in names if plain(name) == plain(wanted)]
    return wanted if wanted in alike else next(iter(alike), None) if plain(wanted) else None


class Rows:
    """Layouts make them with the `rows_of_...` functions below."""

    def __init__(
        self,
        numbers: np.ndarray,
        names: Sequence[str],
        cells: Callable[[str], Cells],
        row: Callable[[int], Row],
        is_table: bool = False,
    ) -> None:
        """`row` gives a row as it was written. In a table, all rows have the same columns."""
        self.numbers, self.names, self.is_table = numbers, names, is_table
        self.places = np.arange(len(numbers))  # among the rows that these were taken from
        self._cells, self._row, self._is_whole = cells, row, True
        self._by_plain_name = {plain(name): name for name in reversed(names)}
        self._exact_names, self._columns = set(names), dict[str, Cells]()

    def __len__(self) -> int:
        return len(self.numbers)

    def row(self, at: int) -> Row:
        return self._row(int(self.places[at]))

    def column(self, name: str) -> Cells | None:
        """By its exact name, else in any spelling, else as a path such as "scores.aesthetic"."""
        found = name if name in self._exact_names else self._by_plain_name.get(plain(name) or "?")
        if found is None:
            outer, dot, inner = name.rpartition(".")
            fields = cells.fields() if dot and (cells := self.column(outer)) else {}
            return fields.get(find_name(fields, inner) or "")
        if found not in self._columns:
            self._columns[found] = self._cells(found)
        cells = self._columns[found]
        return cells if self._is_whole else cells.take(self.places)

    def take(self, at: np.ndarray) -> "Rows":
        if len(at) == len(self) and (at == np.arange(len(at))).all():
            return self
        return self._taken(self.numbers[at], self.places[at])

    def as_written(self) -> "Rows":
        """These rows parsed by Python, which keeps each number's spelling and all its digits."""
        return _of_dicts(self.numbers, list(map(self.row, range(len(self)))))

    def _taken(self, numbers: np.ndarray, places: np.ndarray) -> "Rows":
        taken = copy.copy(self)
        vars(taken).update(numbers=numbers, places=places, _is_whole=False)
        return taken


def rows_of_arrow(
    table: pa.RecordBatch,
    numbers: np.ndarray,
    *,
    is_untyped: bool = False,
    row: Callable[[int], Row] | None = None,
) -> Rows:
    """`numbers` are the rows' lines, for messages. `row` is for rows that may lack a column."""
    places = {name: place for place, name in enumerate(table.schema.names)}
    return Rows(
        numbers,
        list(places),
        lambda name: cells_of(table.column(places[name]), is_untyped),
        row or (lambda at: table.slice(at, 1).to_pylist()[0]),
        is_table=row is None,
    )


def rows_of_batches(batches: Iterable[pa.RecordBatch], context: ReadContext) -> Iterator[Rows]:
    """From a file that Arrow reads. Its rows count from 0."""
    context.info.unit, first = "row", 0
    for batch in batches:
        yield rows_of_arrow(batch, first + np.arange(len(batch)))
        first += len(batch)


def rows_at_once(schema: pa.Schema) -> int:
    has_images = any("binary" in str(field.type) for field in schema)
    return ROWS_WITH_IMAGES if has_images else ROWS_AT_ONCE


def rows_of_dicts(
    numbered: Iterable[tuple[int, Any]], context: ReadContext, at_once: int = ROWS_AT_ONCE
) -> Iterator[Rows]:
    """From (the row's line or number, a dict), in batches."""
    numbered = iter(numbered)
    while batch := list(islice(numbered, at_once)):
        for number, row in batch:
            if type(row) is not dict and not isinstance(row, Mapping):
                found = type(row).__name__
                raise context.error(number, f"a record must have named fields; this is a {found}.")
        yield _of_dicts(np.array([number for number, _ in batch]), [row for _, row in batch])


def _of_dicts(numbers: np.ndarray, dicts: list[Row]) -> Rows:
    names = [name for keys in dict.fromkeys(map(tuple, dicts)) for name in keys]
    names = list(dict.fromkeys(name for name in names if isinstance(name, str)))

    def cells(name: str) -> Cells:
        if sum(plain(other) == plain(name) for other in names) == 1:
            return PythonCells([row.get(name) for row in dicts])
        return PythonCells([row.get(find_name(row, name) or name) for row in dicts])

    return Rows(numbers, names, cells, dicts.__getitem__)
