"""The user's cache folder: indexes that are built once and shared by ranks, nodes and runs.

    CACHE/SUBJECT/lock
    CACHE/SUBJECT/origin.json       the cache's version, and the file or folder that was read
    CACHE/SUBJECT/STATE-VARIANT/    one entry

SUBJECT is a hash of what was read, STATE of the version that it had, and VARIANT of the options
that it was read with.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from datamodules.errors import DataError
from datamodules.io.cache.seals import SEAL, is_sound, seal
from datamodules.io.failures import RETRY_SECONDS
from datamodules.io.files.whole import publish
from datamodules.io.local import LocalFile
from datamodules.io.urls import is_url

_VERSION = 9  # raise it when what is cached, or how it is read, changes
_KEEP_SECONDS = 7 * 24 * 3600
_SUBJECT = re.compile(r"[0-9a-f]{24}")
_ORIGIN = "origin.json"


class CannotWrite(DataError):
    """The cache is read-only, or full."""


def cache_folder() -> Path:
    if own := os.environ.get("T2I_CACHE_DIR"):
        return Path(own).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "t2i-datamodules"


def entry_of(purpose: str, source: str | None, state: str, options: object) -> Path:
    """Where `cached` has it, or will."""
    subject = cache_folder() / _short((_VERSION, purpose, str(source)))
    return subject / f"{_short(state)}-{_short(options)}"


def cached(
    purpose: str,
    source: str | None,
    state: str,
    options: object,
    build: Callable[[Path], object],
) -> Path:
    """The folder that `build` filled for this source in this state. It appears whole or not at all.

    One that has been damaged since is built again. A source of None is an object in memory, which
    is known by its state alone.
    """
    entry = entry_of(purpose, source, state, options)
    subject = entry.parent
    if not is_sound(entry):
        try:
            subject.mkdir(parents=True, exist_ok=True)
            with FileLock(subject / "lock"):
                if not is_sound(entry):
                    shutil.rmtree(entry, ignore_errors=True)
                    origin = {"version": _VERSION, "source": source}
                    (subject / _ORIGIN).write_text(json.dumps(origin))
                    _build(entry, build)
        except OSError as error:
            raise CannotWrite(
                f"Cannot write an index into {subject}: {error}. Free some space there, or set "
                "T2I_CACHE_DIR to a folder that you can write to."
            ) from error
    _touch(entry)
    return entry


def same_state(entry: Path) -> list[Path]:
    """The entries for the same source in the same state, with any options and of any release."""
    earlier = _entries_by_state(cache_folder()).get(_state(entry), [])
    entries = {*earlier, *entry.parent.glob(f"{_state(entry)}*")}
    whole = (own for own in entries if own.suffix != ".partial")
    return sorted(own for own in whole if is_sound(own) or not (own / SEAL).exists())


def mark_used(entry: Path) -> None:
    """Keeps an entry from being cleaned away. The disk is touched once in each hour."""
    _touch_once(entry, hour=time.time() // 3600)


def clean_cache() -> None:
    """Removes the entries that nothing can ask for any more, once they are unused for a week.

    The week is for others who share the folder: a job of an earlier release, or a node that sees
    other files under the same paths.
    """
    _entries_by_state.cache_clear()
    with contextlib.suppress(OSError):
        for subject in cache_folder().iterdir():
            if _SUBJECT.fullmatch(subject.name) and (subject / "lock").exists():
                # It may be read-only, or another process may be building in it.
                with contextlib.suppress(OSError):
                    _clean_subject(subject)


def _clean_subject(subject: Path) -> None:
    last_use = {entry: entry.stat().st_mtime for entry in subject.iterdir() if entry.is_dir()}
    long_ago = time.time() - _KEEP_SECONDS
    unused = [entry for entry, used in last_use.items() if used < long_ago]
    if not unused:
        return
    if _is_reachable(subject):
        present = _state(max(last_use, key=last_use.__getitem__))
        unused = [e for e in unused if _state(e) != present or e.suffix == ".partial"]
    if unused:
        with FileLock(subject / "lock", timeout=0):
            for entry in unused:
                # Renamed first, so that a stop halfway leaves nothing that looks like an entry.
                shutil.rmtree(entry.rename(entry.with_suffix(".partial")))
            if len(unused) == len(last_use):
                shutil.rmtree(subject)


def _is_reachable(subject: Path) -> bool:
    """Whether it is of this version, and its source is still there."""
    try:
        origin = json.loads((subject / _ORIGIN).read_text())
    except (FileNotFoundError, ValueError):
        return False
    if origin["version"] != _VERSION:
        return False
    source = origin["source"]
    return source is None or is_url(source) or LocalFile(source, RETRY_SECONDS).status() is not None


@lru_cache(maxsize=1)
def _entries_by_state(folder: Path) -> dict[str, list[Path]]:
    """Listed once for each set-up, and not for each of its thousands of files."""
    entries: dict[str, list[Path]] = {}
    for entry in folder.glob("*/" + "[0-9a-f]" * 8 + "*"):
        entries.setdefault(_state(entry), []).append(entry)
    return entries


def _state(entry: Path) -> str:
    return entry.name.partition("-")[0]


@lru_cache(maxsize=4096)
def _touch_once(entry: Path, hour: float) -> None:
    _touch(entry)


def _touch(entry: Path) -> None:
    with contextlib.suppress(OSError):  # a cache that is complete may be read-only
        os.utime(entry)


def _build(entry: Path, build: Callable[[Path], object]) -> None:
    for abandoned in entry.parent.glob("*.partial"):
        shutil.rmtree(abandoned, ignore_errors=True)
    partial = entry.with_suffix(".partial")
    partial.mkdir()
    try:
        build(partial)
        seal(partial)
        publish(partial, entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _short(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def latest_entry(purpose: str, source: str) -> Path | None:
    """Of the entries that were made of a source in any state, the one that was used last."""
    entries = (seal.parent for seal in entry_of(purpose, source, "", None).parent.glob(f"*/{SEAL}"))
    return max(entries, key=lambda entry: entry.stat().st_mtime_ns, default=None)
