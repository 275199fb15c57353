"""The numbers that a layout's own fields hold: sizes, labels and ranks."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.sources.tables.cells import NULL, Cells, as_mask, is_blank
from datamodules.sources.tables.columns import Columns
from datamodules.sources.tables.rows import Rows

_SIDE = r"^(-[01]|\d{1,9})([.,]0{1,2})?$"  # not 1.024, which may mean 1024
_NUMBER = r"(?i)^[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|infinity)$"
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def stated_sizes(rows: Rows, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    """(heights, widths). Both are 0 where either is not given."""
    sides, faults = [], []
    for field in ("width", "height"):
        values, is_wrong = _parsed(columns.field(rows, field), _SIDE)
        values = np.nan_to_num(values, nan=0, posinf=-2, neginf=-2)
        is_wrong |= (values != np.floor(values)) | (values < -1) | (values >= 10**9)
        faults += [(at, field) for at in np.flatnonzero(is_wrong)[:1].tolist()]
        sides.append(np.where(is_wrong, 0, values).astype(np.int32))
    for at, field in sorted(faults, key=lambda fault: fault[0]):
        cell, wanted = columns.field(rows, field).values()[at], "a whole number of pixels, or empty"
        raise columns.wrong(rows, at, columns.names[field], cell, wanted)
    is_known = (sides[0] > 0) & (sides[1] > 0)
    return sides[1] * is_known, sides[0] * is_known


def scores(rows: Rows, columns: Columns, field: str, cells: Cells | None = None) -> np.ndarray:
    """NaN where there is none. `cells` has one for each row, and is by default the field's."""
    cells = cells or columns.field(rows, field)
    values, is_wrong = _parsed(cells, _NUMBER)
    odd = np.flatnonzero(is_wrong)
    words = pc.utf8_lower(pc.utf8_trim_whitespace(cells.take(odd).text()))
    truths = pc.index_in(words, pa.array(list(_TRUTHS)))
    for at in odd[np.asarray(truths.is_null())][:1].tolist():
        raise columns.wrong(rows, at, columns.names[field], cells.values()[at], "a number")
    values[odd] = np.array(list(_TRUTHS.values()))[truths.to_numpy()]
    return values


def _parsed(cells: Cells, pattern: str) -> tuple[np.ndarray, np.ndarray]:
    """(the numbers, with NaN for any other cell; which of those others are not blank)."""
    is_wrong = np.zeros(len(cells.types), bool)
    if (numbers := cells.typed_numbers()) is None:
        text = pc.utf8_trim_whitespace(cells.text())
        is_number = as_mask(pc.match_substring_regex(text, pattern))
        others = np.flatnonzero(~is_number & (cells.types != NULL))
        is_wrong[others] = ~as_mask(is_blank(text.take(others)))
        numbers = pc.replace_substring(pc.if_else(is_number, text, None), ",", ".")
    return np.array(numbers.cast(pa.float64(), safe=False).fill_null(np.nan)), is_wrong
