"""Scales an image to cover its bucket, and crops it. Nothing is ever stretched."""

import math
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


def cover(pixels: np.ndarray, size: Size, view: View) -> tuple[np.ndarray, tuple[int, int]]:
    """The (H,W,3) crop, and its (top, left) in the resized and flipped image."""
    (height, width), (want_height, want_width) = pixels.shape[:2], size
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
        down, across = height / resized[0], width / resized[1]
        right, bottom = (left + want_width) * across, (top + want_height) * down
        box = (left * across, top * down, min(width, right), min(height, bottom))
        crop = np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BICUBIC, box))
    else:
        crop = _resize(pixels, resized)[top : top + want_height, left : left + want_width]
    if view.flip:
        return _mirror(crop), (top, spare[1] - left)
    return crop, (top, left)


def _resize(pixels: np.ndarray, size: Size) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels
    # A channels-last uint8 batch takes torch's SIMD kernel, a port of Pillow-SIMD's.
    # Not pixels[None]: its stride of 0 hides the layout, and the result would come back planar.
    batch = torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2)
    return interpolate(batch, size, mode="bicubic", antialias=True).numpy()[0].transpose(1, 2, 0)


def _mirror(pixels: np.ndarray) -> np.ndarray:
    """numpy would copy a mirrored view three bytes at a time; this copies a channel at a time."""
    mirrored = np.empty(pixels.shape, np.uint8)
    for channel in range(3):
        mirrored[..., channel] = pixels[:, ::-1, channel]
    return mirrored
