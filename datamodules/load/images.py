"""Records whose images are decoded: with text, or in pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from datamodules.errors import BadRecord
from datamodules.load.colours import has_unusual_depth
from datamodules.load.decode import JPEGS, Decoded, Decoding, decode_for, decode_mask
from datamodules.load.geometry import View, cover, covering_size
from datamodules.load.prompts import PromptReader, PromptRecord
from datamodules.load.readers import ImageOrigin
from datamodules.plan.buckets import Size
from datamodules.sources.fields import PIXELS
from datamodules.sources.headers import Picture, open_image, size_if_readable
from datamodules.sources.images import ImageSource


@dataclass(frozen=True)
class ImageReader(PromptReader):
    source: ImageSource
    decoding: Decoding = Decoding()  # noqa: RUF009

    def record(self, index: int) -> "ImageRecord":
        return ImageRecord(self.source, index, self.decoding)

    @cached_property
    def is_remote(self) -> bool:  # type: ignore[override]
        return any(indexed.is_remote for indexed in self.source.indexes)

    def fetch(self, index: int, size: Size | None, view: View, lot: float | None) -> "ImageRecord":
        """Its images are decoded later, one at a time, since they are many times larger then."""
        record = self.record(index)
        if self.source.is_fetched(index):
            record.keep_pictures()
        return record

    def conventions(self) -> dict[str, object]:
        return {"class folders": self.source.classes, **super().conventions()}


class ImageRecord(PromptRecord):
    _source: ImageSource

    def __init__(self, source: ImageSource, index: int, decoding: Decoding) -> None:
        super().__init__(source, index)
        self._decoding, self.label = decoding, source.label(index)
        self._first_size: Size | None = None
        self._pictures: list[Picture] = []

    def keep_pictures(self) -> None:
        self._pictures = list(map(self._picture, range(len(self._source.fields.images))))

    def image(self, slot: int, size: Size | None, view: View) -> dict[str, np.ndarray]:
        assert size is not None
        picture = self._picture(slot)
        needed = partial(covering_size, size=size, like=self._aligned_with(slot))
        image = self.decoded(slot, picture, needed)
        if slot == 0:
            self._first_size = image.size
        return fitted(image, size, view, needed(image.size))

    def decoded(self, slot: int, picture: Picture, needed: Callable[[Size], Size]) -> Decoded:
        """Upright, and not yet cropped."""
        try:
            if self._source.fields.images[slot].is_mask:
                return Decoded.whole(decode_mask(picture, self._source.limits))
            return decode_for(picture, self._source.limits, self._decoding, needed)
        except BadRecord as error:
            raise self._named(error, slot) from error

    def image_origin(self, slot: int, size: Size | None) -> ImageOrigin:
        content = self._picture(slot)
        own_size = size_if_readable(content, self._source.limits)
        if not isinstance(content, bytes):  # it has no file, so it is known by its pixels
            content = self.image(slot, size, View())[PIXELS.name].transpose(1, 2, 0)  # type: ignore[assignment]
        inputs: list[object] = [content, own_size, size, tuple(self._decoding.background)]
        if isinstance(content, bytes) and not self._source.fields.images[slot].is_mask:
            inputs += self._conversions(content)
        if first_size := self._aligned_with(slot):
            inputs += [first_size, self._source.fields.images[slot].is_mask]
        return ImageOrigin({PIXELS.name: inputs}, own_size)

    def _conversions(self, content: bytes) -> list[str]:
        """Only the images that these change get other keys, so a store keeps the rest."""
        try:
            image = open_image(content, self._source.limits)
        except BadRecord:
            return []
        to_srgb = self._decoding.to_srgb and bool(image.info.get("icc_profile"))
        is_scaled = self._decoding.is_scaled and image.format in JPEGS
        applied = {"declared depth": has_unusual_depth(image), "srgb": to_srgb, "scaled": is_scaled}
        return [name for name in applied if applied[name]]

    def _aligned_with(self, slot: int) -> Size | None:
        """For a condition or a mask, the size of the image that it belongs to."""
        if not self._source.fields.images[slot].is_aligned:
            return None
        return self._first_size or size_if_readable(self._picture(0), self._source.limits)

    def _picture(self, slot: int) -> Picture:
        if self._pictures:
            return self._pictures[slot]
        try:
            return self._source.picture(self._index, slot)
        except BadRecord as error:
            raise self._named(error, slot) from error

    def _named(self, error: BadRecord, slot: int) -> BadRecord:
        return error.at(self._source.describe(self._index, slot), slot)


def fitted(
    image: Decoded, size: Size, view: View, resized: Size | None = None
) -> dict[str, np.ndarray]:
    """A decoded image's arrays, at the size of a bucket."""
    crop, offsets = cover(image.pixels, size, view, resized)
    if crop.shape[2] == 1:
        crop = _as_binary_as(image.pixels, crop)
    return {
        "images": crop.transpose(2, 0, 1),
        "original_sizes": np.array(image.size),
        "crop_offsets": np.array(offsets),
    }


def _as_binary_as(mask: np.ndarray, resized: np.ndarray) -> np.ndarray:
    """If the mask has only two values, it is rid of those that resizing put between them."""
    low, high = mask.min(), mask.max()
    if ((mask != low) & (mask != high)).any():
        return resized
    return np.where(resized > (int(low) + int(high)) // 2, high, low)
