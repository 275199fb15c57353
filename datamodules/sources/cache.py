"""The user's cache folder: indexes that are built once and shared by ranks, nodes and runs."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from datamodules.errors import DataError

_VERSION = 1  # raise it when what is cached, or how it is read, changes
_KEEP_SECONDS = 7 * 24 * 3600


def cache_folder() -> Path:
    if own := os.environ.get("T2I_CACHE_DIR"):
        return Path(own).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "t2i-datamodules"


def stamp(paths: Iterable[str | Path]) -> str:
    """Changes when one of the files is written, or an entry is added to one of the folders."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            stat = os.stat(path)
            state = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        except (OSError, ValueError):
            state = (0, 0, 0)
        digest.update(repr((os.fspath(path), state)).encode())
    return digest.hexdigest()


def cached(subject: object, state: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for this subject in this state. It appears whole or not."""
    family = cache_folder() / _short((_VERSION, subject))
    entry = family / _short(state)
    if not entry.is_dir():
        try:
            family.mkdir(parents=True, exist_ok=True)
            with FileLock(family / "lock"):
                if not entry.is_dir():
                    _build(entry, build)
        except OSError as error:
            raise DataError(
                f"Cannot write an index into {family}: {error}. Free some space there, or set "
                "T2I_CACHE_DIR to a folder that you can write to."
            ) from error
    mark_used(entry)
    return entry


def mark_used(entry: Path) -> None:
    """Keeps an entry from being cleaned away. The disk is touched once in each hour."""
    _touch(entry, hour=time.time() // 3600)


@lru_cache(maxsize=4096)
def _touch(entry: Path, hour: float) -> None:
    with contextlib.suppress(OSError):  # a cache that is complete may be read-only
        os.utime(entry)


def map_file(path: Path) -> pa.Buffer:
    """A file's bytes, memory-mapped. Unlike Python's mmap, it holds no file handle open."""
    with pa.memory_map(os.fspath(path)) as file:
        return file.read_buffer()


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    # Other states are kept for a while: another node may see its own copy of the same path.
    for other in entry.parent.iterdir():
        unused = time.time() - other.stat().st_mtime > _KEEP_SECONDS
        if other.is_dir() and (other.suffix == ".partial" or unused):
            shutil.rmtree(other, ignore_errors=True)
    partial = entry.with_suffix(".partial")
    partial.mkdir()
    try:
        build(partial)
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _short(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
