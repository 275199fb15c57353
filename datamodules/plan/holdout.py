"""`val_fraction`: a split that depends on the records alone, not on seed, epoch or ranks."""

import numpy as np

from datamodules.plan.draws import key_of, permutation


def held_out(groups: np.ndarray, fraction: float) -> np.ndarray:
    """For each record, whether it is for validation. Records of one group stay on one side.

    It goes by the whole source, so that excluding a record moves no other across the split.
    """
    sizes = np.bincount(groups)
    order = permutation(key_of("holdout"), len(sizes))
    needed = np.searchsorted(np.cumsum(sizes[order]), max(1, round(fraction * len(groups)))) + 1
    is_held = np.zeros(len(sizes), bool)
    is_held[order[:needed]] = True
    return is_held[groups]
