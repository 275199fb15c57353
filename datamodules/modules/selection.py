"""Which of the opened records are trained on, which validated on, and which left out."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from datamodules.errors import DataError
from datamodules.load.split import Split
from datamodules.modules import ranks
from datamodules.plan.holdout import hold_out
from datamodules.sources.exclude import excluded, read_list

log = logging.getLogger(__name__)

T = TypeVar("T", str, Path)


def worth_opening(train: T | None, val: T | None, val_fraction: float) -> tuple[T | None, T | None]:
    """Of the splits found under a root. Nobody named that `val`, so `val_fraction` comes first."""
    if not val_fraction:
        return train, val
    if train and val and ranks.is_first():
        log.warning(f"The split {val} is not used, since val_fraction is set.")
    return train or val, None


def select(
    train: Split | None,
    val: Split | None,
    exclude: str | Path | Sequence[str | Path] | None,
    val_fraction: float,
) -> tuple[Split | None, Split | None]:
    splits = [split for split in (train, val) if split]
    for source in (split.source for split in splits):
        reasons = ", ".join(f"{count} {why}" for why, count in source.left_out.items() if count)
        if reasons and ranks.is_first():
            log.warning(f"{source.name}: left out {reasons}.")
    if exclude is not None:
        names = (
            read_list(Path(exclude).expanduser()) if isinstance(exclude, str | Path) else exclude
        )
        masks = excluded([split.source for split in splits], names)
        for n, (split, mask) in enumerate(zip(splits, masks, strict=True)):
            splits[n] = split.only(split.pool.records[~mask[split.pool.records]])
            if not len(splits[n].pool.records):
                raise DataError(f"exclude leaves nothing of {split.source.name}. Shorten it.")
        train, val = train and splits[0], val and splits[-1]
    if val_fraction and train and not val:
        kept, held = hold_out(train.pool.records, train.source.groups(), val_fraction)
        return train.only(kept), train.only(held)
    if val_fraction and ranks.is_first():
        log.warning("val_fraction is not used, since validation data is given.")
    return train, val
