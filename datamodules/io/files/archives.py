"""Members of zip files."""

import os
import zipfile
import zlib
from functools import lru_cache

from datamodules.errors import gist
from datamodules.io.failures import UnusableFile
from datamodules.io.storage import DataPath
from datamodules.io.versions import Version


def read_member(archive: DataPath, name: str, most: int) -> bytes:
    """Of a member that is longer than `most`, one byte more than that."""
    try:
        with _opened(archive, archive.version(), os.getpid()).open(name) as member:
            return member.read(most + 1)
    except (KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UnusableFile(
            f"Cannot read {name} in {archive}: {gist(error)}.", gist(error)
        ) from error


@lru_cache(maxsize=64)
def _opened(archive: DataPath, version: Version | None, process: int) -> zipfile.ZipFile:
    """Each process has its own, since forked ones would share the place in the file."""
    return zipfile.ZipFile(archive.open())
