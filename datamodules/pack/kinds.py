"""The two kinds of DataModule that can be packed: images with captions, and feature sets."""

from functools import cached_property
from typing import Any

import numpy as np

from datamodules.errors import DataError
from datamodules.modules.features import _FeatureDataModule
from datamodules.modules.images import ImageTextDataModule
from datamodules.pack.contents import Contents
from datamodules.pack.encoders import Encoders
from datamodules.plan.buckets import Size
from datamodules.sources.features import Text


def contents_of(data: object, encoders: Encoders) -> Contents:
    if isinstance(data, ImageTextDataModule):
        return _Images(data, encoders)
    if isinstance(data, _FeatureDataModule):
        return _Features(data, encoders)
    raise DataError(
        f"A {type(data).__name__} cannot be packed. Pack the images or features that it reads, "
        "each source into a store of its own."
    )


class _Images(Contents):
    def __init__(self, data: ImageTextDataModule, encoders: Encoders) -> None:
        super().__init__(data, encoders)
        self.roles, self.hflip, self.background = (
            self.first.source.roles,
            data.hflip,
            data.background,
        )
        self.tokenizer = data.prompt_tokenizer
        if encoders.text_model is not None:
            self.tokenizer = encoders.tokenizer(self.tokenizer, data.max_length)

    def texts(self, split: Any, index: int) -> list[Text]:
        return self._tokenized(split.source.captions(index))

    @cached_property
    def empty(self) -> Text:
        return self._tokenized([""])[0]

    @cached_property
    def previews(self) -> list[Text]:
        split = self.splits.get("val", self.first)
        own = dict.fromkeys(split.source.captions(index)[0] for index in split.pool.records[:64])
        return self._tokenized(self.encoders.settings.preview_prompts or list(own)[:8])

    def size(self, split: Any, index: int) -> Size:
        return split.alone(index).size

    def label(self, split: Any, index: int) -> int:
        return split.source.label(index)


class _Features(Contents):
    """An encoder replaces what the set has stored; without one, that is copied."""

    data: _FeatureDataModule

    def __init__(self, data: _FeatureDataModule, encoders: Encoders) -> None:
        super().__init__(data, encoders)
        self.latent_scale = data.latent_scale
        if encoders.text_model is not None:
            self.tokenizer = encoders.tokenizer(None, None)
        elif encoders.settings.preview_prompts:
            raise DataError("--preview-prompts for a feature set need a --text-encoder.")
        for source in (split.source for split in self.splits.values()):
            if self.encodes_images and not source.images:
                raise DataError(
                    f"{source.name} has no images to encode. Leave out --vae and --vqgan."
                )
            if self.tokenizer and source.example[1].prompt is None:
                raise DataError(
                    f"{source.name} has no prompts to encode. Leave out --text-encoder."
                )

    def texts(self, split: Any, index: int) -> list[Text]:
        texts = split.source.read(index, range(split.source.caption_count(index)))[1]
        return self._tokenized([text.prompt for text in texts]) if self.tokenizer else texts

    @cached_property
    def empty(self) -> Text | None:
        if self.tokenizer:
            return self._tokenized([""])[0]
        empty, usual = self.data._empty(), self.first.source.example[1]
        if empty is None or not empty.shapes.items() >= usual.shapes.items():
            return None
        return Text(usual.prompt and "", {key: empty.arrays[key] for key in usual.arrays})

    @cached_property
    def previews(self) -> list[Text]:
        if self.tokenizer is None:
            return self.data._previews()
        return self._tokenized(self.encoders.settings.preview_prompts or self.data.preview_prompts)

    def size(self, split: Any, index: int) -> Size:
        return split.build.resolution, split.build.resolution

    def moments(self, split: Any, index: int) -> np.ndarray | None:
        return None if self.encoders.vae else split.source.read(index, [])[0]
