"""From an image's own depth and colour profile to 8-bit sRGB."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

_BITS, _WHITE_OR_BLACK, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_SIGNED, _ZERO_IS_WHITE = 2, 0
_VISIBLE = 6  # levels of 255
_MODES = {"L": "L", "LA": "L", "1": "L", "CMYK": "CMYK"}  # that profiles are for, if not RGB


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def has_unusual_depth(image: Image.Image) -> bool:
    """Whether it is deep, and not simply from 0 for black to 65,535 for white, all opaque."""
    return is_deep(image) and (
        image.mode == "F" or _depth(image) != (16, False, False) or "transparency" in image.info
    )


def to_eight_bits(image: Image.Image) -> Image.Image:
    """By the depth that its file declares. `convert` would clip instead of scaling."""
    values, (bits, is_signed, is_inverted) = np.asarray(image), _depth(image)
    if image.mode == "F":
        if not (values.min() >= 0 and values.max() <= 1):  # NaN fails both
            raise ValueError(
                f"its floats run from {values.min():g} to {values.max():g}, not 0 to 1"
            )
        levels = np.rint(values * 255)
    elif bits == 32 and values.view(np.uint32).max() < 1 << 16:  # as Pillow saves 16 bits
        levels = values >> 8
    elif is_signed and values.min() < 0:
        raise ValueError(f"it has values below 0, down to {values.min()}")
    elif bits == 32:  # Pillow holds unsigned ones as signed
        levels = values.view(np.uint32) >> (24 - is_signed)
    else:
        levels = values.clip(0, (1 << bits) - 1) >> (bits - 8 - is_signed)
    levels = levels.astype(np.uint8)
    grey = Image.fromarray(255 - levels if is_inverted else levels)
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray((values != clear) * np.uint8(255)))
    return grey


def _depth(image: Image.Image) -> tuple[int, bool, bool]:
    """(bits, whether one is a sign, whether 0 is white). Pillow scales other formats to 16."""
    tags = getattr(image, "tag_v2", {})
    is_signed = tags.get(_SAMPLE_FORMAT, (1,))[0] == _SIGNED
    return tags.get(_BITS, (16,))[0], is_signed, tags.get(_WHITE_OR_BLACK) == _ZERO_IS_WHITE


def has_other_profile(image: Image.Image) -> bool:
    """Whether converting it to sRGB would make a difference that can be seen."""
    profile = image.info.get("icc_profile")
    return isinstance(profile, bytes) and _differs(profile, _mode_for_profile(image))


def in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """An 8-bit image, with any alpha kept. As in a viewer, a profile that is unfit is ignored."""
    mode = _mode_for_profile(image)
    if (transform := _transform(profile, mode)) is None:
        return image
    with_alpha = image.convert("RGBA") if image.has_transparency_data else None
    converted = transform.apply(
        image if image.mode == mode else (with_alpha or image).convert(mode)
    )
    if with_alpha:
        converted.putalpha(with_alpha.getchannel("A"))
    return converted


def _mode_for_profile(image: Image.Image) -> str:
    return "L" if is_deep(image) else _MODES.get(image.mode, "RGB")


@lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        own, flags = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(
            own, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
        )
    except (OSError, ImageCms.PyCMSError):
        return None


@lru_cache(maxsize=32)
def _differs(profile: bytes, mode: str) -> bool:
    colours = list(product((40, 100, 160, 220), repeat=len(mode)))
    probe = Image.frombytes(mode, (len(colours), 1), np.array(colours, np.uint8).tobytes())
    plain, converted = (
        np.array(own.convert("RGB"), int) for own in (probe, in_srgb(probe, profile))
    )
    return bool(abs(plain - converted).max() > _VISIBLE)
