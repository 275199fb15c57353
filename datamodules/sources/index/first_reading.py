"""Says how much is about to be read and copied, and refuses what has no room."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from datamodules.errors import DataError
from datamodules.io.cache.entries import cache_folder, same_state
from datamodules.io.cache.indexes import shared_entry
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath, list_folders_of
from datamodules.io.versions import readable
from datamodules.sources.index.building import FileToIndex
from datamodules.sources.index.embedded import IMAGES
from datamodules.sources.index.shared_images import SUFFIXES, are_shared

_WORTH_SAYING = 10**9  # bytes of local files


def announce(files: Sequence[FileToIndex]) -> None:
    if files and files[0].path.storage.index_dir is not None:
        list_folders_of([files[0].path.storage.index_folder / "any"])
    files = [own for own in files if not _is_indexed(own)]
    if in_place := [own for own in files if own.stays_on_server]:
        notice(f"{_amount(in_place)} are read once, for their index.", logging.INFO)
    copied = [own for own in files if not own.stays_on_server and _takes_room(own)]
    for is_shared in (False, True):
        if not (alike := [own for own in copied if are_shared(own.path) == is_shared]):
            continue
        storage = alike[0].path.storage
        folder = storage.index_folder if is_shared else DataPath.of(cache_folder())
        if not folder.url and _size(alike) > (free := _free_bytes(Path(folder.text))):
            raise DataError(
                f"{_amount(alike)} must be copied into {folder}, where {readable(free)} is free. "
                "Make room, or set index_dir to a folder or a bucket that has it."
            )
        if is_shared or alike[0].path.url or _size(alike) >= _WORTH_SAYING:
            notice(f"{_amount(alike)} are copied into {folder}.")


def _is_indexed(file: FileToIndex) -> bool:
    storage = file.path.storage
    return file.entry.is_dir() or (
        storage.index_dir is not None and shared_entry(file.entry, storage).is_file()
    )


def _takes_room(file: FileToIndex) -> bool:
    """Not if the cache has its images already, under other options."""
    if file.path.suffix.lower() not in SUFFIXES:
        return bool(file.path.url)
    return are_shared(file.path) or not any(
        (own / IMAGES).exists() for own in same_state(file.entry)
    )


def _size(files: Sequence[FileToIndex]) -> int:
    return sum(max(0, (own.path.version() or [0])[0]) for own in files)


def _amount(files: Sequence[FileToIndex]) -> str:
    return f"{len(files):,} files of {readable(_size(files))}"


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(own for own in (folder, *folder.parents) if own.exists())).free
