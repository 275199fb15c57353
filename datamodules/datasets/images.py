"""Images that are decoded as they are needed: with text, or in preference pairs."""

from contextlib import suppress
from dataclasses import KW_ONLY, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from datamodules.datasets.base import Dataset, Splits
from datamodules.datasets.dealing import MAX_CROP
from datamodules.datasets.options import with_options
from datamodules.datasets.references import forms_of
from datamodules.datasets.selection import SourceSplits, without_excluded
from datamodules.datasets.split import Split, all_records
from datamodules.datasets.text import TableDataset, TableOptions
from datamodules.errors import DataError, require
from datamodules.imaging.decode import WHITE, Decoding
from datamodules.load.readers.images import ImageReader
from datamodules.load.transforms import ImageTransform, load_transform
from datamodules.plan.batching import Batching
from datamodules.plan.buckets import Buckets, BucketSpec
from datamodules.plan.dealing import BucketedRecords
from datamodules.sources.discovery.opening import open_images, shards_to_share
from datamodules.sources.images import ImageSource
from datamodules.sources.index.building import FileToIndex
from datamodules.sources.index.mapped import IndexedFile
from datamodules.sources.reading import ReadOptions
from datamodules.sources.wanted import parse_extra_images, parse_references

_CHOICES: dict[str, tuple[str | None, ...]] = {
    "crop": ("center", "random"),
    "layout": (None, "sidecars", "kohya", "classes", "uncaptioned"),
    "caption_lines": ("whole", "alternatives"),
    "color_profile": ("ignore", "srgb"),
    "decode": ("full", "scaled"),
}


@with_options
class ImageOptions(TableOptions):
    """Images with captions or class names, in aspect-ratio buckets.

    Args:
        train: A file, folder, glob, map-style data set or DataFrame, or a list of those.
        val: The same, for validation.
        test: The same, for `trainer.test`.
        image_root: Where relative paths start. By default, at the manifest.
        web_links: Whether to fetch the images that a manifest gives as links to other sites.
        layout: How a folder's images get their captions, where that is in doubt.
        caption_lines: Whether a caption file is one caption, or has one on each line.
        buckets: A preset's name, one square size, a list of (height, width), a dict of base,
            count, min_ratio, max_ratio and multiple, or a list of such sets.
        pixels_per_batch: Replaces batch_size: each bucket's batch is as many images as fit.
        max_crop: The largest share of its area that pooling may cost an image. None is no limit.
        crop: Where training crops. Validation takes the centre.
        hflip: The probability of a flip in training.
        background: The colour behind transparent pixels.
        color_profile: Whether to convert from an image's own colour profile to sRGB.
        decode: "scaled" decodes a large JPEG at a half, a quarter or an eighth of its size.
        references: The images that an edit starts from: a column or a pattern, or a list of those.
        reference_buckets: As `buckets`, for references. By default, those of the targets.
        null_reference_ratio: The share of training records that come without their references.
        extra_images: Conditions and masks, as {name: column}, or {name: a dict with "column" or
            "pattern", and perhaps "kind" and "stretch"}.
        image_transform: A function (images, context) -> images, or its path, for after the crop.
    """

    train: Any = None
    val: Any = None
    _: KW_ONLY
    test: Any = None
    image_root: str | Path | None = None
    web_links: bool = False
    layout: Literal["sidecars", "kohya", "classes", "uncaptioned"] | None = None
    caption_lines: Literal["whole", "alternatives"] = "whole"
    buckets: BucketSpec = "mar_256"
    pixels_per_batch: int | None = None
    max_crop: float | None = MAX_CROP
    crop: Literal["center", "random"] = "center"
    hflip: float = 0.0
    background: tuple[int, int, int] = WHITE
    color_profile: Literal["ignore", "srgb"] = "srgb"
    decode: Literal["full", "scaled"] = "full"
    references: str | list[str] | None = None
    reference_buckets: BucketSpec | None = None
    null_reference_ratio: float = 0.0
    extra_images: dict[str, Any] | None = None
    image_transform: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in _CHOICES.items():
            wanted = " or ".join(f'"{choice}"' for choice in choices if choice)
            require(getattr(self, name) in choices, name, getattr(self, name), wanted)
        require(0 <= self.hflip <= 1, "hflip", self.hflip, "a probability, from 0 to 1")
        is_colour = len(self.background) == 3 and all(c in range(256) for c in self.background)
        require(is_colour, "background", self.background, "(red, green, blue), each 0 to 255")
        Buckets.parse(self.buckets)
        Buckets.parse(self.reference_buckets or self.buckets)
        parse_references(self.references)
        parse_extra_images(self.extra_images)

    def open_dataset(self) -> Dataset:
        return ImageDataset(self)

    def batching(self, world_size: int) -> Batching:
        return Batching(self.batch_size, world_size, self.pixels_per_batch)


@with_options
class PairOptions(ImageOptions):
    """Preference pairs. Winner and loser share the winner's bucket, the crop and the flip."""


class ImageDataset(TableDataset):
    options: ImageOptions

    def open_source(self, option: str, split: str | None = None) -> ImageSource:
        """Indexes the value of `train`, `val` or `test`: by default, the split of that name."""
        data, reading = getattr(self.options, option), self._reading(split or option)
        captions_are_joined = self._wanted.prompts and not reading.wanted.prompts
        if not captions_are_joined or reading.pairs or reading.layout:
            return open_images(data, self.options.image_root, reading)
        with suppress(DataError):  # as it is read without the join, whose index may be there
            source = open_images(data, self.options.image_root, reading)
            if "without a caption" not in source.account.counts:
                return source
        return open_images(data, self.options.image_root, replace(reading, layout="uncaptioned"))

    def shards_to_share(self) -> list[FileToIndex]:
        found = (
            shards_to_share(getattr(self.options, own), self._reading(own)) for own in self._given
        )
        return [shard for shards in found for shard in shards]

    def unused_split(self, name: str) -> Split:
        """One that lies beside the first split, and that no option asks for."""
        source = self.open_source(self._given[0], name)
        self._join_and_filter(source)
        splits = without_excluded(SourceSplits(self._bucketed(source)), self.excluded, quiet=True)
        self.complete(splits)
        assert splits.train is not None
        return splits.train

    def open_splits(self) -> SourceSplits:
        if not (given := self._given):
            raise DataError("There is no data. Give train, val or test.")
        sources = {name: self.open_source(name) for name in given}
        self._refuse_idle_options([own for source in sources.values() for own in source.indexes])
        for source in sources.values():
            source.label_like(sources[given[0]])
            source.to_measure = self.part.holds(source) if self.part else None
            self._join_and_filter(source)
        splits = (
            self._bucketed(sources[name]) if name in given else None for name in Splits._fields
        )
        return SourceSplits(*splits)

    def _refuse_idle_options(self, indexes: list[IndexedFile]) -> None:
        layout, first = self.options.layout, indexes[0]
        if layout and not any(layout in indexed.info.layouts_taken for indexed in indexes):
            raise DataError(
                f'layout="{layout}" is for folders of images, and {first.name} is none '
                f"({first.info.layout}). Leave it out."
            )
        if self.options.reference_buckets and not any(own.info.most_references for own in indexes):
            raise DataError(
                f"{first.name} has no references for reference_buckets. Name them in references."
            )
        are_folders = (own.info.why_unused and not own.info.captions_file for own in indexes)
        if self.options.image_root is not None and all(are_folders):
            raise DataError(
                f"image_root says where a manifest's paths start, and {first.name} is a folder of "
                "images. Leave it out."
            )

    def _reading(self, split: str) -> ReadOptions:
        options, reading = self.options, self._read_options(split)
        wanted = replace(
            reading.wanted,
            images=parse_extra_images(options.extra_images),
            references=parse_references(options.references),
        )
        return replace(
            reading,
            pairs=isinstance(options, PairOptions),
            wanted=wanted,
            layout=options.layout,
            caption_lines=options.caption_lines,
            expands_repeats=bool(self.released),
            obeys_split_column=split != "train" and self._is_train_too(split) and not self.released,
        )

    def _is_train_too(self, option: str) -> bool:
        data, train = getattr(self.options, option, None), self.options.train
        return data is train or (
            isinstance(data, str | Path | list | tuple) and str(data) == str(train)
        )

    @property
    def _given(self) -> list[str]:
        return [name for name in Splits._fields if getattr(self.options, name) is not None]

    @cached_property
    def _image_transform(self) -> ImageTransform | None:
        return load_transform(self.options.image_transform, "image_transform")

    def _bucketed(self, source: ImageSource) -> Split:
        options = self.options
        colours = self.released[0].color_profile if self.released else options.color_profile
        decoding = Decoding(
            options.background,
            to_srgb=colours == options.color_profile == "srgb",
            is_as_released=bool(self.released),
            is_scaled=options.decode == "scaled",
        )
        stretched = (
            own.name for own in parse_extra_images(options.extra_images) if own.may_stretch
        )
        records = all_records(source, Buckets.parse(options.buckets))
        assert isinstance(records, BucketedRecords)
        reference_buckets = (
            Buckets.parse(options.reference_buckets) if options.reference_buckets else None
        )
        return self._split(
            ImageReader(source, self.prompt_tokenizer, decoding, frozenset(stretched)),
            replace(records, forms=forms_of(source, records, reference_buckets)),
            hflip=options.hflip,
            random_crop=options.crop == "random",
            prompt_transform=self._prompt_transform,
            image_transform=self._image_transform,
        )
