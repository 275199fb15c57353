"""A row of a step is one integer: a record's index, and above it which occurrence of it this is.

Draws hash the whole row, so each occurrence has its own. The first one is the index itself.
"""

import numpy as np

PADDING = -1  # a place that only evens out the ranks
_INDEX_BITS = 31


def indices_of(rows: np.ndarray) -> np.ndarray:
    if rows.dtype == np.int32:  # it has no room for occurrences
        return rows
    return np.where(rows == PADDING, PADDING, rows & ((1 << _INDEX_BITS) - 1))


def occurrences_of(rows: np.ndarray) -> np.ndarray:
    return np.zeros(len(rows), np.uint8) if rows.dtype == np.int32 else rows >> _INDEX_BITS


def as_rows(indices: np.ndarray, occurrences: np.ndarray | int) -> np.ndarray:
    return indices.astype(np.int64) | (np.asarray(occurrences, np.int64) << _INDEX_BITS)
