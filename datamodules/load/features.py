"""Batches from a feature set's .npy files."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from datamodules.batch import SINGLE
from datamodules.load.images import Pixels
from datamodules.load.latents import sample_latents
from datamodules.load.memory import allocate
from datamodules.load.rows import Rows
from datamodules.sources.features import FeatureSource, Text


@dataclass(frozen=True)
class FeatureBuilder:
    source: FeatureSource
    latent_scaling: tuple[float, float]  # (scale, shift)
    empty: Text | None
    pixels: Pixels | None = None
    resolution: int = 0  # of the pixels
    heavy: ClassVar = True
    fixed_caption: ClassVar = -1  # as in CrossFlow's test order

    def __call__(self, rows: Rows) -> dict[str, Any]:
        usual_moments, usual_text = self.source.example
        size = (self.resolution, self.resolution)
        batch = self.pixels.allocate(len(rows), size) if self.pixels else {}
        for key, array in {"latent_moments": usual_moments, **usual_text.arrays}.items():
            dtype = torch.float32 if array.dtype.kind == "f" else torch.int64
            batch[key] = allocate((len(rows), *array.shape), dtype)
        prompts: list[Any] = [None] * len(rows)
        captions: list[Any] = [None] * len(rows)

        def read(row: int, index: int) -> None:
            count = self.source.caption_count(index)
            chosen = int(rows.caption(index, count, self.fixed_caption)[0])
            moments, texts = self.source.read(index, [chosen] if rows.training else range(count))
            text = texts[0 if rows.training else chosen]
            if self.empty and rows.dropped(index)[0]:
                text = self.empty
            batch["latent_moments"].numpy()[row] = moments
            for key in usual_text.arrays:
                batch[key].numpy()[row] = text.arrays[key]
            prompts[row], captions[row] = text.prompt, [each.prompt for each in texts]
            if self.pixels:
                self.pixels.fill(batch, rows, row, index, size)

        rows.read_each(read)
        batch["latents"] = sample_latents(
            batch["latent_moments"], rows, SINGLE, *self.latent_scaling
        )
        if usual_text.prompt is not None:
            batch |= {"prompts": prompts} | ({} if rows.training else {"captions": captions})
        return batch

    def meanings(self) -> dict[str, object]:
        return {"latent scale and shift": self.latent_scaling}
