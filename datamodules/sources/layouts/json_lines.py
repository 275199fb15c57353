"""JSON Lines: LongCat's manifests, and Hugging Face's metadata.jsonl.

Arrow parses the lines, given the types that earlier lines had. A line that does not fit those goes
through Python, which also has the error messages.
"""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from datamodules.io.files.text import JSONNumber, blocks, json_rows
from datamodules.io.storage import DataPath
from datamodules.sources.reading import ReadContext
from datamodules.sources.tables.rows import Rows, plain, rows_of_arrow, rows_of_dicts

_MOST_ODD_LINES = 24  # in a block. With more, it is quicker to leave all of it to Python.


def read(path: DataPath, context: ReadContext) -> Iterator[Rows]:
    parser = _Parser(context)
    for first, block in blocks(path, context.limits):
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield from parser.parse(_Lines(first, block, context))


class _Lines:
    """A block's lines that are not empty."""

    def __init__(self, first: int, block: bytes, context: ReadContext) -> None:
        self._block, self._context = block, context
        data = np.frombuffer(block, np.uint8)
        ends = np.flatnonzero(data == ord("\n")) + 1
        lengths = np.diff(ends, prepend=0)
        used = np.flatnonzero(lengths > 1)
        self.numbers, self._starts, self._ends = first + used, (ends - lengths)[used], ends[used]
        self.suit_arrow = bool(
            (data[self._starts] == ord("{")).all() and lengths.max() <= context.limits.line_bytes
        )

    def bytes(self, start: int, stop: int) -> bytes:
        return self._block[self._starts[start] : self._ends[stop - 1]]

    def rows(self, start: int, stop: int) -> Iterator[tuple[int, Any]]:
        name, limits = self._context.name, self._context.limits
        return json_rows(int(self.numbers[start]), self.bytes(start, stop), name, limits)

    def row(self, at: int) -> Any:
        return next(self.rows(at, at + 1))[1]


class _Parser:
    def __init__(self, context: ReadContext) -> None:
        self._context, self._schema = context, pa.schema([])

    def parse(self, lines: _Lines) -> Iterator[Rows]:
        start, count = 0, len(lines.numbers)
        for _ in range(_MOST_ODD_LINES * lines.suit_arrow):
            if start == count:
                return
            self._learn(lines.row(start))
            table, stop = self._longest_run(lines, start, count)
            if table is None and stop > start:
                break
            if table is None:
                yield from rows_of_dicts(lines.rows(start, stop := start + 1), self._context)
            else:
                yield _rows_of(table, lines, start)
            start = stop
        if start < count:
            yield from rows_of_dicts(lines.rows(start, count), self._context)

    def _longest_run(self, lines: _Lines, start: int, stop: int) -> tuple[pa.Table | None, int]:
        """(the lines from `start` that fit, where they end). None if Arrow can take none."""
        while stop > start and len(set(map(plain, self._schema.names))) == len(self._schema):
            content = lines.bytes(start, stop)
            try:
                table = _parse(content, self._schema, "error")
                table.validate(full=True)
                return table if len(table) == stop - start else None, stop
            except pa.ArrowException as error:
                if odd := re.search(r"in row (\d+)$", str(error)):
                    stop = min(stop - 1, start + int(odd[1]))
                elif "unexpected field" in str(error):  # Arrow does not say where
                    stop = start + self._first_with_new_field(lines, start, stop)
                elif not self._allow_fractions(content):
                    break
        return None, stop

    def _first_with_new_field(self, lines: _Lines, start: int, stop: int) -> int:
        """From `start`. It is found by halving, which parses the lines about once more."""
        low, high = start, stop - 1
        while low < high:
            middle = (low + high + 1) // 2
            try:
                _parse(lines.bytes(low, middle), self._schema, "error")
                low = middle
            except pa.ArrowException:
                high = middle - 1
        return low - start

    def _learn(self, row: dict[str, Any]) -> None:
        """Adds the row's fields to those that are known, unless their types are at odds."""
        with suppress(pa.ArrowException, UnicodeError):
            schemas = [self._schema, pa.schema(_type_of(row))]
            self._schema = pa.unify_schemas(schemas, promote_options="permissive")

    def _allow_fractions(self, content: bytes) -> bool:
        """Makes floats of the whole numbers in each column that has a fraction here."""
        earlier = self._schema
        for at, field in enumerate(earlier):
            try:
                if "int64" in str(field.type):
                    _parse(content, pa.schema([field]), "ignore")
            except pa.ArrowException:
                self._schema = self._schema.set(at, field.with_type(_with_floats(field.type)))
        return self._schema != earlier


def _rows_of(table: pa.Table, lines: _Lines, start: int) -> Rows:
    (batch,) = table.combine_chunks().to_batches()
    numbers = lines.numbers[start : start + len(batch)]
    return rows_of_arrow(batch, numbers, row=lambda at: lines.row(start + at))


def _parse(content: bytes, schema: pa.Schema, with_other_fields: str) -> pa.Table:
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    parsing = pyarrow.json.ParseOptions(schema, unexpected_field_behavior=with_other_fields)
    return pyarrow.json.read_json(io.BytesIO(content), reading, parsing)


def _type_of(value: Any) -> pa.DataType:
    if isinstance(value, dict):
        return pa.struct({name: _type_of(item) for name, item in value.items()})
    if isinstance(value, list):
        return pa.list_(_type_of(next((item for item in value if item is not None), None)))
    if isinstance(value, JSONNumber):
        return pa.int64() if value.lstrip("-").isdigit() else pa.float64()
    return pa.null() if value is None else pa.bool_() if isinstance(value, bool) else pa.string()


def _with_floats(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _with_floats(field.type) for field in kind})
    if pa.types.is_list(kind):
        return pa.list_(_with_floats(kind.value_type))
    return pa.float64() if kind == pa.int64() else kind
