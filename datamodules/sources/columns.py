"""A column's type, from the kinds of its cells, and its values from their text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.io.notices import notice
from datamodules.sources.fields import ColumnField

# A cell's kind is "text", "texts", "other", or "bool", "int" or "float" with any shape, as in
# "float[3]". Where the file has no types, it is only GUESSED, or BLANK.
GUESSED, BLANK = "?", "blank"
BLANKS = ("", "none", "nan", "null", "n/a", "na", "#n/a")

Kinds = Mapping[str, Sequence[str]]  # for each kind, [where, text] of its first cell


def column_field(key: str, column: str, found: Iterable[Kinds]) -> ColumnField:
    """The one type of a column in all files."""
    examples = {kind: cell for kinds in reversed(list(found)) for kind, cell in kinds.items()}
    kinds = [kind for kind in examples if kind != BLANK]
    if "other" in kinds:
        raise DataError(
            f'{examples["other"][0]}: "{column}" is {examples["other"][1]}, but must be text, a '
            'number, a boolean or a list of those. Name a field inside it as "column.field".'
        )
    if not kinds or kinds in (["text"], ["texts"]):
        return ColumnField(key, column, kinds[0] if kinds else "text")

    types = {kind: _element_and_shape(kind) for kind in kinds}
    element, shape = types[kinds[0]]
    numbers = {"int", "float"}
    for kind, (own, own_shape) in types.items():
        if own_shape != shape or (own != element and not {own, element} <= numbers):
            if all(each.startswith(GUESSED) or each == "text" for each in kinds):
                where, text = examples.get("text", examples[kind])
                if not text.isdigit():  # as 007 is, on purpose
                    notice(f'{where}: "{column}" is {text!r}, so the whole column is read as text.')
                return ColumnField(key, column, "text")
            (where, text), (other, other_text) = examples[kind], examples[kinds[0]]
            raise DataError(
                f'{where}: "{column}" is {_named(kind)} ({text}), but it is {_named(kinds[0])} '
                f"({other_text}) in {other}. Give all its cells one type, and lists one length."
            )
        element = "float" if own == "float" else element
    return ColumnField(key, column, element, shape)


def value_of(text: str, field: ColumnField) -> Any:
    """Lists of numbers become arrays."""
    if field.kind == "text":
        return text
    if field.kind == "texts":
        return json.loads(text)
    if field.shape:
        return np.array(json.loads(text), field.dtype)
    if field.kind == "bool":
        return text.strip().lower() == "true"
    return int(text) if field.kind == "int" else float(text.replace(",", "."))


def with_nulls(cells: pa.ChunkedArray, field: ColumnField, kinds: Kinds) -> pa.ChunkedArray:
    """Among numbers, an empty cell or "n/a" is a null. In text, it is text."""
    if field.kind == "text" or BLANK not in kinds:
        return cells
    is_blank = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), pa.array(BLANKS))
    return pc.if_else(is_blank, pa.scalar(None, cells.type), cells)


def as_type(cells: pa.ChunkedArray, kind: str) -> pa.ChunkedArray:
    """Single values, for comparing."""
    if kind == "text":
        return cells
    cells = pc.utf8_trim(cells, "+ \t\u00a0")
    if kind == "bool":
        return pc.equal(pc.utf8_lower(cells), "true")
    if kind == "int":
        return cells.cast(pa.int64())
    return pc.replace_substring(cells, ",", ".").cast(pa.float64())


def _element_and_shape(kind: str) -> tuple[str, tuple[int, ...]]:
    element, bracket, rest = kind.removeprefix(GUESSED).partition("[")
    return element, tuple(json.loads(bracket + rest)) if bracket else ()


def _named(kind: str) -> str:
    element, shape = _element_and_shape(kind)
    if shape or element == "texts":
        return f"a list of {' x '.join(map(str, shape)) or 'texts'}"
    return {"text": "text", "bool": "a boolean"}.get(element, "a number")
