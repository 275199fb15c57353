"""Which of the opened records are trained on, which validated on, and which left out."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from datamodules.datasets.split import Split
from datamodules.errors import DataError
from datamodules.io.cache.arrays import kept, shared, state_of_arrays
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath
from datamodules.plan.holdout import held_out, with_one_key_for_each_file
from datamodules.plan.released import held_out_by_position
from datamodules.sources.account import EXAMPLES, Account
from datamodules.sources.exclude import excluded
from datamodules.sources.keys import hash_of
from datamodules.sources.source import Source

T = TypeVar("T", str, DataPath)


class SourceSplits(NamedTuple):
    """The splits of one source of a dataset."""

    train: Split | None
    val: Split | None = None
    test: Split | None = None


def worth_opening(train: T | None, val: T | None, val_fraction: float) -> tuple[T | None, T | None]:
    """Of the splits found under a root. Nobody named that `val`, so `val_fraction` comes first."""
    if not val_fraction:
        return train, val
    if train and val:
        notice(f"The split {val} is not used, since val_fraction is set.")
    return train or val, None


def without_excluded(
    splits: SourceSplits, exclude: Sequence[str | Path], quiet: bool = False
) -> SourceSplits:
    if not exclude:
        return splits
    masks, unused = excluded([split.source for split in splits if split], exclude)
    if unused and not quiet:
        notice(
            f"{len(unused)} names in exclude match no record, such as {min(unused)}. "
            "If the data set has moved, write the list again with `t2i check`."
        )
    rests = [split and split.without(masks.pop(0)[split.records.indices]) for split in splits]
    for split in (split for split in rests if split and not split.records):
        raise DataError(f"exclude leaves nothing of {split.source.name}. Shorten it.")
    return SourceSplits(*rests)


def divided(
    sources: list[SourceSplits], fractions: Sequence[float], by_position: bool
) -> list[SourceSplits]:
    """After each source's `val_fraction`. Only a run that began so holds out `by_position`."""
    to_divide = {}
    for number, ((train, val, _), fraction) in enumerate(zip(sources, fractions, strict=True)):
        if fraction and train and not val:
            to_divide[number] = train
        elif fraction:
            cause = "validation data is given" if val else "there is no training data"
            notice(f"val_fraction is not used, since {cause}.")
    sources = list(sources)
    keys = [] if by_position else holdout_keys([split.source for split in to_divide.values()])
    for number, split in to_divide.items():
        source, indices, fraction = split.source, split.records.indices, fractions[number]
        if by_position:
            is_held = kept(
                "by position", source.state, fraction, partial(_by_position, source, fraction)
            )[indices]
        else:
            state = state_of_arrays(group_keys := keys.pop(0), indices := shared(indices))
            is_held = kept(
                "holdout", state, fraction, partial(held_out, group_keys, indices, fraction)
            )
        if is_held.all() or not is_held.any():
            raise DataError(
                f"val_fraction={fraction} leaves one side empty: there are {len(indices)} records, "
                f"in {len(np.unique(source.group_keys()[indices]))} groups that share an image or "
                "a pair's prompt. Change it, or add data."
            )
        sources[number] = sources[number]._replace(
            train=split.without(is_held), val=split.without(~is_held)
        )
    return sources


def holdout_keys(sources: list[Source]) -> list[np.ndarray]:
    """Each source's group keys, with one key for all the names that any of them has for a file."""
    keys = [source.group_keys() for source in sources]
    if len(sources) < 2 and not any(source.may_name_a_file_twice for source in sources):
        return keys

    @cache
    def united() -> list[np.ndarray]:
        files = np.concatenate([source.group_files() for source in sources])
        return np.split(
            with_one_key_for_each_file(np.concatenate(keys), files), np.cumsum(list(map(len, keys)))
        )

    states = [source.state for source in sources]
    state = None if None in states else repr(states)
    return [kept("united keys", state, n, lambda: united()[n]) for n in range(len(sources))]  # noqa: B023


def without_leaks(sources: list[SourceSplits]) -> list[SourceSplits]:
    """Training data loses each record whose very files any source holds out."""
    held = [split for _, *splits in sources for split in splits if split]
    result = []
    for splits in sources:
        if train := splits.train:
            others = [
                own for own in held if own.source is not train.source and not _is_same(train, own)
            ]
            splits = splits._replace(train=_without_files_of(train, others) if others else train)
        result.append(splits)
    return result


def _without_files_of(train: Split, others: list[Split]) -> Split:
    files, indices = train.source.target_files(), shared(train.records.indices)
    held = np.concatenate([own.source.target_files()[own.records.indices] for own in others])
    state = state_of_arrays(files, indices)
    is_held = kept("leaks", state, hash_of(held.tobytes()), lambda: np.isin(files[indices], held))
    is_same_data = is_held.all() and np.isin(held, files[indices]).all()
    if is_same_data and all(own.source.name != train.source.name for own in others):
        notice(
            f"Every record of {train.source.name} is held out too, so held-out scores mean nothing."
        )
        return train  # the same data was given for both, under two names
    if is_held.all():
        raise DataError(
            f"Every record of {train.source.name} is held out too, in {others[0].source.name}, so "
            "none is left to train on. Give train and val different records."
        )
    account = Account()
    examples = (train.source.describe(n).rpartition("/")[2] for n in indices[is_held][:EXAMPLES])
    account.leave_out("that are held out too", *examples, count=int(is_held.sum()))
    return replace(train.without(is_held), left_out=account)


def _is_same(one: Split, other: Split) -> bool:
    """Whether the same data, with no marks of splits in it, was given for both."""
    sources = [(split.source.name, split.source.digest) for split in (one, other)]
    are_equal = sources[0] == sources[1] and np.array_equal(
        one.records.indices, other.records.indices
    )
    return are_equal and not one.source.has_split_marks


def _by_position(source: Source, fraction: float) -> np.ndarray:
    return held_out_by_position(source.groups(), fraction)
