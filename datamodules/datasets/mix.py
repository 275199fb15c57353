"""Several datasets in one stream."""

import math
from collections.abc import Sequence, Sized
from dataclasses import KW_ONLY
from functools import cached_property
from itertools import combinations
from numbers import Integral, Real
from typing import Any

import torch

from datamodules.datasets.base import Dataset, Options, Splits
from datamodules.datasets.options import with_options
from datamodules.datasets.released import ReleasedRules
from datamodules.datasets.selection import SourceSplits
from datamodules.datasets.split import Split
from datamodules.errors import DataError, require
from datamodules.io.notices import notice
from datamodules.load.batch import is_mask
from datamodules.plan.batching import Batching
from datamodules.plan.fixed_rows import FixedRowsSchedule
from datamodules.plan.mixing import MixedSchedule
from datamodules.plan.position import Fingerprint
from datamodules.plan.schedules import Schedule
from datamodules.sources.fields import LATENTS, TEXT_EMBEDS, ColumnField
from datamodules.sources.index.building import FileToIndex

_PASSED_ON = (
    "seed",
    "null_text_ratio",
    "val_fraction",
    "max_bad_fraction",
    "exclude",
    "repeats",
    "balance",
    "retry_seconds",
    "storage_options",
    "index_dir",
)


@with_options
class MixOptions(Options):
    """Sources by weight or by rows. `batch["source"]` says which one each row is from.

    The mix's seed and workers apply to all. null_text_ratio, val_fraction, max_bad_fraction,
    exclude, repeats, balance and the storage's options are each source's own, unless set here.

    Args:
        sources: DataModules whose batches have the same keys.
        weights: Their shares of the steps, on any scale. Each batch is from one source.
        rows: In place of weights: the rows that each source has in every batch, on each rank.
        batch_size: Records in a batch, on each rank. By default, each source's own.
    """

    sources: Sequence[Options]
    weights: Sequence[float] | None = None
    _: KW_ONLY
    rows: Sequence[int] | None = None
    batch_size: int | None = None  # type: ignore[assignment]
    null_text_ratio: float | None = None  # type: ignore[assignment]
    val_fraction: float | None = None  # type: ignore[assignment]
    max_bad_fraction: float | None = None  # type: ignore[assignment]
    retry_seconds: float | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        for source in self.sources:
            simple = isinstance(source, Options) and source.parts() == [source]
            require(
                simple,
                "Each source",
                source,
                "a DataModule of this package, with no sources or stages",
            )
        if (self.weights is None) == (self.rows is None):
            raise DataError("A mix needs either weights or rows, with a number for each source.")
        name, shares = ("rows", self.rows) if self.weights is None else ("weights", self.weights)
        kind, wanted = (Integral, "a whole number") if name == "rows" else (Real, "a number")
        is_sound = isinstance(shares, Sized) and 0 < len(self.sources) == len(shares)
        is_sound = is_sound and all(isinstance(own, kind) and 0 < own < math.inf for own in shares)  # type: ignore[operator, union-attr]
        require(is_sound, name, shares, f"{wanted} above 0 for each source")
        if self.rows is not None:
            wanted = f"left out, or the sum of rows, {sum(self.rows)}"
            require(
                self.batch_size in (None, sum(self.rows)), "batch_size", self.batch_size, wanted
            )
        elif self.batch_size is None and len({own.batching(1) for own in self.sources}) == 1:
            self.batch_size = self.sources[0].batch_size
        if self.group_size is None:
            sizes = {source.group_size for source in self.sources}
            require(len(sizes) == 1, "group_size", None, f"set, since the sources' are {sizes}")
            self.group_size = sizes.pop()

    def batching(self, world_size: int) -> Batching:
        if self.rows is not None:
            by_rows = tuple((int(count), None) for count in self.rows)
            return Batching(int(sum(self.rows)), world_size, None, by_rows)
        own = (source.batching(1) for source in self.sources)
        sizes = tuple((self.batch_size or each.batch_size, each.pixels_per_batch) for each in own)
        if len(set(sizes)) == 1:
            return Batching(sizes[0][0], world_size, sizes[0][1])
        return Batching(sizes[0][0], world_size, None, sizes)

    def parts(self) -> Sequence[Options]:
        return list(self.sources)

    def open_dataset(self) -> Dataset:
        return MixDataset(self)


def _from_sources(name: str) -> Any:
    """A property: that of the first source that has it."""

    def find(mix: "MixDataset") -> object:
        _ = mix.splits  # which gives the sources theirs
        values = [getattr(source, name) for source in mix.sources]
        return next((value for value in values if torch.is_tensor(value) or value), values[0])

    return property(find)


class MixDataset(Dataset):
    options: MixOptions
    is_mix = True

    prompt_tokenizer = _from_sources("prompt_tokenizer")
    latent_scaling = _from_sources("latent_scaling")
    latent_shape = _from_sources("latent_shape")
    vocab_size = _from_sources("vocab_size")
    empty_context = _from_sources("empty_context")
    preview_contexts = _from_sources("preview_contexts")
    previews = _from_sources("previews")
    evaluates_on_everything = _from_sources("evaluates_on_everything")

    @cached_property
    def sources(self) -> list[Dataset]:
        values = self.options.option_values()
        shared = {name: values[name] for name in _PASSED_ON if values[name] is not None}
        sources = [source.snapshot(**shared).open_dataset() for source in self.options.sources]
        sources[0].keeps_all = self.options.rows is not None
        return sources

    @property
    def tests_on_validation(self) -> bool:  # type: ignore[override]
        return all(source.tests_on_validation for source in self.sources)

    def follow(self, rules: list[ReleasedRules] | None) -> Dataset:
        for number, source in enumerate(self.sources):
            source.follow(rules and [rules[number]])
        return super().follow(rules)

    def _schedule_of_records(self) -> Schedule:
        self.splits.for_training()
        records = [split.records for split in self.splits.train.values()]
        if self.options.weights is not None:
            return MixedSchedule(records, self.options.seed, self.options.weights)
        forms = [own.forms for own in records]
        if any(own and len(own.table) > 1 for own in forms) or len(set(map(bool, forms))) > 1:
            raise DataError(
                "With rows, all records must agree in the number and shapes of their references. "
                "Use weights, or one reference_buckets size."
            )
        return FixedRowsSchedule(records, self.options.seed)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        if (weights := self.options.weights) is None:
            return {**super().fingerprint, "weights": "by rows"}
        shares = [round(weight / sum(weights), 9) for weight in weights]
        return {**super().fingerprint, "weights": " + ".join(map(str, shares))}

    def shards_to_share(self) -> list[FileToIndex]:
        return [shard for source in self.sources for shard in source.shards_to_share()]

    def forget_listings(self) -> None:
        for source in self.sources:
            source.forget_listings()

    def open_splits(self) -> SourceSplits:
        raise NotImplementedError("`splits` asks each of its sources")

    def _gathered(self, sources: list[SourceSplits]) -> Splits:
        splits = super()._gathered(sources)
        for dataset, own in zip(self.sources, sources, strict=True):
            dataset.splits = super()._gathered([own])
            if splits.train:  # then all must have some
                dataset.splits.for_training()
        if (
            self.options.rows
            and len({str(own.first_split.records.sizes) for own in self.sources}) > 1
        ):
            notice(
                "The sources' buckets differ. With rows, each batch has one of the first source's."
            )
        _check_agreement([source.first_split for source in self.sources])
        return splits


def _check_agreement(splits: list[Split]) -> None:
    keys = list(map(_keys, splits))
    conventions = [split.reader.conventions() for split in splits]
    for one, other in combinations(range(len(splits)), 2):
        if keys[one] != keys[other]:
            first, second = (
                ", ".join(sorted(keys[a] - keys[b])) or "nothing"
                for a, b in ((one, other), (other, one))
            )
            raise DataError(
                f"The sources' batch keys do not agree: only source {one} has {first}, and only "
                f"source {other} has {second}. Give them the same kind of data and the same "
                "tokenizer and keep_dtype, or pack them with the same encoders."
            )
        for name, value in conventions[one].items():
            if conventions[other].get(name, value) != value:
                raise DataError(
                    f"Sources {one} and {other} differ in their {name}, so their batches cannot be "
                    f"mixed. Give them the same {name}."
                )


def _keys(split: Split) -> set[str]:
    """The keys of a split's batches, with the widths that one model depends on."""
    batch, _ = split.load(split.alone(split.records.indices[0]), 0, training=True)
    references = [image for image in split.source.fields.images if image.is_reference]
    of_references = tuple(image.suffix for image in references)  # any source may have any number
    batch = {key: value for key, value in batch.items() if not key.endswith(of_references)}
    images = (image for image in split.source.fields.images if image.gives(LATENTS.name))
    axes = {TEXT_EMBEDS.name: -1} | {"latents" + image.suffix: 1 for image in images}
    axes |= {key: 1 for key in batch if key.startswith("images_") and is_mask(batch[key])}
    kinds = {column.key: column for column in split.source.fields.columns}
    narrow = (
        key for key, own in split.source.fields.batch_arrays.items() if own.dtype.endswith("16")
    )
    return {f"{key} in {batch[key].dtype}" for key in narrow if key in batch} | {
        f"{key} ({value.shape[axes[key]]} wide)" if key in axes else key + _type_of(kinds.get(key))
        for key, value in batch.items()
    }


def _type_of(column: ColumnField | None) -> str:
    return "" if column is None else f" ({column.kind}{list(column.shape) or ''})"
