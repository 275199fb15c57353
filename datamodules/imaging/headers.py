"""Opens an image as far as its header: format, size and orientation."""

import io
import struct
import zlib
from typing import IO

from PIL import ExifTags, Image

from datamodules.errors import BadRecord, DataError, gist
from datamodules.imaging.formats import NAMES, open_as_its_format
from datamodules.io.failures import StorageError
from datamodules.io.limits import Limits

DAMAGE = (
    *(OSError, SyntaxError, ValueError, EOFError, IndexError, KeyError, TypeError, RuntimeError),
    *(struct.error, zlib.error, Image.DecompressionBombError),
)  # what Pillow's readers raise on bad bytes

Picture = bytes | Image.Image
UNKNOWN = (0, 0)  # as a size


def open_image(data: Picture | IO[bytes], limits: Limits) -> Image.Image:
    if isinstance(data, Image.Image):
        image = data
    else:
        file = io.BytesIO(data) if isinstance(data, bytes) else data
        if (size := file.seek(0, io.SEEK_END)) > limits.image_bytes:  # WebP's reader takes it all
            raise limits.too_large(size, "image_bytes")
        file.seek(0)
        image = _open(file, limits)
    limits.check_pixels(*image.size)
    if not image.width or not image.height:
        raise damaged("it has no pixels")
    return image


def damaged(cause: str) -> BadRecord:
    return BadRecord(f"damaged image ({cause}). Replace the file, or exclude it.")


def orientation(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied; 1 is upright."""
    # Pillow turns TIFFs itself, and getexif() on a PNG decodes all of it.
    if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
        return 1
    try:
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except StorageError:
        raise
    except DAMAGE:  # viewers show such a file as it is stored
        return 1
    return value if value in range(1, 9) else 1


def upright_size(data: Picture | IO[bytes], limits: Limits) -> tuple[int, int]:
    """(height, width)."""
    image = open_image(data, limits)
    return image.size if orientation(image) > 4 else image.size[::-1]


def size_if_readable(picture: Picture | IO[bytes], limits: Limits) -> tuple[int, int]:
    try:
        return upright_size(picture, limits)
    except BadRecord:  # loading will report it
        return UNKNOWN


def _open(file: IO[bytes], limits: Limits) -> Image.Image:
    try:
        image = open_as_its_format(file, limits)
    except DataError:
        raise
    except DAMAGE as error:
        raise damaged(gist(error)) from error
    if image is not None:
        return image
    if (start := file.read(16)).lstrip().startswith(b"<"):
        raise damaged("it is a web page, probably from a failed download")
    raise damaged(f"it is not one of {NAMES}" if start else "the file is empty")
