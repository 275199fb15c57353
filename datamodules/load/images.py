"""Batches of images with text, or of pairs."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from datamodules.batch import REF
from datamodules.errors import BadRecord
from datamodules.load.decode import WHITE, Colour, decode
from datamodules.load.geometry import View, cover
from datamodules.load.memory import allocate
from datamodules.load.rows import Rows
from datamodules.plan.buckets import Size
from datamodules.sources.images import ImageSource
from t2i_tokenizers.prompts import PromptTokenizer


@dataclass(frozen=True)
class Pixels:
    """The image keys of a batch."""

    source: ImageSource
    random_crop: bool = False
    hflip: float = 0.0
    background: Colour = WHITE

    def read(self, index: int, slot: int, size: Size, view: View) -> dict[str, Any]:
        """One image's keys, without the role. Its pixels are (H,W,3)."""
        try:
            pixels = decode(self.source.picture(index, slot), self.source.limits, self.background)
        except BadRecord as error:
            raise error.at(self.source.describe(index, slot), slot) from error
        crop, offsets = cover(pixels, size, view)
        return {"images": crop, "original_sizes": pixels.shape[:2], "crop_offsets": offsets}

    def allocate(self, count: int, size: Size) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for role in self.source.roles:
            # Channels-last, as decoded: the transposition is left to the device.
            batch["images" + role] = allocate((count, *size, 3), torch.uint8).permute(0, 3, 1, 2)
            for key in ("original_sizes", "crop_offsets") if role != REF else ():
                batch[key + role] = np.empty((count, 2), np.int64)
        return batch

    def fill(self, batch: dict[str, Any], rows: Rows, row: int, index: int, size: Size) -> None:
        place = None
        if self.random_crop and rows.training:
            place = (rows.draw("top", index)[0], rows.draw("left", index)[0])
        view = View(place, rows.chance("flip", self.hflip, index)[0])
        for slot, role in enumerate(self.source.roles):
            values = self.read(index, slot, size, view)
            batch["images" + role].numpy()[row].transpose(1, 2, 0)[:] = values.pop("images")
            for key, value in values.items() if role != REF else ():
                batch[key + role][row] = value


@dataclass(frozen=True)
class ImageBuilder:
    pixels: Pixels
    tokenizer: PromptTokenizer | None
    heavy: ClassVar = True
    fixed_caption: ClassVar = 0

    def __call__(self, rows: Rows) -> dict[str, Any]:
        source, size = self.pixels.source, rows.step.size
        assert size is not None
        batch = self.pixels.allocate(len(rows), size)
        rows.read_each(lambda row, index: self.pixels.fill(batch, rows, row, index, size))

        captions = [source.captions(index) for index in rows.indices]
        counts = np.array([len(own) for own in captions])
        chosen = rows.caption(rows.indices, counts, self.fixed_caption)
        picks = zip(captions, chosen, rows.dropped(rows.indices), strict=True)
        batch["prompts"] = ["" if dropped else own[number] for own, number, dropped in picks]
        if self.tokenizer is not None:
            batch["input_ids"], batch["attention_mask"] = self.tokenizer(batch["prompts"])
        if not rows.training:
            batch["captions"] = captions
        if source.has_labels:
            batch["labels"] = np.array([source.label(index) for index in rows.indices], np.int64)
        return batch

    def meanings(self) -> dict[str, object]:
        known: dict[str, object] = {"class folders": self.pixels.source.classes}
        if self.tokenizer is not None:
            known["tokenizer"] = self.tokenizer.tokenizer.get_vocab()
        return known
