"""Scales an image to cover its bucket, and crops it. Nothing is ever stretched."""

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


def cover(
    pixels: np.ndarray, size: Size, view: View, like: Size | None = None
) -> tuple[np.ndarray, tuple[int, int]]:
    """The (H,W,C) crop, and its (top, left) in the resized and flipped image.

    If the image has the shape of `like`, it gets exactly the crop that one of that size gets.
    """
    own, (want_height, want_width) = pixels.shape[:2], size
    height, width = like if like and all(like) and have_one_shape(own, like) else own
    # Rounded as LongCat-Image rounds, so that the pixels are the ones that it trains on.
    if height / width >= want_height / want_width:
        resized = (max(want_height, math.ceil(height * (want_width / width))), want_width)
    else:
        resized = (want_height, max(want_width, math.ceil(width * (want_height / height))))
    spare = (resized[0] - want_height, resized[1] - want_width)
    if view.place is None:
        top, left = (round(room / 2) for room in spare)
    else:
        top, left = (int(at * (room + 1)) for at, room in zip(view.place, spare, strict=True))

    if math.prod(resized) > 8 * math.prod(size):  # a long strip: all of it could take gigabytes
        down, across = own[0] / resized[0], own[1] / resized[1]
        right, bottom = (left + want_width) * across, (top + want_height) * down
        box = (left * across, top * down, min(own[1], right), min(own[0], bottom))
        strip = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        crop = np.atleast_3d(np.array(strip.resize(size[::-1], Image.Resampling.BICUBIC, box)))
    else:
        crop = resize(pixels, resized)[top : top + want_height, left : left + want_width]
    if view.flip:
        return _mirror(crop), (top, spare[1] - left)
    return crop, (top, left)


def resize(pixels: np.ndarray, size: Size) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels
    # A channels-last uint8 batch takes torch's SIMD kernel, a port of Pillow-SIMD's.
    # Not pixels[None]: its stride of 0 hides the layout, and the result would come back planar.
    batch = torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2)
    return interpolate(batch, size, mode="bicubic", antialias=True).numpy()[0].transpose(1, 2, 0)


def _mirror(pixels: np.ndarray) -> np.ndarray:
    """numpy would copy a mirrored view three bytes at a time; this copies a channel at a time."""
    mirrored = np.empty(pixels.shape, np.uint8)
    for channel in range(pixels.shape[2]):
        mirrored[..., channel] = pixels[:, ::-1, channel]
    return mirrored
