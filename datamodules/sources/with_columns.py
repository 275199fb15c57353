"""Sources whose records have columns: to filter by, to weigh by, to join on, and to pass on."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError, gist
from datamodules.io.cache.arrays import kept, shared
from datamodules.sources.account import EXAMPLES, Account
from datamodules.sources.columns import Column, ComputedText, number_values
from datamodules.sources.fields import ColumnField
from datamodules.sources.filters import Condition, Filters, kind_of, passing
from datamodules.sources.source import Source
from datamodules.sources.tables.cells import as_mask
from datamodules.sources.tables.column_types import column_field
from datamodules.sources.wanted import SOURCE_KEY

SIDES = ("height", "width")  # in filters, these are the image's own
Captions = tuple[list[str], list[float] | None]  # with their weights, unless all are equal


class JoinedCaptions(Protocol):
    def __call__(self, index: int, own: Callable[[int], Captions]) -> Captions: ...


class SourceWithColumns(Source):
    joined_captions: JoinedCaptions | None = None

    @abstractmethod
    def _own_column(self, name: str) -> Column: ...

    @abstractmethod
    def _own_captions(self, index: int) -> Captions: ...

    @cached_property
    def known_columns(self) -> dict[str, Column]:
        """The columns of side tables, and those of its own that were asked for."""
        return {SOURCE_KEY: ComputedText(self._source_keys, self.digest)}

    @cached_property
    def selection(self) -> Account:
        """What joins and filters leave out."""
        return Account()

    @cached_property
    def _masks(self) -> list[np.ndarray]:
        """Each is True for the records that a join or the filters leave out."""
        return []

    def column(self, name: str) -> Column:
        if name not in self.known_columns:
            self.known_columns[name] = self._own_column(name)
        return self.known_columns[name]

    def usable(self) -> np.ndarray:
        usable = np.ones(len(self), bool)
        for is_left_out in self._masks:
            usable &= ~is_left_out
        return usable

    def leave_out(self, reason: str, is_left_out: np.ndarray) -> None:
        self._masks.append(is_left_out := shared(self.usable() & is_left_out))
        self._count_in(self.selection, reason, is_left_out)

    def captions(self, index: int) -> list[str]:
        return self._captions(index)[0]

    def first_caption(self, index: int) -> str:
        return next(iter(self._own_captions(index)[0]), "") if self.fields.has_prompts else ""

    def caption_counts(self, indices: np.ndarray) -> np.ndarray:
        return np.array([len(self.captions(index)) for index in indices.tolist()])

    def caption_weights(self, index: int) -> list[float] | None:
        return self._captions(index)[1] if self.has_weights else None

    def columns(self, index: int) -> dict[str, Any]:
        return {own.key: self.column(own.column).value(index, own) for own in self.fields.columns}

    @property
    def extra_digests(self) -> dict[str, str]:
        columns = (field.column for field in self.fields.columns)
        return {f"column {name}": self.column(name).digest for name in columns}

    def numbers_in(self, column: str) -> np.ndarray:
        (field,) = column_fields({"": column}, [self])
        if field.shape or field.kind in ("texts", "json"):
            raise DataError(
                f'{self.name}: "{column}" holds lists or objects. Name a column of numbers.'
            )
        try:
            return self._of_cells(
                "numbers",
                replace(field, kind="float" if field.kind == "text" else field.kind),
                None,
                lambda cells: cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False),
                np.float64,
            )
        except pa.ArrowInvalid as error:
            raise DataError(
                f'{self.name}: "{column}" must hold numbers ({gist(error)}). Mend that cell.'
            ) from error

    def classes_in(self, column: str, indices: np.ndarray) -> np.ndarray:
        (field,) = column_fields({"": column}, [self])
        cells = self.column(column)

        def compute() -> np.ndarray:
            return number_values(pa.chunked_array(cells.pieces(field)))

        classes = kept("classes", self.state, cells.digest, compute)[indices]
        self._refuse_nulls(column, indices[classes < 0])
        return classes

    def apply(self, filters: Filters) -> None:
        if filters:
            self.leave_out("by filters", ~passing(filters, self._records_that_meet))
            if not self.usable().any():
                raise DataError(f"filters leave nothing of {self.name}. Loosen them.")

    def declare_columns(self, fields: Sequence[ColumnField], indices: np.ndarray) -> None:
        """Passes these on to batches. The records at `indices` must have a value in each."""
        by_key = {field.key: field for field in (*self.fields.columns, *fields)}
        self.fields = replace(self.fields, columns=tuple(by_key.values()))
        for field in (field for field in fields if field.kind != "json"):  # JSON has a null
            is_null = self._of_cells("nulls", field, None, lambda cells: as_mask(cells.is_null()))
            if is_null.any():
                self._refuse_nulls(field.column, indices[is_null[indices]])

    def _captions(self, index: int) -> Captions:
        if self.joined_captions:
            return self.joined_captions(index, self._own_captions)
        return self._own_captions(index)

    def _refuse_nulls(self, column: str, lacking: np.ndarray) -> None:
        if len(lacking):
            raise DataError(
                f'{self.describe(lacking[0])}: "{column}" has no value (records without one: '
                f"{len(lacking):,}). Fill it in, or leave those out with a filter on that column, "
                "which no empty cell passes."
            )

    def _count_in(self, account: Account, reason: str, is_left_out: np.ndarray) -> None:
        records = np.flatnonzero(is_left_out)
        examples = (self.describe(index).rpartition("/")[2] for index in records[:EXAMPLES])
        account.leave_out(reason, *examples, count=len(records))

    def _of_cells(
        self,
        purpose: str,
        field: ColumnField,
        condition: Condition | None,
        compute: Callable[[pa.Array], np.ndarray],
        dtype: Any = bool,
    ) -> np.ndarray:
        """For each record, what `compute` makes of its cell."""
        column = self.column(field.column)
        results = map(compute, column.pieces(field))
        options = (column.digest, field.column, field.kind, condition)
        return kept(purpose, self.state, options, lambda: self._filled(results, dtype))

    def _records_that_meet(self, condition: Condition) -> np.ndarray:
        if condition.column in SIDES and (sizes := self.sizes()) is not None:
            sides = np.ascontiguousarray(sizes[:, SIDES.index(condition.column)])
            return condition.holds(pa.array(sides)) & (sides > 0)
        (field,) = column_fields({"": condition.column}, [self])
        asked = kind_of(condition.values[0]) if condition.values else field.kind
        if field.shape or field.kind in ("texts", "json"):
            raise DataError(
                f"The filter {condition} is on lists or objects. Filter on single values."
            )
        if field.kind == "text" and asked == "float":  # numbers that were saved in quotes
            try:
                return self._of_cells(
                    "filter", replace(field, kind=asked), condition, condition.holds
                )
            except pa.ArrowInvalid as error:
                raise DataError(
                    f'{self.name}: the filter {condition} needs numbers in "{field.column}" '
                    f"({gist(error)}). Mend that cell, or compare with text."
                ) from error
        if asked != field.kind and not (asked == "float" and field.kind in ("int", "double")):
            holds = {"text": "text", "bool": "booleans"}.get(field.kind, "numbers")
            raise DataError(
                f'{self.name}: "{field.column}" holds {holds}, which the filter {condition} cannot '
                "be compared with. Give it a value of that type."
            )
        return self._of_cells("filter", field, condition, condition.holds)


def column_fields(
    columns: Mapping[str, str], sources: Sequence[SourceWithColumns]
) -> list[ColumnField]:
    """For {batch key: column}, with types that fit all these sources."""
    return [
        column_field(key, column, (own for each in sources for own in each.column(column).kinds))
        for key, column in columns.items()
    ]
