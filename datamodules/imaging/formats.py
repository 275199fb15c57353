"""The image formats that are read, and Pillow's reader for each."""

import io
import re
import zlib
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from typing import IO

from PIL import Image, PngImagePlugin

from datamodules.errors import BadRecord
from datamodules.imaging.jpeg_xl import JPEG_XL, open_jpeg_xl
from datamodules.io.limits import Limits

# Pillow knows more, but some of its readers hand the file to other programs.
_OF_PILLOW = ("JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
NAMES = "JPEG, PNG, WEBP, GIF, BMP, TIFF, AVIF, PPM, HEIC, JPEG XL"
_DECODERS = {**dict.fromkeys((".heic", ".heif", ".hif"), "pillow_heif"), ".jxl": "pillow_jxl"}
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif"),
    *(".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm", *_DECODERS),
)
INSTALL_DECODERS = "To read HEIC and JPEG XL, run pip install pillow-heif pillow-jxl-plugin."

_PNG = b"\x89PNG\r\n\x1a\n"
_HEIC = re.compile(rb"....ftyp(....)*?(hei[cxms]|hev[cx])", re.DOTALL)
_LARGEST_PROFILE = 1 << 25

Image.init()


@cache
def undecodable_suffixes() -> tuple[str, ...]:
    """The suffixes of the formats whose decoder is not installed."""
    return tuple(suffix for suffix, module in _DECODERS.items() if find_spec(module) is None)


def open_as_its_format(file: IO[bytes], limits: Limits) -> Image.Image | None:
    """Not through Image.open, whose own size limit is process-wide, and would override `limits`."""
    start = file.read(32)
    file.seek(0)
    if start.startswith(_PNG):
        return _open_png(file)
    if _HEIC.match(start):
        _require_decoder(".heic")
        from pillow_heif import HeifImageFile

        return HeifImageFile(file, "")
    if start.startswith(JPEG_XL):
        _require_decoder(".jxl")
        return open_jpeg_xl(file, limits)
    for name in _OF_PILLOW:
        reader, accepts = Image.OPEN.get(name, (None, None))
        if reader and accepts and accepts(start) is True:
            return reader(file, "")
    return None


def _require_decoder(suffix: str) -> None:
    if suffix in undecodable_suffixes():
        raise BadRecord(f"its format has no decoder. {INSTALL_DECODERS}", "no decoder")


def _open_png(file: IO[bytes]) -> Image.Image:
    """Pillow refuses text or a profile that inflates to over 1 MB, so it is not shown those."""
    risky = [chunk for chunk in _png_chunks(file) if _may_be_too_long(file, *chunk)]
    file.seek(0)
    if not risky:
        return PngImagePlugin.PngImageFile(file, "")
    data, kept, profile, at = file.read(), [], b"", 0
    for kind, start, length in risky:
        kept.append(data[at : start - 8])
        at = start + length + 4
        if kind == b"iCCP":  # a name, a zero, the method, and the stream
            profile = data[start : start + length].partition(b"\0")[2][1:]
    image = PngImagePlugin.PngImageFile(io.BytesIO(b"".join([*kept, data[at:]])), "")
    try:
        if profile:
            image.info["icc_profile"] = zlib.decompressobj().decompress(profile, _LARGEST_PROFILE)
    except zlib.error:
        image.info["icc_profile"] = None  # as Pillow has it
    return image


def _png_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """(kind, start, length). A file on disk is opened for its header, and is read no further."""
    at = len(_PNG)
    while file.seek(at) and len(header := file.read(8)) == 8:
        kind, length = header[4:], int.from_bytes(header[:4], "big")
        if kind == b"IEND" or not kind.isalpha():
            return
        if kind == b"IDAT" and not isinstance(file, io.BytesIO):
            return
        yield kind, at + 8, length
        at += length + 12


def _may_be_too_long(file: IO[bytes], kind: bytes, start: int, length: int) -> bool:
    is_deflated = kind in (b"zTXt", b"iCCP")
    if kind == b"iTXt":  # a name, a zero, and a flag
        file.seek(start)
        is_deflated = file.read(82).partition(b"\0")[2].startswith(b"\1")
    if is_deflated:
        return length > 1000  # deflate gains a factor of 1,032 at most
    return kind in (b"tEXt", b"iTXt") and length > 1 << 20
