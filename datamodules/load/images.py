"""Records whose images are decoded: with text, or in pairs."""

from dataclasses import dataclass

import numpy as np

from datamodules.errors import BadRecord
from datamodules.load.decode import WHITE, Colour, decode
from datamodules.load.geometry import View, cover
from datamodules.load.readers import ImageOrigin, Reader
from datamodules.plan.buckets import Size
from datamodules.sources.fields import PIXELS, Text
from datamodules.sources.headers import Picture, size_if_readable
from datamodules.sources.images import ImageSource
from t2i_tokenizers.prompts import PromptTokenizer


@dataclass(frozen=True)
class ImageReader(Reader):
    source: ImageSource
    background: Colour = WHITE
    tokenizer: PromptTokenizer | None = None

    def record(self, index: int) -> "ImageRecord":
        return ImageRecord(self.source, index, self.background)

    def empty_text(self) -> Text:
        return Text("")

    def conventions(self) -> dict[str, object]:
        known: dict[str, object] = {"class folders": self.source.classes}
        if self.tokenizer is not None:
            known["tokenizer"] = self.tokenizer.tokenizer.get_vocab()
        return known


class ImageRecord:
    def __init__(self, source: ImageSource, index: int, background: Colour) -> None:
        self._source, self._index, self._background = source, index, background
        self._captions = source.captions(index)
        self.caption_count, self.label = len(self._captions), source.label(index)

    def image(self, slot: int, size: Size | None, view: View) -> dict[str, np.ndarray]:
        assert size is not None
        picture = self._picture(slot)
        try:
            pixels = decode(picture, self._source.limits, self._background)
        except BadRecord as error:
            raise self._named(error, slot) from error
        return fitted(pixels, size, view)

    def text(self, number: int) -> Text:
        return Text(self._captions[number])

    def image_origin(self, slot: int, size: Size | None) -> ImageOrigin:
        content = self._picture(slot)
        own_size = size_if_readable(content, self._source.limits)
        if not isinstance(content, bytes):  # it has no file, so it is known by its pixels
            content = self.image(slot, size, View())[PIXELS.name].transpose(1, 2, 0)  # type: ignore[assignment]
        inputs = [content, own_size, size, tuple(self._background)]
        return ImageOrigin({PIXELS.name: inputs}, own_size)

    def _picture(self, slot: int) -> Picture:
        try:
            return self._source.picture(self._index, slot)
        except BadRecord as error:
            raise self._named(error, slot) from error

    def _named(self, error: BadRecord, slot: int) -> BadRecord:
        return error.at(self._source.describe(self._index, slot), slot)


def fitted(pixels: np.ndarray, size: Size, view: View) -> dict[str, np.ndarray]:
    """A decoded image's arrays, at the size of a bucket."""
    crop, offsets = cover(pixels, size, view)
    return {
        "images": crop.transpose(2, 0, 1),
        "original_sizes": np.array(pixels.shape[:2]),
        "crop_offsets": np.array(offsets),
    }
