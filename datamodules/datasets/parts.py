"""`t2i pack --part I/N`: a share of the records that follows from their keys alone."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.datasets.split import Split
from datamodules.plan.draws import bits, key_of
from datamodules.sources.source import Source


class Part(NamedTuple):
    number: int  # from 0
    of: int

    def holds(self, source: Source) -> np.ndarray:
        """For each of the source's records."""
        return bits(key_of("part"), source.keys()) % np.uint64(self.of) == self.number

    def of_split(self, split: Split) -> Split:
        indices = split.records.indices
        own = indices[self.holds(split.source)[indices]]
        return replace(split, records=replace(split.records, indices=own, repeats=None))
