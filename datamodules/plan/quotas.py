"""How many steps each bucket gets in an epoch.

A quota depends on the counts of records alone, so all epochs are equally long. With a global
batch of 8, and 34 records in three buckets:

    bucket    records    less the remainder    plus what was carried    steps    carried on
    tall           11                 10.35                    10.35        1          2.35
    square         18                 16.94                    19.29        2          3.29
    wide            5                  4.71                     8.00        1          0

Four steps hold 32 records, so each bucket first gives up its share of the remaining 2. Then each
takes the nearest whole number of steps, and carries the difference on to its neighbour.
"""

import numpy as np

from datamodules.plan.buckets import Buckets


def step_quotas(counts: np.ndarray, batches: np.ndarray, buckets: Buckets) -> np.ndarray:
    """Steps for each bucket, given its count of records and its global batch.

    Bucket sets are served from the largest down. What one leaves over moves to the next.
    """
    quotas = np.zeros(len(counts), np.int64)
    left_over = np.zeros(len(counts))  # by the set before; an average, so not whole numbers
    smallest_set = buckets.ranges[-1]
    reserve = _reserve(counts, batches, smallest_set)
    for bucket_set in buckets.ranges:
        own = slice(bucket_set.start, bucket_set.stop)
        moved_in = np.bincount(buckets.moved_into(bucket_set), left_over, len(counts))
        expected = counts[own] + moved_in[own]
        total = round(expected.sum())

        available = counts.sum() - quotas @ batches
        if bucket_set != smallest_set:
            available -= reserve
        usable = min(total, available)
        quotas[own] = _whole_steps(expected * (usable / max(total, 1)), usable, batches[own])

        share_used = quotas[own] @ batches[own] / max(total, 1)
        left_over = np.zeros(len(counts))
        left_over[own] = expected * (1 - share_used)
    return quotas


def _reserve(counts: np.ndarray, batches: np.ndarray, smallest_set: range) -> int:
    """The records that the larger sets must leave to the smallest.

    That one has no set to pass its records on to. If they cannot fill a step, they would be
    missed in every epoch, so it is left enough for one.
    """
    if not counts[smallest_set].any():
        return 0
    one_step = int(batches[smallest_set].max())
    is_most_of_the_data = counts.sum() < 2 * one_step
    return 0 if is_most_of_the_data else one_step


def _whole_steps(counts: np.ndarray, total: int, batches: np.ndarray) -> np.ndarray:
    """Steps for one set's buckets, which are in order of aspect ratio: the table above."""
    remainder = total % batches.max()
    shares = counts * (1 - remainder / max(total, 1))
    steps, carried = np.zeros(len(counts), np.int64), 0.0
    for bucket in np.flatnonzero(counts):
        carried += shares[bucket]
        steps[bucket] = max(0, round(carried / batches[bucket]))
        carried -= steps[bucket] * batches[bucket]

    # With batches of unequal size, the total can still be a step out either way.
    while steps @ batches > total:
        excess = np.where(steps > 0, steps * batches - counts, -np.inf)
        steps[excess.argmax()] -= 1
    while True:
        unused = total - steps @ batches
        could_take_a_step = (batches <= unused) & (counts > 0)
        if not could_take_a_step.any():
            return steps
        shortfall = np.where(could_take_a_step, counts - steps * batches, -np.inf)
        steps[shortfall.argmax()] += 1
