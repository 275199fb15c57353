"""Moves a record's copies apart: into different steps where there are enough, and over the epoch.

The places of one kind of row form a table, with a column for each step. It is filled line by line,
record after record, so a record's copies fall into neighbouring columns:

    step     0 1 2 3 4
             a a a b b
             b c c c d
             d d e e e

Neighbouring columns get times that lie far apart. Then the records that lie wholly in one line
trade places there, so that the copies of two records do not keep meeting.
"""

import numpy as np

from datamodules.plan.draws import GOLDEN, bits, key_of, permutation
from datamodules.plan.rows import PADDING, equals_before, indices_of, places_in_runs, run_lengths
from datamodules.plan.steps import Plan


def spread(plan: Plan, kinds: np.ndarray, key: int) -> tuple[np.ndarray, np.ndarray]:
    """(the plan's rows in their new places, an order for its steps).

    The plan has its steps in the order of its rows. Rows of one kind may trade places.
    """
    buckets = plan.table["bucket"]
    times = equals_before(buckets).astype(np.uint64) * GOLDEN + bits(key, buckets)
    by_time = np.argsort(times, kind="stable")
    turn_of_step = np.argsort(by_time)
    step_of_place = np.arange(len(plan), dtype=np.int32).repeat(plan.table["length"])
    places, rows = np.flatnonzero(plan.rows != PADDING), plan.rows.copy()
    kinds = kinds[places].astype(np.min_scalar_type(kinds.max(initial=0)))
    order = np.argsort(kinds, kind="stable")
    for alike in np.split(places[order], run_lengths(kinds[order]).cumsum()[:-1]):
        if len(alike) > 1:
            _rearrange(rows, alike, step_of_place[alike], turn_of_step, key_of(key, alike[0]))
    return rows, by_time


def _rearrange(
    rows: np.ndarray, places: np.ndarray, steps: np.ndarray, turn_of_step: np.ndarray, key: int
) -> None:
    heights = run_lengths(steps)
    columns = np.argsort(-heights, kind="stable")
    tops = (heights.cumsum() - heights)[columns]
    widths = len(heights) - np.bincount(heights).cumsum()[:-1]
    lines = np.arange(len(widths)).repeat(widths)
    in_table = tops[places_in_runs(widths)] + lines

    own = rows[places]
    own = own[_ranking(indices_of(own))]
    counts = run_lengths(indices_of(own))
    records = permutation(key, len(counts))
    records = records[_ranking(counts.max() - counts[records])]  # the most frequent ones first
    firsts, counts = (counts.cumsum() - counts)[records], counts[records]
    copies = places_in_runs(counts)
    own = own[firsts.repeat(counts) + copies]

    ends = counts.cumsum()
    is_free = (lines[ends - counts] == lines[ends - 1]).repeat(counts)
    chance = bits(key, np.flatnonzero(is_free)) >> np.uint64(48)
    wished = ((copies[is_free] << 16) + chance.astype(np.int64)) // counts.repeat(counts)[is_free]
    lines, free = lines[is_free], in_table[is_free]
    in_table[is_free] = free[_ranking(lines * len(turn_of_step) + turn_of_step[steps[free]])]
    own[is_free] = own[is_free][_ranking((lines << 16) + wished)]
    rows[places[in_table]] = own


def _ranking(values: np.ndarray) -> np.ndarray:
    """A stable argsort, by a far quicker sort where the position fits into the low bits."""
    shift = len(values).bit_length()
    if int(values.max(initial=0)).bit_length() + shift > 63:
        return np.argsort(values, kind="stable")
    return np.sort(values.astype(np.int64) << shift | np.arange(len(values))) & ((1 << shift) - 1)
