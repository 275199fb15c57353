"""How runs were planned whose checkpoints hold a state of version 1. They go on that way."""

from dataclasses import dataclass

import numpy as np

from datamodules.plan.batching import Batching
from datamodules.plan.draws import key_of, permutation
from datamodules.plan.short_steps import CropLimitedRecords, EqualSteps, Walk


@dataclass(frozen=True, eq=False, kw_only=True)
class UnpaddedRecords(CropLimitedRecords):
    """Short steps had no padding, so they depended on the number of ranks."""

    @property
    def has_full_steps(self) -> bool:
        return False

    def same_steps(self, one: Batching, other: Batching) -> bool:
        return one == other

    def layout(self, counts: np.ndarray, batching: Batching) -> list[EqualSteps]:
        return Walk(self, counts, self.global_batches(batching), batching.world_size).steps


def held_out_by_position(groups: np.ndarray, fraction: float) -> np.ndarray:
    """For each record, whether it is for validation. `groups` numbers them as they first appear."""
    sizes = np.bincount(groups)
    order = permutation(key_of("holdout"), len(sizes))
    needed = np.searchsorted(np.cumsum(sizes[order]), max(1, round(fraction * len(groups)))) + 1
    is_held = np.zeros(len(sizes), bool)
    is_held[order[:needed]] = True
    return is_held[groups]
