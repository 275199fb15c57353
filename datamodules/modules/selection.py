"""Which of the opened records are trained on, which validated on, and which left out."""

import logging
from collections.abc import Sequence
from pathlib import Path

from datamodules.errors import DataError
from datamodules.load.split import Split
from datamodules.modules import ranks
from datamodules.plan.holdout import hold_out
from datamodules.sources.exclude import excluded, read_list

log = logging.getLogger(__name__)


def select(
    train: Split | None,
    val: Split | None,
    exclude: str | Path | Sequence[str | Path] | None,
    val_fraction: float,
    val_was_found: bool,
) -> tuple[Split | None, Split | None]:
    """For validation, data that was named comes first, then `val_fraction`, then data found."""
    if val_fraction and val and val_was_found:
        if train and ranks.is_first():
            log.warning(f"{val.source.name} is not used, since val_fraction is set.")
        train, val = train or val, None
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
