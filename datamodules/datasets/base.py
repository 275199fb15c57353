"""What all datasets share: their common options, their splits and their plan."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, replace
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from datamodules.datasets.dealing import MAX_CROP, for_training
from datamodules.datasets.fingerprint import fingerprint_of
from datamodules.datasets.options import HasOptions, with_options
from datamodules.datasets.parts import Part
from datamodules.datasets.released import HOLD_OUT_MOVES, ReleasedRules, as_of_now, released_rules
from datamodules.datasets.repeats import with_repeats
from datamodules.datasets.roster import Roster
from datamodules.datasets.selection import SourceSplits, divided, without_excluded, without_leaks
from datamodules.datasets.split import Split
from datamodules.datasets.stream import TrainingStream
from datamodules.errors import DataError, require
from datamodules.io.cache.arrays import shared
from datamodules.io.cache.entries import clean_cache
from datamodules.io.failures import RETRY_SECONDS
from datamodules.io.notices import warn
from datamodules.io.storage import DataPath, Storage
from datamodules.load.collate import copy_rows, padded_shape
from datamodules.load.context import Augmentation
from datamodules.load.readers.base import Reader
from datamodules.plan.batching import Batching
from datamodules.plan.dealing import Records
from datamodules.plan.groups import GroupedSchedule
from datamodules.plan.position import Fingerprint, differences, is_state
from datamodules.plan.rows import LARGEST_GROUP, MOST_REPEATS
from datamodules.plan.schedules import Schedule, SingleSchedule
from datamodules.plan.steps import Plan
from datamodules.sources.exclude import read_list
from datamodules.sources.fields import TEXT_EMBEDS, Text
from datamodules.sources.index.building import FileToIndex
from datamodules.sources.layouts.dataset import FROZEN_CAPTIONS
from t2i_tokenizers.latents import LatentScaling
from t2i_tokenizers.prompts import PromptTokenizer

_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "batch_size": (Integral, lambda n: n > 0, "a whole number above 0"),
    "num_workers": (Integral, lambda n: n >= 0, "None, or 0 or more"),
    "replication": (Integral, lambda n: n > 0, "a whole number above 0"),
    "group_size": (Integral, lambda n: 0 < n <= LARGEST_GROUP, f"from 1 to {LARGEST_GROUP}"),
    "seed": (Integral, lambda n: True, "a whole number"),
    "null_text_ratio": (Real, lambda share: 0 <= share <= 1, "from 0 to 1"),
    "null_reference_ratio": (Real, lambda share: 0 <= share <= 1, "from 0 to 1"),
    "max_bad_fraction": (Real, lambda share: 0 <= share <= 1, "from 0 to 1"),
    "max_crop": (Real, lambda share: 0 <= share <= 1, "None, or from 0 to 1"),
    "retry_seconds": (Real, lambda seconds: seconds >= 0, "0 or more"),
    "val_fraction": (Real, lambda share: 0 <= share < 1, "from 0 to below 1"),
}
# The splits do not depend on these, so a change to one of them opens nothing again.
_NOT_IN_SPLITS = {"batch_size", "pixels_per_batch", "num_workers", "on_data_change", "replication"}


@with_options
class Options(HasOptions):
    """What every kind of data takes.

    Args:
        batch_size: Records in a batch, on each rank.
        num_workers: Worker processes for each rank. None chooses; 0 loads in the main process.
        seed: Decides the order, crops, flips, captions, text dropout and latent noise.
        null_text_ratio: The share of training prompts replaced by the empty one.
        repeats: How often a record comes in an epoch: a number, or a column. Fractions work.
        balance: A column. Each of its values gets an equal share of an epoch.
        group_size: Each record fills this many rows in a row, as GRPO needs.
        val_fraction: The share of the training data held out for validation.
        max_bad_fraction: The share of unreadable records past which the job stops.
        exclude: Files to leave out: a list of names, or a file with one on each line.
        on_data_change: If the data has changed since a checkpoint, "continue" goes on with the
            records not yet seen, and "restart" starts the data afresh.
        replication: So many neighbouring ranks get the same batches, in a loop of your own.
        retry_seconds: How long to wait for storage that fails, before the job stops.
        storage_options: For the client of a URL, as in pandas: keys, an endpoint, headers.
        index_dir: A folder or URL through which nodes and runs share indexes.
    """

    _: KW_ONLY
    batch_size: int = 16
    num_workers: int | None = None
    seed: int = 0
    null_text_ratio: float = 0.0
    repeats: float | str | None = None
    balance: str | None = None
    group_size: int | None = None
    val_fraction: float = 0.0
    max_bad_fraction: float = 0.01
    exclude: str | Path | Sequence[str | Path] | None = None
    on_data_change: Literal["refuse", "continue", "restart"] = "refuse"
    replication: int = 1
    retry_seconds: float = RETRY_SECONDS
    storage_options: dict[str, Any] | None = None
    index_dir: str | Path | None = None

    def __post_init__(self) -> None:
        super().__init__()
        for name, (kind, holds, wanted) in _RANGES.items():
            value, default = getattr(self, name, None), getattr(type(self), name, None)
            may_be_none = default is None or wanted.startswith("None")
            sound = may_be_none if value is None else isinstance(value, kind) and holds(value)
            require(sound, name, value, wanted)
            if isinstance(value, Integral):  # numpy's would not load with weights_only=True
                setattr(self, name, int(value))
        is_count = isinstance(self.repeats, Real) and 0 < float(self.repeats) <= MOST_REPEATS
        is_count |= isinstance(self.repeats, str | None)
        require(
            is_count, "repeats", self.repeats, f"a column, or above 0 and up to {MOST_REPEATS:,}"
        )
        require(isinstance(self.balance, str | None), "balance", self.balance, "a column")
        is_dict = isinstance(self.storage_options, Mapping | None)
        require(is_dict, "storage_options", type(self.storage_options), "a dict")
        choices = (type(self).on_data_change, "refuse", "continue", "restart")
        wanted = '"refuse", "continue" or "restart"'
        require(self.on_data_change in choices, "on_data_change", self.on_data_change, wanted)

    def open_dataset(self) -> "Dataset":
        """The data under these options. It reads nothing until it is asked for something."""
        raise NotImplementedError

    def batching(self, world_size: int) -> Batching:
        return Batching(self.batch_size, world_size)

    def parts(self) -> Sequence["Options"]:
        """The DataModules that it is made of, at any depth, or else itself."""
        return [self]


class Splits(NamedTuple):
    """Each by the number of its source. Only a mix has more than one."""

    train: dict[int, Split]
    val: dict[int, Split]
    test: dict[int, Split]

    def all(self) -> list[Split]:
        return [split for by_source in self for split in by_source.values()]

    def for_training(self) -> Split:
        """The training split of data that has one source."""
        if not self.train:
            raise DataError(
                f"{self.all()[0].source.name} is {'validation' if self.val else 'test'} data, and "
                "there is no training data beside it. Add some, or for a feature set or a store, "
                "set val_fraction to train on a part of it."
            )
        return self.train[0]


class Dataset(ABC):
    """Opened data, under options that do not change."""

    is_mix = False
    evaluates_on_everything = False  # where nothing is held out, rather than on nothing
    tests_on_validation = False  # where there is no test data, as the papers on it do

    def __init__(self, options: Options) -> None:
        self.options = options
        self.released: list[ReleasedRules] | None = None  # for each source
        self.part: Part | None = None  # if only its images may be read. Set before any is opened.
        self.keeps_all = False  # no record may be left out as an epoch's remainder

    @property
    def sources(self) -> Sequence["Dataset"]:
        return [self]

    def resumed(self, state: Mapping[str, Any], saved_options: Mapping[str, Any]) -> "Dataset":
        """The dataset that goes on from a state: this one, unless that is of an earlier release."""
        rules = released_rules(state, saved_options, len(self.sources)) if is_state(state) else None
        resumed = self._under_rules(rules)
        change = self.options.on_data_change
        if not rules or change == "refuse" or not resumed.changes_since(state):
            return resumed
        if (
            change == "continue"
            and state["fingerprint"]["records"] == resumed.fingerprint["records"]
        ):
            return resumed
        if self.has_val_fraction:
            warn(HOLD_OUT_MOVES)
        return self._under_rules(None)  # other records follow today's rules

    def as_later_stage(
        self, state: Mapping[str, Any], saved_options: Mapping[str, Any]
    ) -> "Dataset":
        """A run that holds out by position keeps to that, or it would validate on what it saw."""
        applies = is_state(state) and self.has_val_fraction
        return self._under_rules(
            released_rules(state, saved_options, len(self.sources)) if applies else None
        )

    @property
    def has_val_fraction(self) -> bool:
        return any(source.options.val_fraction for source in self.sources)

    def changes_since(self, state: Mapping[str, Any]) -> str:
        then = as_of_now(state["fingerprint"], self.fingerprint, state["version"])
        return differences(then, self.fingerprint, "then", "now")

    def _under_rules(self, rules: list[ReleasedRules] | None) -> "Dataset":
        return self if rules == self.released else self.options.open_dataset().follow(rules)

    def follow(self, rules: list[ReleasedRules] | None) -> "Dataset":
        """Before anything is opened."""
        self.released = rules
        return self

    def under(self, options: Options) -> "Dataset":
        """A dataset with changed options, which reuses this one's splits if it can."""
        if options.changed_options(self.options) - _NOT_IN_SPLITS:
            return options.open_dataset().follow(self.released)
        twin = copy.copy(self)
        twin.options = options
        return twin

    @cached_property
    def splits(self) -> Splits:
        opened = [without_excluded(own.open_splits(), own.excluded) for own in self.sources]
        fractions = [source.options.val_fraction for source in self.sources]
        selected = divided(opened, fractions, by_position=bool(self.released))
        selected = selected if self.released else without_leaks(selected)
        splits = self._gathered(list(map(_finished, self.sources, selected)))
        self.forget_listings()
        pa.default_memory_pool().release_unused()
        if os.environ.get("LOCAL_RANK", "0") == "0":
            clean_cache()  # only now, when all that is wanted of the cache is marked as used
        return splits

    @property
    def named_splits(self) -> dict[str, Split]:
        """Training first. In a mix, the names end in the source's number."""
        return {
            f"{name} {number}" if self.is_mix else name: split
            for name, by_source in self.splits._asdict().items()
            for number, split in by_source.items()
        }

    @property
    def first_split(self) -> Split:
        return next(iter(self.named_splits.values()))

    @property
    def schedule(self) -> Schedule:
        schedule, size = self._schedule_of_records(), self.options.group_size
        if size is None:
            return schedule
        batching = self.options.batching(1)
        if batching.pixels_per_batch or batching.by_source:
            raise DataError(
                "group_size needs one batch_size for all steps. Leave out pixels_per_batch, and "
                "in a mix, set its batch_size and use weights."
            )
        return GroupedSchedule(schedule.sources, schedule.seed, schedule, size)

    def _schedule_of_records(self) -> Schedule:
        return SingleSchedule([self.splits.for_training().records], self.options.seed)

    def plan(self, epoch: int, world_size: int) -> Plan:
        return self.schedule.epoch(epoch, self.options.batching(world_size))

    def stream(self, world_size: int) -> TrainingStream:
        return TrainingStream(
            self.schedule,
            self.options.batching(world_size),
            self.fingerprint,
            self._roster,
            self.options.on_data_change,
            self.why_captions_may_differ,
            self.released,
        )

    @cached_property
    def _roster(self) -> Roster:
        return Roster(list(self.splits.train.values()))

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """What a checkpoint must have been made with. Its keys are part of the stored format."""
        groups = {"group_size": size} if (size := self.options.group_size) else {}
        return {
            **fingerprint_of(list(self.splits.train.values())),
            "seed": self.options.seed,
            **groups,
        }

    def identity(self) -> Fingerprint:
        """What all ranks must agree on."""
        named = {
            f"{title} {name}": value
            for title, splits in (("validation", self.splits.val), ("test", self.splits.test))
            for name, value in fingerprint_of(list(splits.values())).items()
        }
        return {
            **self.fingerprint,
            "batch": str(self.options.batching(1)),
            "replication": self.options.replication,
            **named,
        }

    @property
    def why_captions_may_differ(self) -> str:
        """Between ranks or runs, if there is a likelier cause than a changed file."""
        return FROZEN_CAPTIONS if any(split.source.may_vary for split in self.splits.all()) else ""

    def check_stride(self, stride: int, model: str) -> None:
        for split in self.named_splits.values():
            forms = split.records.forms
            for height, width in split.records.sizes + (forms.buckets.sizes if forms else []):
                if height % stride or width % stride:
                    raise DataError(
                        f"The bucket {height}x{width} is not a multiple of the {model}'s stride, "
                        f"{stride}. Choose buckets whose sides are."
                    )

    # What is known of its batches. Each is None where it does not apply.

    @property
    def prompt_tokenizer(self) -> PromptTokenizer | None:
        return None

    @property
    def latent_scaling(self) -> LatentScaling | None:
        return None

    @property
    def latent_shape(self) -> tuple[int, ...] | None:
        return None

    @property
    def vocab_size(self) -> int | None:
        return None

    @property
    def empty_context(self) -> torch.Tensor | None:
        return None

    @property
    def previews(self) -> list[Text] | None:
        """The prompts that come with the data, to draw samples for."""
        return None

    @property
    def preview_prompts(self) -> list[str] | None:
        return None if self.previews is None else [text.prompt or "" for text in self.previews]

    @property
    def preview_contexts(self) -> torch.Tensor | None:
        return embeddings_of(self.previews or [])

    @abstractmethod
    def open_splits(self) -> SourceSplits:
        """One source's, before `exclude` and `val_fraction`."""

    def complete(self, splits: SourceSplits) -> None:  # noqa: B027
        """Checks the splits, once it is known which records they have."""

    @property
    def max_crop(self) -> float | None:
        limit = self.options.option_values().get("max_crop")
        return self.released[0].max_crop if self.released and limit == MAX_CROP else limit

    def shards_to_share(self) -> list[FileToIndex]:
        """The shards whose indexing the ranks can share."""
        return []

    def path(self, given: str | Path) -> DataPath:
        return DataPath.of(given, self._storage)

    def forget_listings(self) -> None:
        self._storage.servers.forget()

    @cached_property
    def _storage(self) -> Storage:
        options = self.options
        return Storage(
            options.retry_seconds,
            options.storage_options or {},
            None if options.index_dir is None else os.fspath(options.index_dir),
            bool(options.option_values().get("web_links")),
        )

    @property
    def excluded(self) -> Sequence[str | Path]:
        exclude = self.options.exclude
        return read_list(self.path(exclude)) if isinstance(exclude, str | Path) else exclude or ()

    def _split(self, reader: Reader, records: Records, **chances: Any) -> Split:
        """`chances` are fields of Augmentation."""
        options = self.options
        ratio = options.option_values().get("null_reference_ratio", 0.0)
        augmentation = Augmentation(options.seed, options.null_text_ratio, ratio, **chances)
        return Split(reader, records, augmentation, options.max_bad_fraction)

    def _gathered(self, sources: list[SourceSplits]) -> Splits:
        by_name = zip(*sources, strict=True)
        return Splits(*({n: split for n, split in enumerate(own) if split} for own in by_name))


def _finished(dataset: Dataset, splits: SourceSplits) -> SourceSplits:
    if splits.train:
        options = dataset.options
        splits = splits._replace(train=with_repeats(splits.train, options.repeats, options.balance))
    train, val, test = (
        split
        and replace(split, records=replace(split.records, indices=shared(split.records.indices)))
        for split in splits
    )
    if train:
        records = replace(train.records, keeps_all=train.records.keeps_all or dataset.keeps_all)
        records = for_training(records, train.source, dataset.max_crop, bool(dataset.released))
        if train.augmentation.null_reference_ratio and records.forms is None:
            raise DataError(
                f"{train.source.name} has no references for null_reference_ratio to drop. "
                "Name their column with `references`, or leave the option out."
            )
        train = replace(train, records=records)
    dataset.complete(splits := SourceSplits(train, val, test))
    return splits


def embeddings_of(texts: Sequence[Text], length: int | None = None) -> torch.Tensor | None:
    """float32 (N,L,D), if there are texts and they have embeddings."""
    if not texts or TEXT_EMBEDS.name not in texts[0].arrays:
        return None
    rows = [text.arrays[TEXT_EMBEDS.name] for text in texts]
    embeddings = np.empty((len(rows), *padded_shape(rows, length)), np.float32)
    copy_rows(embeddings, rows, is_ragged=True)
    return torch.from_numpy(embeddings)
