"""Records whose images are decoded: with text, or in pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from datamodules.errors import BadRecord
from datamodules.imaging.colours import has_other_profile, has_unusual_depth
from datamodules.imaging.decode import JPEGS, Decoded, Decoding, decode_for, decode_mask
from datamodules.imaging.geometry import (
    View,
    are_nearly_alike,
    cover,
    covering_size,
    have_one_shape,
)
from datamodules.imaging.headers import Picture, open_image, size_if_readable
from datamodules.load.readers.base import Arrays, ImageOrigin, ImageRequest, TextRequest, by_name
from datamodules.load.readers.prompts import PromptReader
from datamodules.plan.buckets import Size
from datamodules.sources.fields import PIXELS
from datamodules.sources.images import ImageSource


@dataclass(frozen=True)
class ImageReader(PromptReader):
    source: ImageSource
    decoding: Decoding = Decoding()  # noqa: RUF009
    stretched: frozenset[str] = frozenset()  # the extra images that may have any shape

    def images(self, request: ImageRequest) -> dict[int, Arrays]:
        wanted = zip(request.indices.tolist(), request.views, strict=True)
        records = [self._images_of(index, view, request) for index, view in wanted]
        return {slot: by_name(record[slot] for record in records) for slot in request.sizes}

    def fetch(self, images: ImageRequest, texts: TextRequest) -> None:
        """They are decoded later, one at a time, since they are many times larger then."""
        for index in filter(self.source.is_fetched, images.indices.tolist()):
            for slot in images.sizes:
                self._picture(index, slot)

    def conventions(self) -> dict[str, object]:
        return {"class folders": self.source.classes, **super().conventions()}

    def decoded(self, slot: int, picture: Picture, needed: Callable[[Size], Size]) -> Decoded:
        """Upright, and not yet cropped."""
        if self.source.fields.images[slot].is_mask:
            return Decoded.whole(decode_mask(picture, self.source.limits))
        return decode_for(picture, self.source.limits, self.decoding, needed)

    def image_origin(
        self, index: int, slot: int, size: Size | None, frame: Size | None = None
    ) -> ImageOrigin:
        picture, field = self._picture(index, slot), self.source.fields.images[slot]
        upright = size_if_readable(picture, self.source.limits)
        inputs: list[object] = [picture, upright, size, tuple(self.decoding.background)]
        if not isinstance(picture, bytes):  # it has no file, so it is known by its pixels
            inputs[0] = self.image(index, slot, size, View(), frame)[PIXELS.name].transpose(1, 2, 0)
        elif not field.is_mask:
            inputs += self._conversions(picture)
        if field.is_aligned:
            inputs += [target := self._target_size(index), field.is_mask]
            if (
                not field.is_reference
                and all((*upright, *target))
                and not have_one_shape(upright, target)
            ):
                self.image(index, slot, size, View())  # which raises if it may not be stretched
                inputs.append("stretched")
        if frame and frame != size and have_one_shape(upright, self._target_size(index)):
            inputs.append(frame)
        return ImageOrigin({PIXELS.name: inputs}, upright)

    def _images_of(
        self, index: int, view: View, request: ImageRequest
    ) -> dict[int, dict[str, np.ndarray]]:
        found, target = {}, None
        for slot, size in request.sizes.items():
            assert size is not None and request.frame is not None
            field, picture, cut = self.source.fields.images[slot], self._picture(index, slot), size
            if field.is_aligned or size != request.frame:
                target = target or self._target_size(index)
            if target and size != request.frame:
                # A reference of its target's shape shows the target's crop, at any size.
                is_like_target = have_one_shape(
                    size_if_readable(picture, self.source.limits), target
                )
                cut = request.frame if is_like_target else size
            needed = partial(self._resized, slot, cut, target if field.is_aligned else None)
            try:
                image = self.decoded(slot, picture, needed)
                found[slot] = fitted(image, cut, view, needed(image.size))
            except BadRecord as error:
                raise error.at(self.source.describe(index, slot), slot) from error
            if cut != size:
                crop = np.ascontiguousarray(found[slot][PIXELS.name].transpose(1, 2, 0))
                found[slot][PIXELS.name] = cover(crop, size, View())[0].transpose(2, 0, 1)
            target = image.size if slot == 0 else target
        return found

    def _resized(self, slot: int, size: Size, target: Size | None, upright: Size) -> Size:
        """What an image is resized to. An extra image is mapped onto its target's whole frame."""
        if target is None or not all(target) or have_one_shape(upright, target):
            return covering_size(target if target and all(target) else upright, size)
        name = self.source.fields.images[slot].name
        if self.decoding.is_as_released or self.source.fields.images[slot].is_reference:
            return covering_size(upright, size)
        if name in self.stretched or are_nearly_alike(upright, target):
            return covering_size(target, size)
        raise BadRecord(
            f"its aspect ratio ({upright[1]}x{upright[0]}) is not that of its target "
            f"({target[1]}x{target[0]}). "
            f'If it shows the same frame, add "stretch": true to extra_images["{name}"].',
            "other aspect ratio",
        )

    def _conversions(self, content: bytes) -> list[str]:
        """Only the images that these change get other keys, so a store keeps the rest."""
        try:
            image = open_image(content, self.source.limits)
        except BadRecord:
            return []
        to_srgb = self.decoding.to_srgb and has_other_profile(image)
        is_scaled = self.decoding.is_scaled and image.format in JPEGS
        applied = {
            "declared depth": has_unusual_depth(image),
            "in sRGB": to_srgb,
            "scaled": is_scaled,
        }
        return [name for name in applied if applied[name]]

    def _target_size(self, index: int) -> Size:
        return size_if_readable(self._picture(index, 0), self.source.limits)

    def _picture(self, index: int, slot: int) -> Picture:
        try:
            return self.source.picture(index, slot)
        except BadRecord as error:
            raise error.at(self.source.describe(index, slot), slot) from error


def fitted(
    image: Decoded, size: Size, view: View, resized: Size | None = None
) -> dict[str, np.ndarray]:
    """A decoded image's arrays, at the size of a bucket."""
    crop, offsets = cover(image.pixels, size, view, resized)
    crop = image.in_srgb(crop)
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
