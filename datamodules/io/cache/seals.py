"""Tells a cache entry that is as it was written from one that has been damaged since."""

import hashlib
import json
import os
from functools import lru_cache
from pathlib import Path

from xxhash import xxh3_128

SEAL = "seal.json"
GROWING = "images"  # other entries add to this file through their hard links
_SAMPLES, _SAMPLE_BYTES = 32, 4096


def seal(entry: Path) -> None:
    files = {}
    for path in entry.iterdir():
        status = path.stat()
        whole = None if path.name == GROWING else checksum_of(path)
        files[path.name] = [
            status.st_size,
            status.st_mtime_ns,
            _sample(path, status.st_size),
            whole,
        ]
    (entry / SEAL).write_text(json.dumps(files))


def is_sound(entry: Path) -> bool:
    """A file is read whole only if something has written to it. Of the rest, a sample is."""
    try:
        with os.scandir(entry) as files:
            statuses = [(file.name, file.stat()) for file in files]
        return _is_sound(
            entry, tuple((n, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for n, own in statuses)
        )
    except (OSError, ValueError, KeyError, AttributeError):
        return False


@lru_cache(maxsize=4096)
def _is_sound(entry: Path, statuses: tuple[tuple[str, int, int, int], ...]) -> bool:
    now = {name: (size, modified) for name, size, modified, _ in statuses}
    for name, (size, modified, sample, whole) in json.loads((entry / SEAL).read_text()).items():
        if now[name][0] < size or _sample(entry / name, size) != sample:
            return False
        if whole and now[name] != (size, modified) and checksum_of(entry / name) != whole:
            return False
    return True


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def _sample(path: Path, size: int) -> str:
    digest, step = xxh3_128(), max(_SAMPLE_BYTES, size // _SAMPLES)
    with path.open("rb", buffering=0) as file:
        for start in (*range(0, size, step), max(0, size - _SAMPLE_BYTES)):
            file.seek(start)
            digest.update(file.read(min(_SAMPLE_BYTES, size - start)))
    return digest.hexdigest()
