"""Indexed files end to end, with their captions, extra columns and filters."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, gist
from datamodules.io.cache.arrays import MANY_RECORDS, kept, shared
from datamodules.io.limits import check_record_count
from datamodules.sources.account import EXAMPLES, Account
from datamodules.sources.fields import ColumnField, Fields
from datamodules.sources.filters import Condition, Filters, kind_of, passing
from datamodules.sources.index.mapped import IndexedFile
from datamodules.sources.keys import hash_of, hashes_of
from datamodules.sources.source import Source
from datamodules.sources.tables.cells import as_mask
from datamodules.sources.tables.column_types import column_field, typed, value_of
from datamodules.sources.tables.records import CELLS, WEIGHTS


class TableSource(Source):
    """By itself, a source of prompts."""

    def __init__(self, indexes: Sequence[IndexedFile], found: Account | None = None) -> None:
        """`found` is the account of the search for these files."""
        self._found = found or Account()
        self.indexes, self.limits, self.fields = list(indexes), indexes[0].limits, Fields(())
        self.name = indexes[0].name + (f" and {len(indexes) - 1} more" if indexes[1:] else "")
        self.layout = ", ".join(dict.fromkeys(indexed.info.layout for indexed in indexes))
        self.digest = hashlib.sha256(
            "".join(own.info.digest for own in indexes).encode()
        ).hexdigest()
        self.has_weights = WEIGHTS in indexes[0].table.column_names
        self.has_split_marks = any(indexed.has_several_splits for indexed in indexes)
        self.may_vary = any(indexed.info.may_vary for indexed in indexes)
        self._starts = [0, *accumulate(map(len, indexes))]
        check_record_count(self.name, len(self))
        states = [indexed.state for indexed in indexes] if len(self) >= MANY_RECORDS else [None]
        self.state = None if None in states else hashlib.sha256(repr(states).encode()).hexdigest()
        self._filtered: np.ndarray | None = None  # True for the records that filters leave out

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def account(self) -> Account:
        account = Account()
        for own in (*(indexed.info.account for indexed in self.indexes), self._found):
            account.add(own)
        if self._filtered is not None:
            self._count_in(account, "by filters", self._filtered)
        return account

    def usable(self) -> np.ndarray:
        usable = np.ones(len(self), bool) if self._filtered is None else ~self._filtered
        for start, indexed in zip(self._starts, self.indexes, strict=False):
            if indexed.other_rows is not None:
                usable[start : start + len(indexed)] &= ~indexed.other_rows
        return usable

    def captions(self, index: int) -> list[str]:
        indexed, row = self._locate(index)
        return indexed.table["captions"][row].as_py()

    def caption_counts(self, indices: np.ndarray) -> np.ndarray:
        places = map(self._locate, indices.tolist())
        return np.array([len(indexed.table["captions"][row]) for indexed, row in places])

    def caption_weights(self, index: int) -> list[float] | None:
        if not self.has_weights:
            return None
        indexed, row = self._locate(index)
        return indexed.table[WEIGHTS][row].as_py()

    def columns(self, index: int) -> dict[str, Any]:
        indexed, row = self._locate(index)
        return {
            field.key: value_of(indexed.table[CELLS + field.column][row].as_py(), field)
            for field in self.fields.columns
        }

    def describe(self, index: int, slot: int = 0) -> str:
        indexed, row = self._locate(index)
        return f"{indexed.name}, {indexed.info.unit} {indexed.table['number'][row]}"

    def files(self) -> list[pa.ChunkedArray]:
        return []

    def groups(self) -> np.ndarray:
        """By prompt."""
        prompts = [pc.list_element(indexed.table["captions"], 0) for indexed in self.indexes]
        return number_values(joined(prompts))

    def target_files(self) -> np.ndarray:
        return self.keys()

    @property
    def extra_digests(self) -> dict[str, str]:
        return self._digests_of(
            {f"column {own.column}": CELLS + own.column for own in self.fields.columns}
        )

    def _digests_of(self, columns: Mapping[str, str]) -> dict[str, str]:
        """For {a name: a column of the index}."""
        digests = (
            [own.info.digests.get(name) for own in self.indexes] for name in columns.values()
        )
        return {name: f"{hash_of(repr(own)):x}" for name, own in zip(columns, digests, strict=True)}

    def _keys(self) -> Iterator[np.ndarray]:
        return self.prompt_keys()

    def prompt_keys(self) -> Iterator[np.ndarray]:
        for indexed in self.indexes:
            yield from (
                hashes_of(pc.list_element(own, 0)) for own in indexed.table["captions"].chunks
            )

    def apply(self, filters: Filters) -> None:
        if filters:
            self._filtered = shared(self.usable() & ~passing(filters, self._records_that_meet))
            if not self.usable().any():
                raise DataError(f"filters leave nothing of {self.name}. Loosen them.")

    def declare_columns(self, fields: Sequence[ColumnField], indices: np.ndarray) -> None:
        """These records must have a value in each."""
        self.fields = replace(self.fields, columns=tuple(fields))
        for field in (field for field in fields if field.kind != "json"):  # JSON has a null
            is_null = self._test_cells("nulls", field, None, lambda cells: as_mask(cells.is_null()))
            if is_null.any():
                lacking = indices[is_null[indices]]
                if len(lacking):
                    raise DataError(
                        f'{self.describe(lacking[0])}: "{field.column}" has no value (records '
                        f"without one: {len(lacking):,}). Fill it in, or leave those out with a "
                        "filter on that column, which no empty cell passes."
                    )

    def _count_in(self, account: Account, reason: str, is_left_out: np.ndarray) -> None:
        records = np.flatnonzero(is_left_out)
        examples = (self.describe(index).rpartition("/")[2] for index in records[:EXAMPLES])
        account.leave_out(reason, *examples, count=len(records))

    def _test_cells(
        self,
        purpose: str,
        field: ColumnField,
        condition: Condition | None,
        test: Callable[[pa.Array], np.ndarray],
    ) -> np.ndarray:
        """For each record, what `test` says of its cell."""

        def results() -> Iterator[np.ndarray]:
            for indexed in self.indexes:
                kinds = indexed.info.kinds.get(field.column, {})
                for cells in indexed.table[CELLS + field.column].chunks:
                    yield test(typed(cells.field("text"), field, kinds))

        options = (field.column, field.kind, condition)
        return kept(purpose, self.state, options, lambda: self._filled(results(), bool))

    def _records_that_meet(self, condition: Condition) -> np.ndarray:
        (field,) = column_fields({"": condition.column}, [self])
        asked = kind_of(condition.values[0]) if condition.values else field.kind
        if field.shape or field.kind in ("texts", "json"):
            raise DataError(
                f"The filter {condition} is on lists or objects. Filter on single values."
            )
        if field.kind == "text" and asked == "float":  # numbers that were saved in quotes
            try:
                return self._test_cells(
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
        return self._test_cells("filter", field, condition, condition.holds)

    def _locate(self, index: int) -> tuple[IndexedFile, int]:
        at = bisect_right(self._starts, index) - 1
        return self.indexes[at], int(index) - self._starts[at]


def column_fields(columns: Mapping[str, str], sources: Sequence[TableSource]) -> list[ColumnField]:
    """For {batch key: column}, with types that fit all these sources."""
    infos = [indexed.info for source in sources for indexed in source.indexes]
    return [
        column_field(key, column, (info.kinds.get(column, {}) for info in infos))
        for key, column in columns.items()
    ]


def number_values(values: pa.ChunkedArray) -> np.ndarray:
    """Equal values get equal numbers, counted in order of first appearance."""
    encoded = values.cast(pa.large_string()).dictionary_encode()
    return np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])


def joined(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks])
