"""Several datasets in one stream."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from itertools import combinations
from typing import Any

import torch

from datamodules.datasets.base import Dataset, Options, Splits
from datamodules.datasets.options import with_options
from datamodules.datasets.released import ReleasedRules
from datamodules.datasets.selection import SourceSplits
from datamodules.datasets.split import Split
from datamodules.errors import DataError, require
from datamodules.load.batch import is_mask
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
    "retry_seconds",
    "storage_options",
    "index_dir",
)


@with_options
class MixOptions(Options):
    """Sources by weight. Each batch comes from one of them, and `batch["source"]` says which.

    The mix's seed and workers apply to all. null_text_ratio, val_fraction, max_bad_fraction,
    exclude and the storage's options are each source's own, unless they are set here.

    Args:
        sources: DataModules whose batches have the same keys.
        weights: Their shares of the steps, on any scale.
        batch_size: Records in a batch, on each rank. By default, that of the sources.
    """

    sources: Sequence[Options]
    weights: Sequence[float]
    _: KW_ONLY
    batch_size: int | None = None  # type: ignore[assignment]
    null_text_ratio: float | None = None  # type: ignore[assignment]
    val_fraction: float | None = None  # type: ignore[assignment]
    max_bad_fraction: float | None = None  # type: ignore[assignment]
    retry_seconds: float | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        for source in self.sources:
            simple = isinstance(source, Options) and not isinstance(source, MixOptions)
            require(simple, "Each source", source, "a DataModule of this package, and no mix")
            pixels = source.batching(1).pixels_per_batch
            require(pixels is None, "In a mix, pixels_per_batch", pixels, "unset, for equal shares")
        positive = all(0 < weight < math.inf for weight in self.weights)
        matching = positive and 0 < len(self.sources) == len(self.weights)
        require(matching, "weights", self.weights, "a number above 0 for each source")
        if self.batch_size is None:
            sizes = {source.batch_size for source in self.sources}
            require(len(sizes) == 1, "batch_size", None, f"set, since the sources' are {sizes}")
            self.batch_size = sizes.pop()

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
        return [source.snapshot(**shared).open_dataset() for source in self.options.sources]

    @property
    def tests_on_validation(self) -> bool:  # type: ignore[override]
        return all(source.tests_on_validation for source in self.sources)

    def follow(self, rules: list[ReleasedRules] | None) -> Dataset:
        for number, source in enumerate(self.sources):
            source.follow(rules and [rules[number]])
        return super().follow(rules)

    @property
    def schedule(self) -> Schedule:
        self.splits.for_training()
        records = [split.records for split in self.splits.train.values()]
        return MixedSchedule(records, self.options.seed, self.options.weights)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        weights = self.options.weights
        shares = [round(weight / sum(weights), 9) for weight in weights]
        return {**super().fingerprint, "weights": " + ".join(map(str, shares))}

    def remote_shards(self) -> list[FileToIndex]:
        return [shard for source in self.sources for shard in source.remote_shards()]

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
