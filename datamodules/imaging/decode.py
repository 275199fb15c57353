"""Encoded images to upright RGB."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from datamodules.errors import BadRecord, gist
from datamodules.imaging.colours import has_other_profile, in_srgb, is_deep, to_eight_bits
from datamodules.imaging.geometry import resize
from datamodules.imaging.headers import DAMAGE, Picture, damaged, open_image, orientation
from datamodules.imaging.jpeg import decode_jpeg, reduced
from datamodules.io.limits import Limits
from datamodules.plan.buckets import Size

Colour = tuple[int, int, int]
WHITE = (255, 255, 255)
JPEGS = ("JPEG", "MPO")

# For each EXIF orientation: whether to swap the axes, then the steps down and across.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Decoding(NamedTuple):
    """The user's settings for it."""

    background: Colour = WHITE
    to_srgb: bool = False
    is_scaled: bool = False
    is_as_released: bool = False  # any profile is converted, and before the resize


class Decoded(NamedTuple):
    pixels: np.ndarray
    size: Size  # of the picture, upright, which the pixels may have been resized from
    # Still to be converted from, which costs by the pixel: (the profile, the mode that it is for).
    profile: tuple[bytes, str] | None = None

    @classmethod
    def whole(cls, pixels: np.ndarray) -> "Decoded":
        return cls(pixels, (pixels.shape[0], pixels.shape[1]))

    def in_srgb(self, part: np.ndarray) -> np.ndarray:
        """Its pixels, or a resized crop of them."""
        if self.profile is None:
            return part
        profile, mode = self.profile
        return np.array(
            in_srgb(_as_image(np.ascontiguousarray(part), mode), profile).convert("RGB")
        )


def decode(picture: Picture, limits: Limits, how: Decoding = Decoding()) -> np.ndarray:  # noqa: B008
    """uint8 (H,W,3). Of an animation, the first frame."""
    image = decode_for(picture, limits, how, needed=lambda size: size)
    return image.in_srgb(image.pixels)


def decode_for(
    picture: Picture, limits: Limits, how: Decoding, needed: Callable[[Size], Size]
) -> Decoded:
    """`needed` says what a picture of some size will be resized to. A scaled one comes at that."""
    image = open_image(picture, limits)
    turn, later = orientation(image), None
    profile: bytes | None = None
    if how.to_srgb and (how.is_as_released or has_other_profile(image)):
        profile = image.info.get("icc_profile")
    if (
        profile
        and image.mode in ("RGB", "L")
        and not (how.is_as_released or image.has_transparency_data)
    ):
        later = (profile, image.mode)
        profile = None
    stored = (image.height, image.width)
    wanted = _turned(needed(_turned(stored, turn)), turn) if how.is_scaled else stored
    extent, pixels = reduced(stored, wanted), None
    try:
        if isinstance(picture, bytes) and image.format in JPEGS:
            pixels = decode_jpeg(picture, image.mode, extent)
        if pixels is None:
            pixels = _upright(np.array(_to_rgb(image, how.background, profile)), turn)
            return Decoded.whole(pixels)._replace(profile=later)
        if image.mode == "CMYK" and profile and not how.is_as_released:
            later = (profile, image.mode)  # so the pixels keep their four channels for now
        elif image.mode == "CMYK" or profile:
            pixels = np.array(_to_rgb(_as_image(pixels, image.mode), how.background, profile))
    except BadRecord:
        raise
    except DAMAGE as error:
        raise damaged(gist(error)) from error
    if extent != stored:  # before it is turned, while the partly filled edges are the last
        pixels = resize(pixels, wanted, extent)
    return Decoded(_upright(pixels, turn), _turned(stored, turn), later)


def _turned(size: Size, turn: int) -> Size:
    return (size[1], size[0]) if turn > 4 else size


def decode_mask(picture: Picture, limits: Limits) -> np.ndarray:
    """uint8 (H,W,1): the brightness, on black. If the only drawing is in the alpha, it is that."""
    image = open_image(picture, limits)
    turn = orientation(image)
    try:
        mask = _deep_mask(image) if is_deep(image) else _drawn_alpha(image)
    except DAMAGE as error:
        raise damaged(gist(error)) from error
    if mask is not None:
        return _upright(mask[..., None], turn)
    colours = decode(picture, limits, Decoding(background=(0, 0, 0)))
    mask = np.array(Image.fromarray(colours).convert("L"))[..., None]
    is_label = mask.max() == 1 or (colours != mask).any()  # the number 1, or a colour
    if is_label and ((mask == 0) | (mask == mask.max())).all():
        return (mask > 0) * np.uint8(255)
    return mask


def _deep_mask(image: Image.Image) -> np.ndarray:
    """Of 16 or 32 bits, whose white is 1, 255 or 65,535: the first that no value is above."""
    values = np.asarray(image, np.float32)
    white = next((top for top in (1, 255, 65535) if values.max() <= top), None)
    if white is None or values.min() < 0:
        raise ValueError("a mask's values must be from 0 to 1, to 255 or to 65,535")
    return np.rint(values * (255 / white)).astype(np.uint8)


def _drawn_alpha(image: Image.Image) -> np.ndarray | None:
    if not image.has_transparency_data:
        return None
    grey, alpha = np.array(image.convert("RGBA").convert("LA")).transpose(2, 0, 1)
    return alpha.copy() if grey.min() == grey.max() and alpha.min() < 255 else None


def _upright(pixels: np.ndarray, turn: int) -> np.ndarray:
    if turn not in _TURNS:
        return pixels
    swap, down, across = _TURNS[turn]
    return np.ascontiguousarray((pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across])


def _as_image(pixels: np.ndarray, mode: str) -> Image.Image:
    if mode == "CMYK":  # stored inverted; Pillow's conversion is the one that other loaders use
        return Image.frombytes("CMYK", pixels.shape[1::-1], pixels.data, "raw", "CMYK;I")
    return Image.fromarray(pixels[..., 0] if mode == "L" else pixels)


def _to_rgb(image: Image.Image, background: Colour, profile: bytes | None) -> Image.Image:
    if is_deep(image):
        image = to_eight_bits(image)
    if profile:
        image = in_srgb(image, profile)
    if image.has_transparency_data:
        canvas = Image.new("RGBA", image.size, (*background, 255))
        image = Image.alpha_composite(canvas, image.convert("RGBA"))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")
