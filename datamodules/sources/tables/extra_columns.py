"""Takes a column that the user wants from rows of any layout.

A cell goes into the index as text, and its kind is noted. Only all files together tell a column's
type: see `column_types.py`.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.io.files.text import JSONNumber
from datamodules.sources.tables.cells import (
    BOOL,
    LIST,
    NUMBER,
    OBJECT,
    PICTURE,
    TEXT,
    UNTYPED,
    Cells,
    as_mask,
    is_blank,
)
from datamodules.sources.tables.column_types import (
    BLANK,
    COMMA,
    ENDLESS,
    GROUPED,
    GUESSED,
    LONG,
    WIDE,
)

CELL_TYPE = pa.struct({"text": pa.string(), "is_text": pa.bool_()})  # if not, the text is JSON
Found = Iterator[tuple[str, np.ndarray]]  # (a kind, the cells that are of it)

# No leading zero, so that 007 is text.
_WHOLE = r"[-+]?(0|[1-9]\d*)"
_FRACTION = rf"({_WHOLE}POINT\d*|[-+]?POINT\d+)([eE][-+]?\d+)?|{_WHOLE}[eE][-+]?\d+"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


def extra_cells(
    cells: Cells, kinds: dict[str, list[str]], where: Callable[[int], str], has_commas: bool = False
) -> pa.StructArray:
    """Adds to `kinds` the place and the text of the first cell of each new kind."""
    text, found = cells.text(), list[tuple[str, np.ndarray]]()
    if len(nested := np.flatnonzero(cells.are(LIST, OBJECT, PICTURE))):
        values = list(map(_as_json, cells.take(nested).values()))
        texts = pa.array([json.dumps(value, default=_no_json) for value in values], pa.string())
        text = pc.replace_with_mask(text, cells.are(LIST, OBJECT, PICTURE), texts)
        found += _kinds_of_values(values, nested)
    if (numbers := cells.typed_numbers()) is not None:
        found += _kinds_of_numbers(numbers, np.arange(len(text)))
    elif len(spelt := np.flatnonzero(cells.are(NUMBER))):
        text = pc.if_else(cells.are(NUMBER) & as_mask(pc.equal(text, "NaN")), None, text)
        found += _kinds_of_spelt_numbers(text.take(spelt), spelt)
    if len(untyped := np.flatnonzero(cells.are(UNTYPED))):
        found += _guessed_kinds(text.take(untyped), untyped, has_commas)
    found += [("text", np.flatnonzero(cells.are(TEXT))), ("bool", np.flatnonzero(cells.are(BOOL)))]
    for at, kind in sorted((int(rows[0]), kind) for kind, rows in found if len(rows)):
        if kind not in kinds:
            kinds[kind] = [where(at), text[at].as_py()[:60]]
    return pa.StructArray.from_arrays([text, pa.array(cells.are(TEXT))], fields=list(CELL_TYPE))


def _kinds_of_numbers(numbers: pa.Array, rows: np.ndarray, prefix: str = "") -> Found:
    sizes = np.abs(np.asarray(numbers.cast(pa.float64(), safe=False).fill_null(0)))
    is_valid, is_whole = np.asarray(numbers.is_valid()), pa.types.is_integer(numbers.type)
    if numbers.type == pa.uint64():
        is_too_long = np.asarray(numbers.fill_null(0)) >= 2**63
        yield "text", rows[is_too_long]
        is_valid = is_valid & ~is_too_long
    yield prefix + ("int" if is_whole else "float"), rows[is_valid]
    yield WIDE, rows[_needs_64_bits(sizes)]
    yield LONG, rows[(sizes >= 2**53) & is_whole]


def _kinds_of_spelt_numbers(text: pa.StringArray, rows: np.ndarray, prefix: str = "") -> Found:
    """A whole number of over 63 bits is text, since it must not be rounded."""
    text = pc.utf8_ltrim(text, "+")
    is_whole = as_mask(pc.match_substring_regex(text, r"^-?\d+$"))
    is_too_long = is_whole & as_mask(pc.greater(pc.binary_length(text), 18))
    is_too_long[is_too_long] = [
        len(digits) > 20 or abs(int(digits)) >= 2**63
        for digits in text.filter(is_too_long).to_pylist()
    ]
    yield "text", rows[is_too_long]
    fits = is_whole & ~is_too_long
    yield from _kinds_of_numbers(text.filter(fits).cast(pa.int64()), rows[fits], prefix)
    text, rows = pc.replace_substring(text.filter(~is_whole), ",", "."), rows[~is_whole]
    yield from _kinds_of_numbers(fractions := text.cast(pa.float64()), rows, prefix)
    yield ENDLESS, rows[as_mask(pc.is_inf(fractions)) & ~as_mask(pc.match_substring(text, "nf"))]


def _guessed_kinds(text: pa.StringArray, rows: np.ndarray, has_commas: bool) -> Found:
    text, point = pc.utf8_trim_whitespace(text), "[.,]" if has_commas else r"\."
    pattern = f"^({_WHOLE}|{_FRACTION.replace('POINT', point)})$"
    is_number = as_mask(pc.match_substring_regex(text, pattern))
    numbers, places = text.filter(is_number), rows[is_number]
    is_grouped = as_mask(pc.match_substring_regex(numbers, _THOUSANDS))
    yield GROUPED, places[is_grouped & ~(is_comma := as_mask(pc.match_substring(numbers, ",")))]
    yield COMMA, places[is_comma]
    is_doubtful = is_grouped & ~is_comma
    yield from _kinds_of_spelt_numbers(numbers.filter(~is_doubtful), places[~is_doubtful], GUESSED)

    text, rows = text.filter(~is_number), rows[~is_number]
    if len(rows):
        is_null = as_mask(is_blank(text))
        is_truth = as_mask(pc.is_in(pc.utf8_lower(text), pa.array(["true", "false"])))
        is_list = as_mask(pc.starts_with(text, "["))
        yield from [(BLANK, rows[is_null]), (GUESSED + "bool", rows[is_truth])]
        yield "text", rows[~(is_null | is_truth | is_list)]
        values = list(map(_list_of_numbers, text.filter(is_list).to_pylist()))
        for kind, at in _kinds_of_values(values, rows[is_list]):
            yield GUESSED + kind if "[" in kind else kind if kind == WIDE else "text", at


def _list_of_numbers(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _kinds_of_values(values: list[Any], rows: np.ndarray) -> Found:
    for at, value in enumerate(values):
        kind = "json"
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            kind = "texts"
        elif isinstance(value, list):
            with suppress(ValueError):  # lists of unequal length
                array = np.array(value)
                element = {"b": "bool", "i": "int", "f": "float"}.get(array.dtype.kind)
                if element == "float" and (np.abs(array) >= 2**53).any():
                    element = None  # whole numbers among them would be rounded
                kind = f"{element}{list(array.shape)}" if element else kind
                if element and _needs_64_bits(np.abs(array.astype(float))).any():
                    yield WIDE, rows[at : at + 1]
        yield kind, rows[at : at + 1]


def _needs_64_bits(sizes: np.ndarray) -> np.ndarray:
    """Whether float32 would lose a number, or change its whole part."""
    is_tiny = (sizes > 0) & (sizes < np.finfo(np.float32).tiny)
    return np.isfinite(sizes) & ((sizes > 2**24) | is_tiny)


def _as_json(value: Any) -> Any:
    if isinstance(value, JSONNumber):
        return json.loads(value)
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, Mapping):
        return {str(name): _as_json(item) for name, item in value.items()}
    if isinstance(value, Decimal | date):
        return float(value) if isinstance(value, Decimal) else value.isoformat()
    return value.tolist() if hasattr(value, "tolist") else value  # numpy's and torch's


def _no_json(value: object) -> None:
    raise TypeError(f"holds a {type(value).__name__}, which is no JSON value")
