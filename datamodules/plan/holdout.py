"""`val_fraction`: a split that depends on each group's key alone, and on no other record."""

import numpy as np

from datamodules.plan.draws import bits, key_of, uniform

_PIECE = 1 << 18


def held_out(group_keys: np.ndarray, indices: np.ndarray, fraction: float) -> np.ndarray:
    """Which of these records are for validation. If no group is, the one nearest to it is."""

    def draws(start: int) -> np.ndarray:
        return uniform(key_of("holdout"), group_keys[indices[start : start + _PIECE]])

    starts = range(0, len(indices), _PIECE)
    is_held = np.concatenate([draws(start) < fraction for start in starts])
    if is_held.any():
        return is_held
    lowest = min(draws(start).min() for start in starts)
    return np.concatenate([draws(start) == lowest for start in starts])


def with_one_key_for_each_file(group_keys: np.ndarray, files: np.ndarray) -> np.ndarray:
    """Where a file goes by several names, all its records get the key of one of them."""
    order = np.lexsort((bits(key_of("name"), group_keys), files))
    is_first = np.append(True, np.diff(files[order]) != 0)
    keys = np.empty_like(group_keys)
    keys[order] = group_keys[order[is_first]][is_first.cumsum() - 1]
    return keys
