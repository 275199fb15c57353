"""Takes the columns that a user wants from a row of any layout.

A cell goes into the index as text, and its kind is noted. Only all rows together tell a column's
type: see `sources/columns.py`.
"""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np

from datamodules.errors import DataError, nearest
from datamodules.io.text import JSONNumber
from datamodules.sources.columns import BLANK, BLANKS, GUESSED
from datamodules.sources.layouts.columns import listed, plain
from datamodules.sources.records import IndexRow, ReadContext
from datamodules.sources.wanted import SOURCE_FILE, SOURCE_ROW, Wanted

ABSENT = object()
# No leading zero, so that 007 is text. Longer whole numbers would not fit into 64 bits.
_WHOLE = re.compile(r"[-+]?(0|[1-9]\d{0,18})")
_FRACTION = r"[-+]?(?=.*[\D])(?=.*\d)(0|[1-9]\d*|(?=\.))(POINT\d*)?([eE][-+]?\d+)?"


class Untyped(str):
    """Text from a file that has no types, such as CSV, which may spell a number."""


class ExtraReader:
    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._unseen = set(self._wanted.text_columns) - {SOURCE_FILE, SOURCE_ROW}
        self._offered: dict[str, None] = {}
        self._fraction = re.compile(_FRACTION.replace("POINT", r"\."))

    @property
    def _wanted(self) -> Wanted:
        return self._context.options.wanted

    def allow_decimal_commas(self) -> None:
        self._fraction = re.compile(_FRACTION.replace("POINT", "[.,]"))

    def get(self, row: Mapping[str, Any], column: str) -> Any:
        """None if the row has no such column. `finish` objects if no row had it."""
        value = lookup(row, column)
        if value is ABSENT:
            if len(self._offered) < 100:
                self._offered |= dict.fromkeys(map(str, row))
            return None
        self._unseen.discard(column)
        return value

    def complete(self, record: IndexRow, row: Mapping[str, Any], file: str, at: int) -> IndexRow:
        """The record with its cells and its weighted captions. It is row `at` of the file."""
        if self._wanted.columns:
            row = {SOURCE_FILE: file, SOURCE_ROW: at, **row}
            where = self._context.where(record.number) if self._context.info.unit else file
            cells = (self.cell(name, self.get(row, name), where) for name in self._wanted.columns)
            record = record._replace(cells=tuple(cells))
        if self._wanted.prompts:
            captions, weights = self._captions(record.number, row)
            record = record._replace(captions=captions, weights=weights)
        return record

    def finish(self) -> None:
        for column in sorted(self._unseen) if self._offered else ():
            close = nearest(column, self._offered)
            raise DataError(
                f'{self._context.name}: no column "{column}" (found '
                f"{listed([close] if close else self._offered)}). Correct the name, or add it."
            )

    def _captions(self, number: int, row: Mapping[str, Any]) -> tuple[list[str], list[float]]:
        captions, weights = [], []
        for column, weight in self._wanted.prompts:
            value = self.get(row, column)
            values = value if isinstance(value, list | tuple) else [value]
            if not all(isinstance(each, str | int | float | None) for each in values):
                message = f'"{column}" is {repr(value)[:80]}, but must be text, or a list of texts.'
                raise self._context.error(number, message)
            texts = [str(each) for each in values if _as_text(each)]
            captions += texts
            weights += [weight / len(texts) for _ in texts]
        return captions or [""], weights or [1.0]

    def cell(self, column: str, value: Any, where: str) -> str | None:
        """Its text. The first cell of each kind is kept, for messages."""
        text: str | None
        if isinstance(value, Untyped):
            kind, text = self._guess(value), str(value)
        else:
            kind, text = _typed(value)
        if text is not None:
            self._unseen.discard(column)
            self._context.info.kinds.setdefault(column, {}).setdefault(kind, [where, text[:60]])
        return text

    def _guess(self, cell: str) -> str:
        text = cell.strip().lower()
        if text in BLANKS:
            return BLANK
        if text in ("true", "false"):
            return GUESSED + "bool"
        if _WHOLE.fullmatch(text):
            return GUESSED + "int" if abs(int(text)) < 2**63 else "text"
        if self._fraction.fullmatch(text):
            return GUESSED + "float"
        if text.startswith("["):
            with suppress(ValueError, RecursionError):
                if (kind := _typed(json.loads(cell))[0]) not in ("other", "texts"):
                    return GUESSED + kind
        return "text"


def lookup(row: Any, column: str) -> Any:
    """By its exact name, else whatever its case, else as a path such as "scores.aesthetic"."""
    if not isinstance(row, Mapping):
        return ABSENT
    if column in row:
        return row[column]
    if alike := [name for name in row if plain(name) == plain(column) != ""]:
        return row[alike[0]]
    outer, dot, inner = column.partition(".")
    return lookup(lookup(row, outer), inner) if dot else ABSENT


def _as_text(cell: Any) -> str:
    """Empty for a null, which pandas writes as NaN."""
    return "" if _typed(cell)[1] is None else str(cell).strip()


def _typed(value: Any) -> tuple[str, str | None]:
    """(kind, text). A null has no text."""
    value = _as_python(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "", None
    if isinstance(value, str):
        return "text", value
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "texts", json.dumps(value)
    if isinstance(value, bool | int | float):
        is_too_long = isinstance(value, int) and abs(value) >= 2**63
        return "text" if is_too_long else type(value).__name__, str(value)
    with suppress(ValueError):  # lists of unequal length
        array = np.array(value if isinstance(value, list) else None)
        if kind := {"b": "bool", "i": "int", "f": "float"}.get(array.dtype.kind):
            return f"{kind}{list(array.shape)}", json.dumps(value)
    return "other", repr(value)[:60]


def _as_python(value: Any) -> Any:
    if isinstance(value, JSONNumber):
        return json.loads(value)
    if isinstance(value, list | tuple):
        return list(map(_as_python, value))
    if isinstance(value, Decimal | date):
        return float(value) if isinstance(value, Decimal) else value.isoformat()
    return value.tolist() if hasattr(value, "tolist") else value  # numpy's and torch's
