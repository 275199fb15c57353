"""DataModules that decode images: with text, or in preference pairs."""

from dataclasses import KW_ONLY
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from datamodules.errors import require
from datamodules.limits import Limits
from datamodules.load.decode import WHITE
from datamodules.load.images import ImageBuilder, Pixels
from datamodules.load.split import Split
from datamodules.modules.base import BaseDataModule
from datamodules.modules.options import with_options
from datamodules.plan.buckets import Buckets, BucketSpec
from datamodules.plan.pool import Batching
from datamodules.sources.discover import open_images
from datamodules.sources.images import ImageSource
from datamodules.sources.layouts.columns import chosen_columns
from datamodules.sources.records import Options
from t2i_tokenizers.prompts import PromptTokenizer


@with_options
class ImageTextDataModule(BaseDataModule):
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
        limits: Ceilings to change, of pixels, line_bytes and nesting.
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

    _pairs = False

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

    @cached_property
    def prompt_tokenizer(self) -> PromptTokenizer | None:
        """The tokenizer in use, for prompts of your own."""
        if self.tokenizer is None or isinstance(self.tokenizer, PromptTokenizer):
            return self.tokenizer
        return PromptTokenizer(self.tokenizer, 77 if self.max_length is None else self.max_length)

    def _open(self) -> tuple[Split | None, Split | None]:
        train = self._source(self.train, "train")
        if self.val is None:
            return self._split(train), None
        val = self._source(self.val, "val")
        val.label_like(train)
        return self._split(train), self._split(val)

    def _source(self, data: Any, split: str) -> ImageSource:
        columns, limits = chosen_columns(self.columns), Limits.parse(self.limits)
        return open_images(data, self.image_root, Options(self._pairs, split, columns, limits))

    def _split(self, source: ImageSource) -> Split:
        pixels = Pixels(source, self.crop == "random", self.hflip, self.background)
        builder = ImageBuilder(pixels, self.prompt_tokenizer)
        return Split.of(source, builder, Buckets.parse(self.buckets))

    def _batching(self, world_size: int) -> Batching:
        return Batching(self.batch_size, world_size, self.pixels_per_batch)


class DPOPairDataModule(ImageTextDataModule):
    """Preference pairs. Winner and loser share the winner's bucket, the crop and the flip."""

    _pairs = True
