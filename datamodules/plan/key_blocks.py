"""A sequence of record keys in blocks, so that a state can know its records without listing them.

A block ends at each key that is a multiple of the *span*, and at the end of each file. So an edit
changes only the block that it is in, and all others are found again wherever they now are. With a
span of 1, each record is a block.
"""

from typing import NamedTuple

import numpy as np

from datamodules.plan.draws import bits
from datamodules.plan.rows import equals_before, places_in_runs

_BLOCKS = 100_000  # there are from this many to twice as many, if there are that many records
_AT_ONCE = 4096  # blocks


class Blocks(NamedTuple):
    digests: np.ndarray  # uint64
    lengths: np.ndarray  # int32
    folders: np.ndarray  # int32. Equal blocks of different folders hold different records.

    def records_in(self, blocks: np.ndarray) -> np.ndarray:
        """The positions of these blocks' records."""
        lengths = self.lengths[blocks].astype(np.int64)
        return self.starts[blocks].repeat(lengths) + places_in_runs(lengths)

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum(dtype=np.int64) - self.lengths


def span_for(records: int) -> int:
    return max(1, records // _BLOCKS)


def cut(keys: np.ndarray, file_starts: np.ndarray, folders: np.ndarray, span: int) -> Blocks:
    """`folders` has the number of each file's folder."""
    is_end = np.ones(len(keys), bool)
    if span > 1:  # a run of equal keys stays together
        is_end[:-1] = (keys[:-1] % np.uint64(span) == 0) & (keys[:-1] != keys[1:])
    is_end[file_starts - 1] = True
    ends = np.flatnonzero(is_end) + 1
    lengths = np.diff(ends, prepend=0)
    starts, digests = ends - lengths, np.empty(len(ends), np.uint64)
    for first in range(0, len(ends), _AT_ONCE):
        piece = slice(first, first + _AT_ONCE)
        placed = bits(keys[starts[first] : ends[piece][-1]], places_in_runs(lengths[piece]))
        digests[piece] = np.add.reduceat(placed, starts[piece] - starts[first])
    files = file_starts.searchsorted(starts, "right") - 1
    return Blocks(digests, lengths.astype(np.int32), folders[files].astype(np.int32))


def matches(then: Blocks, now: Blocks) -> tuple[np.ndarray, np.ndarray]:
    """(the blocks of `then` that are found again, where in `now`). Equal ones go by their order."""

    def names(blocks: Blocks) -> np.ndarray:
        in_folder = bits(blocks.digests, blocks.folders)
        return bits(in_folder, equals_before(in_folder))

    _, earlier, later = np.intersect1d(names(then), names(now), return_indices=True)
    return earlier, later
