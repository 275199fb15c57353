"""Which of the opened records are trained on, which validated on, and which left out."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from datamodules.datasets.split import Split
from datamodules.errors import DataError
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath
from datamodules.plan.holdout import hold_out
from datamodules.sources.exclude import excluded, read_list

T = TypeVar("T", str, DataPath)


def worth_opening(train: T | None, val: T | None, val_fraction: float) -> tuple[T | None, T | None]:
    """Of the splits found under a root. Nobody named that `val`, so `val_fraction` comes first."""
    if not val_fraction:
        return train, val
    if train and val:
        notice(f"The split {val} is not used, since val_fraction is set.")
    return train or val, None


def select(
    train: Split | None,
    val: Split | None,
    test: Split | None,
    exclude: DataPath | Sequence[str | Path] | None,
    val_fraction: float,
) -> tuple[Split | None, Split | None, Split | None]:
    splits = [split for split in (train, val, test) if split]
    for source in (split.source for split in splits):
        reasons = ", ".join(f"{count} {why}" for why, count in source.left_out.items() if count)
        if reasons:
            notice(f"{source.name}: left out {reasons}.")
    if exclude is not None:
        names = read_list(exclude) if isinstance(exclude, DataPath) else exclude
        masks = excluded([split.source for split in splits], names)
        for n, (split, mask) in enumerate(zip(splits, masks, strict=True)):
            splits[n] = split.only(split.records.indices[~mask[split.records.indices]])
            if not splits[n].records:
                raise DataError(f"exclude leaves nothing of {split.source.name}. Shorten it.")
        train, val, test = (splits.pop(0) if given else None for given in (train, val, test))
    if val_fraction and train and not val:
        kept, held = hold_out(train.records.indices, train.source.groups(), val_fraction)
        return train.only(kept), train.only(held), test
    if val_fraction:
        cause = "validation data is given" if val else "there is no training data"
        notice(f"val_fraction is not used, since {cause}.")
    return train, val, test
