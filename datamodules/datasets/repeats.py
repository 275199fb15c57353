"""From `repeats`, `balance` and kohya's folders to how often each training record comes."""

from dataclasses import replace

import numpy as np

from datamodules.datasets.split import Split
from datamodules.errors import DataError
from datamodules.io.cache.arrays import kept, shared, state_of_arrays
from datamodules.io.limits import check_record_count
from datamodules.plan.repeats import Repeats, balanced, lines_of
from datamodules.plan.rows import MOST_REPEATS
from datamodules.sources.account import Account


def with_repeats(split: Split, repeats: float | str | None, balance: str | None) -> Split:
    source, indices = split.source, split.records.indices
    if repeats in (None, 1) and balance is None and source.repeats() is None:
        return split
    counts = _counts(split, repeats)
    if not counts.all():
        if not counts.any():
            raise DataError(
                f"repeats leaves nothing of {source.name}. Give some record more than 0."
            )
        (account := Account()).add(split.left_out)
        account.leave_out("with repeats of 0", count=int(np.count_nonzero(counts == 0)))
        split = replace(split.without(counts == 0), left_out=account)
        counts, indices = counts[counts > 0], split.records.indices
    classes = None if balance is None else shared(source.classes_in(balance, indices))
    counts = shared(counts if classes is None else balanced(counts, classes))
    if (counts == 1).all():
        return split
    check_record_count(f"With its repeats, an epoch of {source.name}", int(counts.sum()))

    state = state_of_arrays(counts, *([] if classes is None else [classes]))
    seed = split.augmentation.seed
    line, place = kept("lines", state, seed, lambda: lines_of(counts, classes, seed))
    count_of_line = np.zeros(line.max() + 1)
    count_of_line[line] = counts
    records = replace(split.records, repeats=Repeats(line, place, count_of_line), keeps_all=True)
    return replace(split, records=records)


def _counts(split: Split, repeats: float | str | None) -> np.ndarray:
    source, indices = split.source, split.records.indices
    if isinstance(repeats, str):
        counts = source.numbers_in(repeats)[indices]
    else:
        counts = np.full(len(indices), 1.0 if repeats is None else float(repeats))
    if (of_folders := source.repeats()) is not None:
        counts = counts * of_folders[indices]
    for at in np.flatnonzero(~((counts >= 0) & (counts <= MOST_REPEATS)))[:1]:
        count = "no value" if np.isnan(counts[at]) else f"{counts[at]:g}"
        raise DataError(
            f"{source.describe(indices[at])}: it has {count} for repeats, which must be from 0 to "
            f"{MOST_REPEATS:,}. Mend that, or leave the record out with a filter."
        )
    return counts
