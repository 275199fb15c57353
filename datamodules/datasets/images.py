"""Images that are decoded as they are needed: with text, or in preference pairs."""

from dataclasses import KW_ONLY
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from datamodules.datasets.base import Dataset, Options, Splits
from datamodules.datasets.options import with_options
from datamodules.datasets.split import Split, all_records
from datamodules.errors import require
from datamodules.io.limits import Limits
from datamodules.load.decode import WHITE
from datamodules.load.images import ImageReader
from datamodules.plan.batching import Batching
from datamodules.plan.buckets import Buckets, BucketSpec
from datamodules.sources.discover import open_images
from datamodules.sources.images import ImageSource
from datamodules.sources.layouts.columns import chosen_columns
from datamodules.sources.records import ReadOptions
from t2i_tokenizers.prompts import PromptTokenizer


@with_options
class ImageOptions(Options):
    """Images with captions or class names, in aspect-ratio buckets.

    Args:
        train: A file, folder, glob, map-style data set, or a list of those.
        val: The same, for validation.
        image_root: Where relative paths start. By default, at the manifest.
        columns: Unusual column names, such as {"prompt": "alt_text"}.
        buckets: A preset's name, one square size, a list of (height, width), a dict of base,
            count, min_ratio, max_ratio and multiple, or a list of such sets.
        pixels_per_batch: Replaces batch_size: each bucket's batch is as many images as fit.
        crop: Where training crops. Validation takes the centre.
        hflip: The probability of a flip in training.
        background: The colour behind transparent pixels.
        tokenizer: A hub name, a folder, "byt5", a transformers tokenizer or a PromptTokenizer.
        max_length: Tokens in a prompt. By default 77, or the PromptTokenizer's own.
        limits: Ceilings to change, such as pixels or image_bytes.
    """

    train: Any
    val: Any = None
    _: KW_ONLY
    image_root: str | Path | None = None
    columns: dict[str, str] | None = None
    buckets: BucketSpec = "mar_256"
    pixels_per_batch: int | None = None
    crop: Literal["center", "random"] = "center"
    hflip: float = 0.0
    background: tuple[int, int, int] = WHITE
    tokenizer: Any = None
    max_length: int | None = None
    limits: dict[str, int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.crop in ("center", "random"), "crop", self.crop, '"center" or "random"')
        require(0 <= self.hflip <= 1, "hflip", self.hflip, "a probability, from 0 to 1")
        is_colour = len(self.background) == 3 and all(c in range(256) for c in self.background)
        require(is_colour, "background", self.background, "(red, green, blue), each 0 to 255")
        if isinstance(self.tokenizer, PromptTokenizer):
            own = self.tokenizer.max_length
            wanted = f"left out, or the PromptTokenizer's own {own}"
            require(self.max_length in (None, own), "max_length", self.max_length, wanted)
        Buckets.parse(self.buckets)

    def open_dataset(self) -> Dataset:
        return ImageDataset(self)

    def batching(self, world_size: int) -> Batching:
        return Batching(self.batch_size, world_size, self.pixels_per_batch)


@with_options
class PairOptions(ImageOptions):
    """Preference pairs. Winner and loser share the winner's bucket, the crop and the flip."""


class ImageDataset(Dataset):
    options: ImageOptions

    @cached_property
    def prompt_tokenizer(self) -> PromptTokenizer | None:
        tokenizer, length = self.options.tokenizer, self.options.max_length
        if tokenizer is None or isinstance(tokenizer, PromptTokenizer):
            return tokenizer
        return PromptTokenizer(tokenizer, 77 if length is None else length)

    def open_source(self, split: str) -> ImageSource:
        """Indexes the value of `train` or of `val`."""
        options, pairs = self.options, isinstance(self.options, PairOptions)
        columns, limits = chosen_columns(options.columns), Limits.parse(options.limits)
        reading = ReadOptions(pairs, split, columns, limits, self._storage)
        return open_images(getattr(options, split), options.image_root, reading)

    def open_splits(self) -> Splits:
        train = self.open_source("train")
        if self.options.val is None:
            return self._selected(self._bucketed(train), None)
        val = self.open_source("val")
        val.label_like(train)
        return self._selected(self._bucketed(train), self._bucketed(val))

    def _bucketed(self, source: ImageSource) -> Split:
        options = self.options
        reader = ImageReader(source, options.background, self.prompt_tokenizer)
        records = all_records(source, Buckets.parse(options.buckets))
        return self._split(reader, records, options.hflip, options.crop == "random")
