"""How often each record comes in an epoch, under `repeats` and `balance`.

A record with 2.4 comes twice, and in two epochs of five a third time. Records of one count stand in
a fixed, shuffled line, and each epoch gives its extra copies to those who are next in it. The lines
share the epoch's extra copies by systematic sampling, so that their number never changes.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from datamodules.plan.draws import GOLDEN, key_of, permutation
from datamodules.plan.rows import as_rows, equals_before, places_in_runs

_FRACTION_BITS = 30


@dataclass(frozen=True, eq=False)
class Repeats:
    """Each array has an entry for each record of a split, or else for each line."""

    line: np.ndarray
    place: np.ndarray  # in its line
    count_of_line: np.ndarray

    @property
    def has_fractions(self) -> bool:
        return bool(self._extra_bounds[-1])

    def rows(self, indices: np.ndarray, epoch: int) -> np.ndarray:
        counts = self._wholes[self.line]
        if self.has_fractions:
            before, after = map(self._extras_before, (epoch, epoch + 1))
            turn = (self.place - before[self.line]) % self._lengths[self.line]
            counts = counts + (turn < (after - before)[self.line])
        return as_rows(indices.repeat(counts), places_in_runs(counts))

    def _extras_before(self, epoch: int) -> np.ndarray:
        """For each line, its extra copies in all earlier epochs."""
        offsets = np.arange(epoch, dtype=np.uint64) * GOLDEN >> np.uint64(64 - _FRACTION_BITS)
        wholes, fractions = np.divmod(self._extra_bounds, 1 << _FRACTION_BITS)
        below = np.sort(offsets.astype(np.int64)).searchsorted(fractions)
        return np.diff(wholes * epoch + below)

    @cached_property
    def _wholes(self) -> np.ndarray:
        return np.floor(self.count_of_line + 1e-9).astype(np.int32)

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.bincount(self.line)

    @cached_property
    def _extra_bounds(self) -> np.ndarray:
        """The running sum of the lines' extra copies in an epoch, which ends on a whole number."""
        fractions = self.count_of_line - self._wholes
        extras = np.where(fractions > 1e-9, fractions * self._lengths, 0)
        room = np.where(extras > 0, self._lengths - extras, 0)
        if room.any():  # rounded up, so that no record's turn comes later than its count says
            total = max(1, math.ceil(math.fsum(extras) - 1e-6))
            extras = extras + room * ((total - math.fsum(extras)) / math.fsum(room))
        bounds = np.append(0, extras.cumsum()).round(6)
        return (np.minimum(bounds, bounds[-1].round()) * (1 << _FRACTION_BITS)).astype(np.int64)


def lines_of(counts: np.ndarray, classes: np.ndarray | None, seed: int) -> np.ndarray:
    """(each record's line, its place there). A line has one count, and one class."""
    line = np.unique(counts).searchsorted(counts)
    if classes is not None:
        line = line * (int(classes.max()) + 1) + classes
        line = np.unique(line).searchsorted(line)
    order, place = permutation(key_of(seed, "turns"), len(line)), np.empty(len(line), np.int32)
    place[order] = equals_before(line.astype(np.min_scalar_type(line.max()))[order])
    return np.stack([line.astype(np.int32), place])


def balanced(counts: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The counts, scaled so that all classes have the same sum, and the total stays."""
    sums = np.bincount(classes, counts)
    return counts * (math.fsum(sums) / np.count_nonzero(sums) / sums[classes])
