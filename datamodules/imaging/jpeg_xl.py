"""JPEG XL. Its reader decodes all of an image on opening it, so the header is read here first."""

from typing import IO

from PIL import Image

from datamodules.io.limits import Limits

_STREAM = b"\xff\x0a"
JPEG_XL = (_STREAM, b"\0\0\0\x0cJXL ")  # a bare code stream, or one in boxes
_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


def open_jpeg_xl(file: IO[bytes], limits: Limits) -> Image.Image:
    from pillow_jxl.JpegXLImagePlugin import JXLImageFile

    bits = _Bits(_start_of_stream(file)[len(_STREAM) :])
    limits.check_pixels(*_size(bits))
    # Two flags, "all default" and "has more fields", come before the orientation.
    is_turned = not bits.take(1) and bits.take(1) and bits.take(3)
    file.seek(0)
    image = JXLImageFile(file, "")
    if is_turned and not image.jpeg:  # the decoder has done what the EXIF data says once more
        image.info.pop("exif", None)
    return image


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._rest = int.from_bytes(data, "little")

    def take(self, count: int) -> int:
        self._rest, value = divmod(self._rest, 1 << count)
        return value


def _start_of_stream(file: IO[bytes]) -> bytes:
    at = 0
    while not (start := file.read(32)).startswith(_STREAM):
        length, kind, header = int.from_bytes(start[:4], "big"), start[4:8], 8
        if length == 1:
            length, header = int.from_bytes(start[8:16], "big"), 16
        step = {b"jxlc": header, b"jxlp": header + 4}.get(kind, length)
        if step < 8:
            raise ValueError("it has no code stream")
        at = file.seek(at + step)
    return start


def _size(bits: _Bits) -> tuple[int, int]:
    """(width, height)."""
    is_small = bits.take(1)

    def side() -> int:
        if is_small:
            return 8 * (bits.take(5) + 1)
        return bits.take((9, 13, 18, 30)[bits.take(2)]) + 1

    height, ratio = side(), bits.take(3)
    if not ratio:
        return side(), height
    wide, high = _RATIOS[ratio - 1]
    return height * wide // high, height
