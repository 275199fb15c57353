"""What is worked out once from users' files: kept in the cache, and shared through `index_dir`."""

import hashlib
import io
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from datamodules.errors import gist
from datamodules.io.cache.entries import cached
from datamodules.io.cache.seals import SEAL
from datamodules.io.failures import StorageError, UnusableFile
from datamodules.io.notices import warn
from datamodules.io.storage import DataPath, Storage, list_folders_of
from datamodules.io.threads import REQUESTS_AT_ONCE, map_in_threads

SHARED_SUFFIX = ".t2i-index"
_SHARED_FILES = {"index", "info.json", "sizes.npy", "places.npy"}


def state_of(paths: Iterable[DataPath]) -> str:
    """Changes when the version of one of the paths does. `same_state` needs it to stay as it is."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(repr((str(path), tuple(path.version() or (0, 0, 0)))).encode())
    return digest.hexdigest()


def state_of_many(paths: list[DataPath]) -> str:
    """Changes when one of the paths does. Of remote files it knows only what listings tell."""
    if not any(path.url for path in paths):
        return state_of(paths)
    list_folders_of(paths, pages_too=True)
    versions = (own.listed_version() if (own := path.remote) else path.version() for path in paths)
    return hashlib.sha256(repr([*zip(map(str, paths), versions, strict=True)]).encode()).hexdigest()


def state_by_content(paths: list[DataPath]) -> str:
    """For small files on a web server, whose listing need not change when one of them does."""

    def start_of(path: DataPath) -> object:
        with suppress(UnusableFile):
            return path.read_with_version(0, 1 << 16)
        return None

    digest = hashlib.sha256()
    for start in map_in_threads(start_of, paths, REQUESTS_AT_ONCE, waits=True):
        digest.update(repr(start).encode())
    return digest.hexdigest()


def shared_entry(entry: Path, storage: Storage) -> DataPath:
    """Where `index_dir` has it, or will."""
    return storage.index_folder / f"{entry.parent.name}-{entry.stem}{SHARED_SUFFIX}"


def cached_index(
    purpose: str,
    source: DataPath | None,
    state: str,
    options: object,
    build: Callable[[Path], None],
) -> Path:
    """A cache entry, which is taken from `index_dir` if it is there, and else put there."""
    if source is None or source.storage.index_dir is None:
        return cached(purpose, str(source) if source else None, state, options, build)
    folder, is_shared = source.storage.index_folder, True

    shared = partial(shared_entry, storage=source.storage)

    def fetch_or_build(entry: Path) -> None:
        nonlocal is_shared
        with suppress(UnusableFile, zipfile.BadZipFile, zlib.error), shared(entry).open() as file:
            return unbundle(file, entry)
        is_shared = False
        for left in list(entry.iterdir()):
            left.unlink()
        return build(entry)

    if folder.url:
        list_folders_of([folder / "any"])
    entry = cached(purpose, str(source), state, options, fetch_or_build)
    if _can_be_shared(entry) and not (is_shared and shared(entry).is_file()):
        try:
            _publish(entry, shared(entry))
        except (OSError, StorageError) as error:
            warn(f"index_dir {folder} cannot be written, so nothing is shared: {gist(error)[:80]}.")
    return entry


def _can_be_shared(entry: Path) -> bool:
    """Not if it holds a copy of embedded images."""
    return {own.name for own in entry.iterdir()} <= {*_SHARED_FILES, SEAL}


def bundled(entry: Path) -> bytes | None:
    if not _can_be_shared(entry):
        return None
    _bundle(entry, file := io.BytesIO())
    return file.getvalue()


def unbundle(file: IO[bytes], entry: Path) -> None:
    with zipfile.ZipFile(file) as bundle:
        for name in bundle.namelist():
            if name not in _SHARED_FILES:
                raise zipfile.BadZipFile(name)
            with bundle.open(name) as packed, (entry / name).open("wb") as own:
                shutil.copyfileobj(packed, own)


def _bundle(entry: Path, file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle:
        for own in sorted(set(entry.iterdir()) - {entry / SEAL}):
            bundle.write(own, own.name)


def _publish(entry: Path, target: DataPath) -> None:
    with TemporaryDirectory() as folder:
        with (bundle := Path(folder, "bundle")).open("wb") as file:
            _bundle(entry, file)
        target.receive(bundle)
