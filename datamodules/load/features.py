"""Records of a feature set, read from its .npy files."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from datamodules.errors import BadRecord
from datamodules.load.geometry import View
from datamodules.load.images import ImageReader
from datamodules.load.readers import ImageOrigin, Reader
from datamodules.plan.buckets import Size
from datamodules.sources.features import EmptyContext, FeatureSource
from datamodules.sources.fields import MOMENTS, Text
from t2i_tokenizers.latents import LatentScaling


@dataclass(frozen=True)
class FeatureReader(Reader):
    source: FeatureSource
    empty_context: EmptyContext
    latent_scaling: LatentScaling
    resolution: int = 0  # of the pixels, if the source has pictures
    fixed_caption = -1  # as in CrossFlow's test order

    @property
    def is_remote(self) -> bool:  # type: ignore[override]
        return self.source.is_remote

    def record(self, index: int) -> "FeatureRecord":
        return FeatureRecord(self.source, index, (self.resolution, self.resolution))

    def empty_text(self) -> Text | None:
        """The empty context, if there is one and it is shaped like the captions."""
        empty, usual = self.empty_context.text, self.source.example.text
        if empty is None or not empty.shapes.items() >= usual.shapes.items():
            return None
        prompt = None if usual.prompt is None else ""
        return Text(prompt, {name: empty.arrays[name] for name in usual.arrays})

    def conventions(self) -> dict[str, object]:
        return {"latent scale and shift": self.latent_scaling}


class FeatureRecord:
    label, caption_weights = -1, None
    columns: ClassVar[dict[str, Any]] = {}

    def __init__(self, source: FeatureSource, index: int, picture_size: Size) -> None:
        self._source, self._index, self._picture_size = source, index, picture_size
        self._files = source.open(index)
        self._picture = ImageReader(source.images).record(index) if source.images else None
        self.caption_count = self._files.caption_count

    def image(self, slot: int, size: Size | None, view: View) -> dict[str, np.ndarray]:
        arrays = {MOMENTS.name: self._moments()}
        if self._picture:
            arrays |= self._picture.image(slot, self._picture_size, view)
        return arrays

    def text(self, number: int) -> Text:
        text = self._files.text(number)
        self._check(text.shapes, self._source.example.text.shapes)
        return text

    def image_origin(self, slot: int, size: Size | None) -> ImageOrigin:
        pixels = (
            self._picture.image_origin(slot, self._picture_size).inputs if self._picture else {}
        )
        return ImageOrigin({**pixels, MOMENTS.name: [self._moments()]})

    def _moments(self) -> np.ndarray:
        moments = self._files.moments()
        self._check(moments.shape, self._source.example.moments.shape)
        return moments

    def _check(self, shape: object, usual: object) -> None:
        if shape != usual:
            raise BadRecord(
                f"{self._source.describe(self._index)}: its features are {shape}, but the other "
                f"records' are {usual}. Extract it again, or exclude it."
            )
