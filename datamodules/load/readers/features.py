"""Records of a feature set, read from its .npy files."""

from dataclasses import dataclass, field

import numpy as np

from datamodules.errors import BadRecord
from datamodules.load.readers.base import (
    Arrays,
    ImageOrigin,
    ImageRequest,
    Reader,
    TextRequest,
    Texts,
    by_name,
)
from datamodules.load.readers.images import ImageReader
from datamodules.plan.buckets import Size
from datamodules.sources.features.base import EmptyContext, FeatureFiles, FeatureSource
from datamodules.sources.fields import MOMENTS, Text
from t2i_tokenizers.latents import LatentScaling


@dataclass(frozen=True)
class FeatureReader(Reader):
    source: FeatureSource
    empty_context: EmptyContext
    latent_scaling: LatentScaling
    resolution: int = 0  # of the pixels, if the source has pictures
    fixed_caption = -1  # as in CrossFlow's test order

    # The files of the record whose moments were read last, which may hold its text too.
    _last: dict[int, FeatureFiles] = field(default_factory=dict)

    def images(self, request: ImageRequest) -> dict[int, Arrays]:
        arrays = {MOMENTS.name: list(map(self._moments, request.indices.tolist()))}
        if pictures := self._pictures:
            arrays |= pictures.images(
                request._replace(frame=self._picture_size, sizes={0: self._picture_size})
            )[0]
        return {0: arrays}

    def texts(self, request: TextRequest) -> Texts:
        texts = list(map(self._text, request.indices.tolist(), request.numbers.tolist()))
        return Texts([text.prompt for text in texts], by_name(text.arrays for text in texts))

    def fetch(self, images: ImageRequest, texts: TextRequest) -> None:
        for index in images.indices.tolist():
            self._moments(index)
        self.texts(texts)
        if pictures := self._pictures:
            pictures.fetch(images, texts)

    def image_origin(
        self, index: int, slot: int, size: Size | None, frame: Size | None = None
    ) -> ImageOrigin:
        pictures = self._pictures
        pixels = pictures.image_origin(index, slot, self._picture_size).inputs if pictures else {}
        return ImageOrigin({**pixels, MOMENTS.name: [self._moments(index)]})

    def empty_text(self) -> Text | None:
        """The empty context, if there is one and it is shaped like the captions."""
        empty, usual = self.empty_context.text, self.source.example.text
        if empty is None or not empty.shapes.items() >= usual.shapes.items():
            return None
        prompt = None if usual.prompt is None else ""
        return Text(prompt, {name: empty.arrays[name] for name in usual.arrays})

    def conventions(self) -> dict[str, object]:
        return {"latent scale and shift": self.latent_scaling[:3]}

    @property
    def _pictures(self) -> ImageReader | None:
        return ImageReader(self.source.images) if self.source.images else None

    @property
    def _picture_size(self) -> Size:
        return self.resolution, self.resolution

    def _moments(self, index: int) -> np.ndarray:
        self._last.clear()
        files = self._last[index] = self.source.open(index)
        self._check(index, (moments := files.moments()).shape, self.source.example.moments.shape)
        return moments

    def _text(self, index: int, number: int) -> Text:
        text = (self._last.get(index) or self.source.open(index)).text(number)
        self._check(index, text.shapes, self.source.example.text.shapes)
        return text

    def _check(self, index: int, shape: object, usual: object) -> None:
        if shape != usual:
            raise BadRecord(
                f"{self.source.describe(index)}: its features are {shape}, but the other "
                f"records' are {usual}. Extract it again, or exclude it."
            )
