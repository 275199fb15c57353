"""`val_fraction`: a split that depends on the records alone, not on seed, epoch or ranks."""

import numpy as np

from datamodules.errors import DataError
from datamodules.plan.draws import key_of, permutation


def hold_out(
    records: np.ndarray, groups: np.ndarray, fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """(train, val). `groups` numbers the source's records; a group stays on one side."""
    # Sized by the whole source, so that excluding a record moves no other across the split.
    sizes = np.bincount(groups)
    order = permutation(key_of("holdout"), len(sizes))
    needed = np.searchsorted(np.cumsum(sizes[order]), max(1, round(fraction * len(groups)))) + 1
    held = np.isin(groups[records], order[:needed])
    if held.all() or not held.any():
        raise DataError(
            f"val_fraction={fraction} leaves one side empty: there are {len(records)} records, in "
            f"{len(sizes)} groups that share an image or a pair's prompt. Change it, or add data."
        )
    return records[~held], records[held]
