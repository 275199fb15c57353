"""JSON Lines: LongCat's manifests, and Hugging Face's metadata.jsonl."""

import io
import json
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from datamodules.io.storage import DataPath
from datamodules.io.text import blocks, json_rows
from datamodules.sources.index import IndexRows
from datamodules.sources.layouts.columns import plain
from datamodules.sources.layouts.rows import RowReader
from datamodules.sources.layouts.whole_columns import read_columns
from datamodules.sources.records import ReadContext
from datamodules.sources.wanted import Wanted

_TYPES = {
    str: pa.string(),
    int: pa.float64(),
    float: pa.float64(),
    bool: pa.bool_(),
    list: pa.list_(pa.string()),
}


def read(path: DataPath, context: ReadContext) -> IndexRows:
    reader = RowReader(context, "JSON Lines")
    for first, block in blocks(path, context.limits):
        if index := _read_at_once(first, block, reader):
            yield index
            continue
        for number, row in json_rows(first, block, context.name, context.limits):
            yield from reader.read(number, row)
    yield from reader.finish()


def _read_at_once(first: int, block: bytes, reader: RowReader) -> pa.RecordBatch | None:
    context = reader.context
    ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
    if not len(ends) or np.diff(ends, prepend=0).max() > context.limits.line_bytes:
        return None
    line = block[: ends[0]]
    _, row = next(json_rows(first, line, context.name, context.limits), (0, None))
    if not isinstance(row, dict):
        return None

    def columns() -> dict[str, pa.Array]:
        table = _parse(block, json.loads(line), context.options.wanted)
        # To Arrow, a caption that is null is the same as none at all, which is an error.
        if len(table) != len(ends) or table[reader.columns(first, row)["prompt"]].null_count:
            raise ValueError
        return {name: table[name].combine_chunks() for name in table.column_names}

    return read_columns(reader, row, first + np.arange(len(ends)), columns)


def _parse(block: bytes, first_row: dict[str, Any], wanted: Wanted) -> pa.Table:
    """Raises unless every row has the first one's types."""

    def parse_as(types: dict[str, pa.DataType]) -> pa.Table:
        options = pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="error")
        table = pyarrow.json.read_json(io.BytesIO(block), parse_options=options)
        table.validate(full=True)
        return table

    types = {name: _TYPES[type(value)] for name, value in first_row.items()}
    asked = set(map(plain, wanted.columns))
    whole = {
        n: pa.int64() for n, own in first_row.items() if type(own) is int and plain(n) in asked
    }
    if len(whole) == 1:  # of several, nothing says which it is that has a fraction
        with suppress(pa.ArrowInvalid):
            return parse_as(types | whole)
        table = parse_as(types)
        if pc.max(pc.abs(table[next(iter(whole))])).as_py() < 2**53:  # or it was no fraction
            return table
    return parse_as(types | whole)
