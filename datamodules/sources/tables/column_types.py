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
from datamodules.sources.tables.cells import BLANKS, is_blank

# A cell's kind is "text", "texts", "json", or "bool", "int" or "float" with any shape, as in
# "float[3]". Where the file has no types, it is only GUESSED, or BLANK.
GUESSED, BLANK = "?", "blank"
GROUPED = "1.200"  # a fraction, or a whole number with a separator for its thousands
# These are noted of a number beside its kind.
WIDE, LONG, ENDLESS, COMMA = _REMARKS = ("needs 64 bits", "over 2^53", "overflows", "has a comma")
Kinds = Mapping[str, Sequence[str]]  # for each kind, [where, text] of its first cell


def column_field(key: str, column: str, found: Iterable[Kinds]) -> ColumnField:
    """The one type of a column in all files."""
    cells: dict[str, Sequence[str]] = {}
    for kinds_in_file in found:
        cells = cells | {kind: cell for kind, cell in kinds_in_file.items() if kind not in cells}
    kinds = [kind for kind in cells if kind not in (BLANK, *_REMARKS)]
    if not kinds or kinds in (["text"], ["texts"]):
        return ColumnField(key, column, kinds[0] if kinds else "text")
    elements, shapes = map(set, zip(*map(_element_and_shape, kinds), strict=True))
    if len(shapes) == 1 and (elements == {"bool"} or elements <= {"int", "float"}):
        element = "float" if "float" in elements else min(elements)
        if element == "float":
            _refuse_changed_numbers(column, cells)
            element = "double" if WIDE in cells else element
        return ColumnField(key, column, element, shapes.pop())

    is_untyped = all(kind.startswith(GUESSED) or kind in ("text", GROUPED) for kind in kinds)
    if is_untyped and () in shapes:
        where, text = cells.get("text", cells[kinds[-1]])
        if not text.isdigit():  # as 007 is, on purpose
            notice(f'{where}: "{column}" is {text!r}, so the whole column is read as text.')
        return ColumnField(key, column, "text")
    if shapes != {()} or elements & {"json", "texts"}:
        if len(shapes) > 1 and "json" not in elements:
            where, text = cells[kinds[-1]]
            notice(f'{where}: "{column}" is {text}, unlike other cells, so it stays in a list.')
        return ColumnField(key, column, "json")
    odd = next(kind for kind in kinds if _named(kind) != _named(kinds[0]))
    (where, text), (other, other_text) = cells[odd], cells[kinds[0]]
    raise DataError(
        f'{where}: "{column}" is {_named(odd)} ({text}), but it is {_named(kinds[0])} '
        f"({other_text}) in {other}. Give all its cells one type."
    )


def value_of(cell: Mapping[str, Any], field: ColumnField) -> Any:
    """From a cell of the index. Lists of numbers become arrays."""
    text = cell["text"]
    if field.kind == "text" or (field.kind == "json" and cell["is_text"]):
        return text
    if field.kind in ("texts", "json"):
        is_null = text is None or text.strip().lower() in BLANKS
        return None if is_null else json.loads(text.lower() if text in ("True", "False") else text)
    if field.shape:
        return np.array(json.loads(text), field.dtype)
    if field.kind == "bool":
        return text.strip().lower() == "true"
    return int(text) if field.kind == "int" else float(text.replace(",", "."))


def typed(text: pa.Array, field: ColumnField, kinds: Kinds) -> pa.Array:
    """Cells under Arrow's type for them. Among numbers, "" and "n/a" are nulls; in text, text."""
    if field.kind != "text" and BLANK in kinds:
        text = pc.if_else(is_blank(text), None, text)
    if field.dtype is None or field.shape:
        return text
    text = pc.utf8_trim(text, "+ \t\u00a0")
    if field.kind == "bool":
        return pc.equal(pc.utf8_lower(text), "true")
    if field.kind == "int":
        return text.cast(pa.int64())
    return (pc.replace_substring(text, ",", ".") if COMMA in kinds else text).cast(pa.float64())


def _refuse_changed_numbers(column: str, cells: Kinds) -> None:
    """For a column of fractions."""
    is_beside_whole = GUESSED + "int" in cells and GUESSED + "float" not in cells
    faults = {
        GROUPED: "whose point could be a separator of thousands. Write 1200, or 1.2000",
        LONG: "which would be rounded among this column's fractions. Make them all whole, or text",
        ENDLESS: "which is too large for 64 bits. Mend it",
    }
    for kind, fault in faults.items():
        if kind in cells and (kind != GROUPED or is_beside_whole or COMMA in cells):
            raise DataError(f'{cells[kind][0]}: "{column}" is {cells[kind][1]}, {fault}.')


def _element_and_shape(kind: str) -> tuple[str, tuple[int, ...]]:
    if kind == GROUPED:
        return "float", ()
    element, bracket, rest = kind.removeprefix(GUESSED).partition("[")
    return element, tuple(json.loads(bracket + rest)) if bracket else ()


def _named(kind: str) -> str:
    return {"text": "text", "bool": "a boolean"}.get(_element_and_shape(kind)[0], "a number")
