"""A row of a step is one integer: a record's index, and above it which occurrence of it this is.

Above that is its place in a group, with `group_size`. Draws hash the whole row, so each occurrence
has its own. The first one is the index itself.
"""

import numpy as np

PADDING = -1  # a place that only evens out the ranks
_INDEX_BITS, _OCCURRENCE_BITS = 31, 20
MOST_REPEATS, LARGEST_GROUP = 1_000_000, 4096


def indices_of(rows: np.ndarray) -> np.ndarray:
    if rows.dtype == np.int32:  # it has no room for occurrences
        return rows
    return np.where(rows == PADDING, PADDING, rows & ((1 << _INDEX_BITS) - 1))


def occurrences_of(rows: np.ndarray) -> np.ndarray:
    return np.zeros(len(rows), np.uint8) if rows.dtype == np.int32 else rows >> _INDEX_BITS


def as_rows(indices: np.ndarray, occurrences: np.ndarray | int) -> np.ndarray:
    return indices.astype(np.int64) | (np.asarray(occurrences, np.int64) << _INDEX_BITS)


def in_groups(rows: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
    """What would stand at these places if each row came `size` times in a row."""
    groups, members = np.divmod(places, size)
    return rows[groups].astype(np.int64) | members << (_INDEX_BITS + _OCCURRENCE_BITS)


def groups_of(rows: np.ndarray) -> np.ndarray:
    """The rows without their places in a group."""
    return rows.astype(np.int64) & ((1 << (_INDEX_BITS + _OCCURRENCE_BITS)) - 1)


def places_in_runs(lengths: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... through each of several runs that lie end to end."""
    return np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)


def equals_before(values: np.ndarray) -> np.ndarray:
    """For each value, how many equal ones come before it."""
    order, counts = np.argsort(values, kind="stable"), np.zeros(len(values), np.int64)
    counts[order] = places_in_runs(run_lengths(values[order]))
    return counts


def run_lengths(values: np.ndarray) -> np.ndarray:
    """Of the stretches of equal values."""
    starts = np.flatnonzero(values[1:] != values[:-1]) + 1
    return np.diff(starts, prepend=0, append=len(values))
