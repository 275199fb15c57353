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
from datamodules.sources.layouts.rows import RowReader
from datamodules.sources.records import ReadContext, schema
from datamodules.sources.wanted import SOURCE_FILE, SOURCE_ROW, Wanted

_TYPES = {str: pa.string(), int: pa.float64(), float: pa.float64(), bool: pa.bool_()}


def read(path: DataPath, context: ReadContext) -> IndexRows:
    reader = RowReader(context, "JSON Lines")
    for first, block in blocks(path, context.limits):
        if (table := _read_at_once(first, block, reader)) is not None:
            yield from table.to_batches()
            continue
        for number, row in json_rows(first, block, context.name, context.limits):
            yield from reader.read(number, row)
    yield from reader.finish()


def _read_at_once(first: int, block: bytes, reader: RowReader) -> pa.Table | None:
    """A block of plain, regular rows through Arrow's parser, which is many times faster.

    At the least irregularity it gives None, and the block is read line by line. That is where
    all tolerance and all error messages are.
    """
    context = reader.context
    ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
    if not len(ends) or np.diff(ends, prepend=0).max() > context.limits.line_bytes:
        return None
    line = block[: ends[0]]
    _, row = next(json_rows(first, line, context.name, context.limits), (0, None))
    if not isinstance(row, dict):
        return None
    columns = reader.columns(first, row)
    wanted = context.options.wanted
    is_plain = reader.shape in ("images with text", "pairs") and columns["prompt"] in row
    if not is_plain or wanted.images:
        return None
    try:
        table = _parse(block, json.loads(line), wanted)
        if len(table) != len(ends):
            return None
        index = _to_index(first, {field: table[name] for field, name in columns.items()})
        if index is None:
            return None
        cells = [_cells(table, name, reader) for name in wanted.columns]
    except (KeyError, ValueError, pa.ArrowException):
        return None
    reader.read(first, row)  # declares its images, which all rows of the block share
    reader.rows_read += len(table) - 1
    for name, own in zip(wanted.columns, cells, strict=True):
        if pa.types.is_floating(own.type):  # the first row's may have been a whole number
            reader.extras.note(name, "float", context.where(first), str(own[0]))
    images = (len(index) - 5) // 3
    return pa.table(index + [own.cast(pa.string()) for own in cells], schema=schema(images, wanted))


def _parse(block: bytes, first_row: dict[str, Any], wanted: Wanted) -> pa.Table:
    """Raises unless every row has the first one's types."""

    def parse_as(types: dict[str, pa.DataType]) -> pa.Table:
        options = pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="error")
        table = pyarrow.json.read_json(io.BytesIO(block), parse_options=options)
        table.validate(full=True)
        return table

    types = {name: _TYPES[type(value)] for name, value in first_row.items()}
    whole = {name: pa.int64() for name in wanted.columns if type(first_row.get(name)) is int}
    if len(whole) == 1:  # of several, nothing says which it is that has a fraction
        with suppress(pa.ArrowInvalid):
            return parse_as(types | whole)
        table = parse_as(types)
        if pc.max(pc.abs(table[next(iter(whole))])).as_py() < 2**53:  # or it was no fraction
            return table
    return parse_as(types | whole)


def _cells(table: pa.Table, name: str, reader: RowReader) -> pa.Array:
    if name == SOURCE_ROW and name not in table.column_names:
        return pa.array(np.arange(len(table)) + reader.rows_read)
    if name == SOURCE_FILE and name not in table.column_names:
        return pa.repeat(reader.context.name, len(table))
    cells = table[name].combine_chunks()
    return pc.if_else(pc.is_nan(cells), None, cells) if pa.types.is_floating(cells.type) else cells


def _to_index(first: int, fields: dict[str, pa.ChunkedArray]) -> list[Any] | None:
    arrays = {field: column.combine_chunks() for field, column in fields.items()}
    if any(array.null_count for array in arrays.values()):
        return None
    prompts, count = arrays.pop("prompt"), len(fields["prompt"])
    sides = [arrays.pop(side, None) for side in ("height", "width")]
    if any(array.type != pa.string() for array in (prompts, *arrays.values())):
        return None
    sizes = np.zeros((2, count), np.int32)
    if None not in sides:
        sizes = np.stack([side.cast(pa.int32()).to_numpy() for side in sides])
        if sizes.min() < 2 or sizes.max() >= 10**9:
            return None
    captions = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32), prompts)
    index = [np.arange(first, first + count), captions, *sizes, np.full(count, -1, np.int32)]
    for paths in arrays.values():
        paths = pc.utf8_trim_whitespace(paths)
        if pc.min(pc.binary_length(paths)).as_py() == 0:
            return None
        if b"\\" in paths.buffers()[2].to_pybytes():
            paths = pc.replace_substring(paths, "\\", "/")
        if pc.any(pc.starts_with(paths, "./")).as_py():
            paths = pc.replace_substring_regex(paths, r"^\./", "", max_replacements=1)
        index += [paths, np.full(count, -1), np.full(count, -1)]
    return index
