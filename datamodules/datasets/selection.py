"""Which of the opened records are trained on, which validated on, and which left out."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from datamodules.datasets.split import Split
from datamodules.errors import DataError
from datamodules.io.cache.arrays import kept
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath
from datamodules.plan.holdout import held_out
from datamodules.sources.exclude import excluded

T = TypeVar("T", str, DataPath)


def worth_opening(train: T | None, val: T | None, val_fraction: float) -> tuple[T | None, T | None]:
    """Of the splits found under a root. Nobody named that `val`, so `val_fraction` comes first."""
    if not val_fraction:
        return train, val
    if train and val:
        notice(f"The split {val} is not used, since val_fraction is set.")
    return train or val, None


def without_excluded(
    splits: list[Split], exclude: Sequence[str | Path], quiet: bool = False
) -> list[Split]:
    if not exclude:
        return splits
    masks, unused = excluded([split.source for split in splits], exclude)
    if unused and not quiet:
        notice(
            f"{len(unused)} names in exclude match no record, such as {min(unused)}. "
            "If the data set has moved, write the list again with `t2i check`."
        )
    rests = []
    for split, mask in zip(splits, masks, strict=True):
        rests.append(split.only(split.records.indices[~mask[split.records.indices]]))
        if not rests[-1].records:
            raise DataError(f"exclude leaves nothing of {split.source.name}. Shorten it.")
    return rests


def select(
    train: Split | None,
    val: Split | None,
    test: Split | None,
    exclude: Sequence[str | Path],
    val_fraction: float,
) -> tuple[Split | None, Split | None, Split | None]:
    splits = without_excluded([split for split in (train, val, test) if split], exclude)
    train, val, test = (splits.pop(0) if given else None for given in (train, val, test))
    if val_fraction and train and not val:
        return *_divided(train, val_fraction), test
    if val_fraction:
        cause = "validation data is given" if val else "there is no training data"
        notice(f"val_fraction is not used, since {cause}.")
    return train, val, test


def _divided(split: Split, fraction: float) -> tuple[Split, Split]:
    source, indices = split.source, split.records.indices
    in_source = kept("holdout", source.state, fraction, lambda: held_out(source.groups(), fraction))
    is_held = in_source[indices]
    if is_held.all() or not is_held.any():
        groups = len(np.unique(source.groups()[indices]))
        raise DataError(
            f"val_fraction={fraction} leaves one side empty: there are {len(indices)} records, in "
            f"{groups} groups that share an image or a pair's prompt. Change it, or add data."
        )
    return split.only(indices[~is_held]), split.only(indices[is_held])
