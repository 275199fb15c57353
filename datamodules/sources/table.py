"""Indexed files end to end, with their captions and columns."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.io.cache.arrays import MANY_RECORDS
from datamodules.io.limits import check_record_count
from datamodules.sources.account import Account
from datamodules.sources.columns import Column, IndexedColumn, number_values
from datamodules.sources.fields import Fields
from datamodules.sources.index.mapped import IndexedFile
from datamodules.sources.keys import hashes_of
from datamodules.sources.tables.records import WEIGHTS
from datamodules.sources.with_columns import Captions, SourceWithColumns


class TableSource(SourceWithColumns):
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
        self.has_weights = self._has_own_weights = WEIGHTS in indexes[0].table.column_names
        self.has_split_marks = any(indexed.has_several_splits for indexed in indexes)
        self.may_vary = any(indexed.info.may_vary for indexed in indexes)
        self._starts = [0, *accumulate(map(len, indexes))]
        check_record_count(self.name, len(self))
        states = [indexed.state for indexed in indexes] if len(self) >= MANY_RECORDS else [None]
        self.state = None if None in states else hashlib.sha256(repr(states).encode()).hexdigest()

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def account(self) -> Account:
        account = Account()
        for own in (
            *(indexed.info.account for indexed in self.indexes),
            self._found,
            self.selection,
        ):
            account.add(own)
        return account

    def usable(self) -> np.ndarray:
        usable = super().usable()
        for start, indexed in zip(self._starts, self.indexes, strict=False):
            if indexed.other_rows is not None:
                usable[start : start + len(indexed)] &= ~indexed.other_rows
        return usable

    def describe(self, index: int, slot: int = 0) -> str:
        indexed, row = self._locate(index)
        return f"{indexed.name}, {indexed.info.unit} {indexed.table['number'][row]}"

    def files(self) -> list[pa.ChunkedArray]:
        return []

    def file_starts(self) -> list[tuple[int, str]]:
        return [
            (start, str(own.root)) for start, own in zip(self._starts, self.indexes, strict=False)
        ]

    def groups(self) -> np.ndarray:
        """By prompt."""
        prompts = [pc.list_element(indexed.table["captions"], 0) for indexed in self.indexes]
        return number_values(joined(prompts))

    def target_files(self) -> np.ndarray:
        return self.keys()

    def _keys(self) -> Iterator[np.ndarray]:
        return self.prompt_keys()

    def prompt_keys(self) -> Iterator[np.ndarray]:
        for indexed in self.indexes:
            yield from (
                hashes_of(pc.list_element(own, 0)) for own in indexed.table["captions"].chunks
            )

    def _own_column(self, name: str) -> Column:
        return IndexedColumn(name, self.indexes, self._locate)

    def _own_captions(self, index: int) -> Captions:
        indexed, row = self._locate(index)
        weights = indexed.table[WEIGHTS][row].as_py() if self._has_own_weights else None
        return indexed.table["captions"][row].as_py(), weights

    def _source_keys(self) -> Iterator[pa.Array]:
        for indexed in self.indexes:
            yield from (pc.list_element(own, 0) for own in indexed.table["captions"].chunks)

    def _locate(self, index: int) -> tuple[IndexedFile, int]:
        at = bisect_right(self._starts, index) - 1
        return self.indexes[at], int(index) - self._starts[at]


def joined(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks])
