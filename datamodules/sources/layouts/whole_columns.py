"""Many plain rows at once, column by column, which is some twenty times faster than row by row.

At the least irregularity it gives up, and a `RowReader` reads those rows. That is where all
tolerance and all error messages are.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.sources.index import IndexRows
from datamodules.sources.layouts.columns import split_column
from datamodules.sources.layouts.extras import Untyped, lookup
from datamodules.sources.layouts.rows import RowReader
from datamodules.sources.records import schema
from datamodules.sources.wanted import SOURCE_FILE, SOURCE_ROW

ROWS_AT_ONCE, ROWS_WITH_IMAGES = 1 << 15, 128
# In a file with no types, all cells that match one of these are of one kind.
_ALIKE = (
    r"^-?(0|[1-9]\d{0,17})$",
    r"^-?(0|[1-9]\d*)\.\d+$",
    r"^\pL.{4,}\pL",
)


class _Irregular(ValueError): ...


def read_batches(batches: Iterable[pa.RecordBatch], reader: RowReader) -> IndexRows:
    """A Parquet or Arrow file's, whose rows count from 0."""
    for batch in filter(len, batches):
        first, (row,) = reader.rows_read, batch[:1].to_pylist()
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        if index := read_columns(reader, row, first + np.arange(len(batch)), columns.copy):
            yield index
            continue
        for start in range(0, len(batch), ROWS_WITH_IMAGES):
            for row in batch.slice(start, ROWS_WITH_IMAGES).to_pylist():
                yield from reader.read(reader.rows_read, row)
    yield from reader.finish()


def read_columns(
    reader: RowReader,
    first_row: Mapping[str, Any],
    numbers: np.ndarray,
    parse: Callable[[], Mapping[str, pa.Array]],
) -> pa.RecordBatch | None:
    """The index of the rows with these numbers. `parse` gives their columns, or a ValueError."""
    names, context = reader.columns(int(numbers[0]), first_row), reader.context
    wanted, count = context.options.wanted, len(numbers)
    is_plain = reader.shape in ("images with text", "pairs") and names["prompt"] in first_row
    if not is_plain or any(image.pattern for image in wanted.images):
        return None
    try:
        columns = parse()
        fields = {field: columns[name] for field, name in names.items()}
        captions = _captions(fields.pop("prompt"))
        sizes = np.stack([_side(fields.pop(side, None), count) for side in ("height", "width")])
        images = [*fields.values(), *(columns[image.column] for image in wanted.images)]
        paths = list(map(_paths, images))
        cells = [_cells(reader, columns, name, count) for name in wanted.columns]
    except (KeyError, ValueError, pa.ArrowException):
        return None

    reader.read(int(numbers[0]), first_row)  # declares its images, which all these rows share
    reader.rows_read += count - 1
    for name, own in zip(wanted.columns, cells, strict=True):
        is_untyped = reader.is_untyped and name not in {SOURCE_FILE, SOURCE_ROW} - columns.keys()
        for row in _unlike(own) if is_untyped else np.flatnonzero(own.is_valid())[:1].tolist():
            value = Untyped(own[row].as_py()) if is_untyped else own[row].as_py()
            reader.extras.cell(name, value, context.where(numbers[row]))
    none = np.full(count, -1)
    index = [
        numbers,
        captions,
        _splits(columns, count),
        *(sizes * sizes.all(0)),
        none.astype(np.int32),
    ]
    index += [column for own in paths for column in (own, none, none)]
    index += [own.cast(pa.string()) for own in cells]
    return pa.record_batch(index, schema=schema(len(paths), wanted))


def _texts(column: pa.Array) -> pa.StringArray:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if kind not in (pa.string(), pa.large_string(), pa.string_view()):
        raise _Irregular
    return column.cast(pa.string())


def _captions(column: pa.Array) -> pa.ListArray:
    if not (pa.types.is_list(column.type) or pa.types.is_large_list(column.type)):
        starts = np.arange(len(column) + 1, dtype=np.int32)
        return pa.ListArray.from_arrays(starts, _texts(column).fill_null(""))
    texts, counts = _texts(column.flatten()), column.value_lengths().fill_null(0).to_numpy()
    if texts.null_count or not counts.all():
        raise _Irregular
    return pa.ListArray.from_arrays(np.cumsum([0, *counts], dtype=np.int32), texts)


def _splits(columns: Mapping[str, pa.Array], count: int) -> pa.StringArray:
    if (name := split_column(tuple(columns))) is not None:
        with suppress(_Irregular):
            return _texts(columns[name])
    return pa.nulls(count, pa.string())


def _side(column: pa.Array | None, count: int) -> np.ndarray:
    """0 where it is unknown."""
    if column is None or column.null_count == count:
        return np.zeros(count, np.int32)
    if pa.types.is_floating(column.type):
        column = _without_nan(column)
    elif pa.types.is_integer(column.type):
        column = pc.if_else(pc.equal(column, -1), None, column)
    elif pc.all(pc.match_substring_regex(_texts(column), r"^(\d{1,9}(\.0)?)?$")).as_py():
        column = pc.if_else(pc.equal(column, ""), None, column).cast(pa.float64())
    else:
        raise _Irregular
    sides = column.fill_null(0).cast(pa.int32()).to_numpy()
    if sides.min() < 0 or sides.max() >= 10**9:
        raise _Irregular
    return sides


def _paths(column: pa.Array) -> pa.StringArray:
    paths = pc.utf8_trim_whitespace(_texts(column))
    if paths.null_count or pc.min(pc.binary_length(paths)).as_py() == 0:
        raise _Irregular
    if b"\\" in paths.buffers()[2].to_pybytes():
        paths = pc.replace_substring(paths, "\\", "/")
    if pc.any(pc.starts_with(paths, "./")).as_py():
        paths = pc.replace_substring_regex(paths, r"^\./", "", max_replacements=1)
    return paths


def _cells(reader: RowReader, columns: Mapping[str, pa.Array], name: str, count: int) -> pa.Array:
    if name == SOURCE_ROW and name not in columns:
        return pa.array(np.arange(count) + reader.rows_read)
    if name == SOURCE_FILE and name not in columns:
        return pa.repeat(reader.context.name, count)
    if not isinstance(cells := lookup(columns, name), pa.Array):
        raise _Irregular
    if pa.types.is_floating(cells.type):
        return _without_nan(cells)
    if pa.types.is_integer(cells.type):
        return cells.cast(pa.int64())
    return cells if pa.types.is_boolean(cells.type) else _texts(cells)


def _without_nan(column: pa.Array) -> pa.Array:
    column = column.cast(pa.float64())
    return pc.if_else(pc.is_nan(column), None, column)


def _unlike(cells: pa.StringArray) -> list[int]:
    """Rows among which is the first cell of each kind."""
    rows, firsts = np.arange(len(cells)), list[int]()
    for pattern in _ALIKE:
        is_alike = np.asarray(pc.match_substring_regex(cells, pattern))
        firsts += rows[is_alike][:1].tolist()
        rows, cells = rows[~is_alike], cells.filter(~is_alike)
    _, distinct = np.unique(cells.dictionary_encode().indices, return_index=True)
    return sorted(firsts + rows[distinct].tolist())
