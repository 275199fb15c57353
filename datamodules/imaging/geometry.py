"""Scales an image to cover its bucket, and crops it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from datamodules.plan.buckets import Size


class View(NamedTuple):
    """Which part of an image to take. It is relative, so images of any size can share it."""

    place: tuple[float, float] | None = None  # (down, across), each in [0, 1); None is the centre
    flip: bool = False


def have_one_shape(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two sizes have one aspect ratio, but for the rounding of a side."""
    return abs(one[0] * other[1] - one[1] * other[0]) <= max(sum(one), sum(other))


def are_nearly_alike(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether aspect ratios are within 10%, as rounding to multiples of 64 leaves them."""
    low, high = sorted((one[0] * other[1], one[1] * other[0]))
    return 10 * high <= 11 * low or have_one_shape(one, other)


def covering_size(own: Size, size: Size) -> Size:
    """What an image is resized to, so that it covers `size`."""
    (height, width), (want_height, want_width) = own, size
    # Rounded as LongCat-Image rounds, so that the pixels are the ones that it trains on.
    if height / width >= want_height / want_width:
        return max(want_height, math.ceil(height * (want_width / width))), want_width
    return want_height, max(want_width, math.ceil(width * (want_height / height)))


def cover(
    pixels: np.ndarray, size: Size, view: View, resized: Size | None = None
) -> tuple[np.ndarray, tuple[int, int]]:
    """The (H,W,C) crop, and its (top, left) in the resized and flipped image."""
    own, (want_height, want_width) = (pixels.shape[0], pixels.shape[1]), size
    resized = resized or covering_size(own, size)
    spare = (resized[0] - want_height, resized[1] - want_width)
    if view.place is None:
        top, left = (round(room / 2) for room in spare)
    else:
        top, left = (int(at * (room + 1)) for at, room in zip(view.place, spare, strict=True))

    if math.prod(resized) > 8 * math.prod(size):  # a long strip: all of it could take gigabytes
        down, across = own[0] / resized[0], own[1] / resized[1]
        right, bottom = (left + want_width) * across, (top + want_height) * down
        box = (left * across, top * down, min(own[1], right), min(own[0], bottom))
        mode = {1: "L", 3: "RGB", 4: "CMYK"}[pixels.shape[2]]
        strip = Image.frombytes(mode, own[::-1], pixels.tobytes())
        crop = np.atleast_3d(np.array(strip.resize(size[::-1], Image.Resampling.BICUBIC, box)))
    else:
        crop = resize(pixels, resized)[top : top + want_height, left : left + want_width]
    if view.flip:
        return _mirror(crop), (top, spare[1] - left)
    return crop, (top, left)


def resize(pixels: np.ndarray, size: Size, extent: tuple[float, float] | None = None) -> np.ndarray:
    """`extent` is the picture's (height, width), if it only partly fills its last row or column."""
    if pixels.shape[:2] == size:
        return pixels
    # A channels-last uint8 batch takes torch's SIMD kernel, a port of Pillow-SIMD's.
    # Not pixels[None]: its stride of 0 hides the layout, and the result would come back planar.
    batch = torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2)
    if extent is None:
        batch = interpolate(batch, size, mode="bicubic", antialias=True)
    else:  # a hair more, since torch rounds the size down
        scales = [(side + 1e-6) / own for side, own in zip(size, extent, strict=True)]
        batch = interpolate(batch, scale_factor=scales, mode="bicubic", antialias=True)
    return batch.numpy()[0].transpose(1, 2, 0)[: size[0], : size[1]]


def _mirror(pixels: np.ndarray) -> np.ndarray:
    """numpy would copy a mirrored view three bytes at a time; this copies a channel at a time."""
    mirrored = np.empty(pixels.shape, np.uint8)
    for channel in range(pixels.shape[2]):
        mirrored[..., channel] = pixels[:, ::-1, channel]
    return mirrored
