"""JPEG through libjpeg-turbo, without Pillow."""

import math
import re

import numpy as np
import simplejpeg

from datamodules.errors import gist
from datamodules.imaging.headers import damaged
from datamodules.plan.buckets import Size

_AMPLE = 1.5  # times the size that is needed, for the resize to hide libjpeg's cruder filter
# libjpeg's words for lost pixels, which Pillow would fill with grey and pass on.
_LOST_PIXELS = re.compile(r"[Pp]remature end|Corrupt JPEG data: (?!\d+ extraneous)")
_MARKER, _START_OF_SCAN = re.compile(rb"\xff[\xc0-\xfe]"), b"\xff\xda"


def reduced(size: Size, wanted: Size) -> tuple[float, float]:
    """The smallest size that libjpeg decodes to quickly, and that is still ample."""
    room = min(size[0] / wanted[0], size[1] / wanted[1]) / _AMPLE
    factor = next((factor for factor in (8, 4, 2) if factor <= room), 1)
    return size[0] / factor, size[1] / factor


def decode_jpeg(data: bytes, mode: str, extent: tuple[float, float]) -> np.ndarray | None:
    """None where Pillow should try, as with harmless extra bytes or unusual subsampling."""
    colours, (height, width) = "CMYK" if mode == "CMYK" else "RGB", map(math.ceil, extent)
    try:
        return simplejpeg.decode_jpeg(data, colours, min_height=height, min_width=width)
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise damaged(gist(error)) from error
        # libjpeg stops at its first complaint, so a harmless one can hide a cut further on.
        cleaned = _without_header_junk(data)
        return decode_jpeg(cleaned, mode, extent) if len(cleaned) < len(data) else None


def _without_header_junk(data: bytes) -> bytes:
    """The JPEG without any bytes between the segments that come before its pixels."""
    segments, at = [data[:2]], 2
    while (marker := _MARKER.search(data, at)) and marker[0] != _START_OF_SCAN:
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        segments.append(data[marker.start() : at])
    return b"".join([*segments, data[marker.start() :]]) if marker else data
