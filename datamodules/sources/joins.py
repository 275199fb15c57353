"""`join`: a side table's columns, added to the records by key. No shard is read again for it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, require
from datamodules.io.cache.arrays import kept
from datamodules.io.storage import DataPath
from datamodules.sources.columns import Column, JoinedColumn, number_values
from datamodules.sources.discovery.file_kinds import MANIFEST_SUFFIXES, SHARD_SUFFIXES
from datamodules.sources.discovery.patterns import expand
from datamodules.sources.fields import ColumnField
from datamodules.sources.index.building import index_file
from datamodules.sources.keys import hash_of
from datamodules.sources.layouts.registry import read_file
from datamodules.sources.reading import ImageRef, ReadContext, ReadOptions
from datamodules.sources.table import TableSource
from datamodules.sources.wanted import SOURCE_KEY, Wanted
from datamodules.sources.with_columns import Captions, SourceWithColumns

Prompts = tuple[tuple[str, float], ...]  # (column, weight), the heaviest first
_AS_TEXT = ColumnField("", "", "text")


class Join(NamedTuple):
    table: str | PathLike[str]
    ours: str
    theirs: str
    missing: str


def parse_joins(given: Any) -> list[Join]:
    joins = []
    for spec in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        own = dict(spec) if isinstance(spec, Mapping) else {}
        table, key, missing = (
            own.pop("table", None),
            own.pop("key", None),
            own.pop("missing", "error"),
        )
        names = [*key, *key.values()] if isinstance(key, Mapping) else [key, key]
        require(
            isinstance(table, str | PathLike)
            and len(names) == 2
            and all(isinstance(name, str) and name for name in names)
            and missing in ("error", "drop", "keep")
            and not own,
            "join",
            list(spec) if isinstance(spec, Mapping) else spec,
            'a dict with "table" (a path) and "key" (a column, or {ours: theirs}), and perhaps '
            '"missing": "error", "drop" or "keep"; or a list of those',
        )
        joins.append(Join(table, *map(str, names), missing))  # type: ignore[call-arg]
    return joins


class SideTable:
    """It serves those of the wanted columns that it has, also where the records have them too."""

    def __init__(self, join: Join, wanted: Wanted, reading: ReadOptions) -> None:
        self.join, self._files = join, _files_of(join, reading)
        reading = replace(reading, prompts_only=True, layout="uncaptioned")
        asked = Wanted((join.theirs, *wanted.text_columns))
        names = _names_in(self._files[0], replace(reading, wanted=asked)) - {join.ours}
        self.columns = tuple(name for name in wanted.columns if name in names)
        self.prompts = tuple(own for own in wanted.prompts if own[0] in names)
        served = Wanted(
            tuple(sorted({join.theirs, *self.columns})), prompts=as_shares(self.prompts)
        )
        self._reading = replace(reading, wanted=served)

    @cached_property
    def source(self) -> TableSource:
        source = TableSource([index_file(path, self._reading) for path in self._files])
        del source.known_columns[SOURCE_KEY]  # here it is a column like any other
        return source

    def add_to(self, source: SourceWithColumns) -> np.ndarray:
        """Gives each record's row here, or -1."""
        join, side = self.join, self.source
        ours, theirs = source.column(join.ours), side.column(join.theirs)
        keys = (ours.digest, theirs.digest, join.ours)
        row_of = kept("join", source.state, keys, lambda: self._matched(ours, theirs))
        for name in self.columns:
            digest = f"{hash_of(repr((keys, side.column(name).digest))):x}"
            source.known_columns[name] = JoinedColumn(side.column(name), row_of, digest)
        if self.prompts:
            source.digest = f"{hash_of(repr((source.digest, keys, side.digest, self.prompts))):x}"

        lacks_row = (row_of < 0) & source.usable()
        if (count := int(lacks_row.sum())) and (join.missing == "error" or (row_of < 0).all()):
            first = int(lacks_row.argmax())
            remedy = 'Add the rows, or give the join "missing": "drop" or "keep".'
            if (row_of < 0).all():
                remedy = "Nothing matches, so the two columns must spell their keys differently."
            raise DataError(
                f'{source.describe(first)}: its "{join.ours}", {ours.value(first, _AS_TEXT)!r}, is '
                f"not among those of {side.name}, such as {theirs.value(0, _AS_TEXT)!r} (records "
                f"without a match: {count:,}). {remedy}"
            )
        if join.missing == "drop":
            source.leave_out(f"without a row in {self._files[0].name}", lacks_row)
        elif count:
            source.selection.note(f"{count:,} records have no row in {side.name}.")
        is_used = np.zeros(len(side) + 1, bool)
        is_used[row_of] = True
        if unused := len(side) - int(is_used[:-1].sum()):
            source.selection.note(f"{unused:,} rows of {side.name} match no record.")
        return row_of

    def _matched(self, ours: Column, theirs: Column) -> np.ndarray:
        side, name = self.source, self.join.theirs
        pieces = (piece for column in (theirs, ours) for piece in column.pieces(_AS_TEXT))
        keys = pa.chunked_array(pc.utf8_trim_whitespace(own.cast(pa.string())) for own in pieces)
        numbers = number_values(pc.if_else(pc.equal(keys, ""), None, keys))
        for row in np.flatnonzero(numbers[: len(side)] != np.arange(len(side)))[:1].tolist():
            if numbers[row] < 0:
                raise DataError(
                    f'{side.describe(row)}: it has no "{name}". Add it, or remove the row.'
                )
            raise DataError(
                f'{side.describe(row)}: its "{name}", {keys[row].as_py()!r}, is that of '
                f"{side.describe(int(numbers[row]))} too. Keep one row for each key."
            )
        return np.where(numbers < len(side), numbers, -1)[len(side) :].astype(np.int32)


@dataclass
class CaptionsWithJoins:
    """A record that has no caption in any of `prompt_columns` keeps its own."""

    # (weight, table, row of each record), the heaviest first. A table of None is the records' own.
    parts: list[tuple[float, TableSource | None, np.ndarray | None]]

    def __call__(self, index: int, own: Callable[[int], Captions]) -> Captions:
        found: list[tuple[str, float]] = []
        for weight, table, row_of in self.parts:
            if table is None or row_of is None:
                texts, shares = own(index)
            elif (row := int(row_of[index])) >= 0:
                texts, shares = table.captions(row), table.caption_weights(row)
            else:
                continue
            shares = shares or [1 / len(texts)] * len(texts)
            found += [(a, weight * b) for a, b in zip(texts, shares, strict=True) if a.strip()]
        return ([text for text, _ in found], [share for _, share in found]) if found else own(index)


def side_tables(joins: Sequence[Join], wanted: Wanted, reading: ReadOptions) -> list[SideTable]:
    """A table's key may be a column of an earlier one."""
    tables = []
    for at, join in enumerate(joins):
        later_keys = (own.ours for own in joins[at + 1 :])
        columns = tuple(dict.fromkeys([*wanted.columns, *later_keys]))
        tables.append(SideTable(join, replace(wanted, columns=columns), reading))
    for name in wanted.text_columns:
        if len(having := [own for own in tables if name in (*own.columns, *dict(own.prompts))]) > 1:
            raise DataError(
                f'"{name}" is a column of both {having[0].source.name} and '
                f"{having[1].source.name}. "
                "Rename it in one of them."
            )
    return tables


def left_to_the_data(wanted: Wanted, tables: Sequence[SideTable], known: Collection[str]) -> Wanted:
    """What the records' own files must give. `known` are the columns that need no reading."""
    served = {*known, *(name for table in tables for name in table.columns)}
    columns = {*wanted.columns, *(table.join.ours for table in tables)} - served
    prompts = tuple(own for own in wanted.prompts if not any(own in t.prompts for t in tables))
    prompts = prompts if prompts == wanted.prompts else as_shares(prompts)
    return replace(wanted, columns=tuple(sorted(columns)), prompts=prompts)


def join_all(source: SourceWithColumns, tables: Sequence[SideTable], prompts: Prompts) -> None:
    rows = [table.add_to(source) for table in tables]
    if not any(table.prompts for table in tables):
        return
    weights, own = dict(prompts), [p for p in prompts if not any(p in t.prompts for t in tables)]
    parts = [(t.prompts, t.source, row_of) for t, row_of in zip(tables, rows, strict=True)]
    used = sorted(
        (part for part in [*parts, (tuple(own), None, None)] if part[0]),
        key=lambda part: prompts.index(part[0][0]),
    )
    source.digest = f"{hash_of(repr((source.digest, weights))):x}"
    source.has_weights, source.joined_captions = (
        True,
        CaptionsWithJoins(
            [(sum(dict(columns).values()), table, row_of) for columns, table, row_of in used]
        ),
    )


def as_shares(prompts: Prompts) -> Prompts:
    """So that one table's index stays as it is when another table's weights change."""
    return tuple((name, weight / sum(dict(prompts).values())) for name, weight in prompts)


def _files_of(join: Join, reading: ReadOptions) -> list[DataPath]:
    files = []
    for path in expand(join.table, reading.storage):
        names = list(path.walk()) if path.is_folder() else None
        tables = (name for name in names or () if name.endswith(MANIFEST_SUFFIXES + SHARD_SUFFIXES))
        files += [path] if names is None else [path / name for name in tables]
    if not files:
        raise DataError(f"join: {DataPath.of(join.table)} holds no table. Name its file.")
    return files


def _names_in(path: DataPath, reading: ReadOptions) -> set[str]:
    """The wanted columns that the table's first rows have."""
    context = ReadContext(str(path), reading, lambda *_: ImageRef(""))
    for rows in filter(len, read_file(path, context)):
        return {name for name in reading.wanted.columns if rows.column(name) is not None}
    return set()
