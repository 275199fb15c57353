"""Record keys: 64-bit hashes that come from a record alone.

A key survives moving the data, adding, removing and reordering records, and editing captions.
Checkpoints and stores hold keys, so the way that they are made must never change.
"""

import os
import posixpath

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from datamodules.plan.draws import bits
from datamodules.sources.paths import (
    leads_outside,
    normalized,
    with_folders_changed,
    without_secrets,
)


def hash_of(content: str | bytes) -> int:
    return xxh3_64_intdigest(content.encode() if isinstance(content, str) else content)


def hashes_of(texts: pa.Array) -> np.ndarray:
    contents = texts.cast(pa.large_binary()).fill_null(b"").to_numpy(zero_copy_only=False)
    return np.fromiter(map(xxh3_64_intdigest, contents), np.uint64, len(texts))


def combined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A key for each two keys, in this order."""
    return bits(bits(0, first), second)


def portable_names(paths: pa.StringArray, start: str, place: str = "") -> pa.StringArray:
    """Each file's path from the folder `start`, without any leading `../`, and after `place`."""
    start = normalized(start) if start else ""

    def portable(folder: str) -> str:
        folder = normalized(folder)
        if start and (folder.startswith("/") or "://" in folder):
            common = posixpath.commonprefix([folder, start])
            folder = folder[common.rfind("/") + 1 :]
        while folder.startswith("../"):
            folder = folder[3:]
        return place + folder

    if place or leads_outside(paths):
        return with_folders_changed(without_secrets(paths), portable)
    return paths


def hashes_of_files(names: pa.Array) -> np.ndarray:
    """Of full names, whichever way leads to their folders: through `..`, or through a link."""
    return hashes_of(with_folders_changed(names.cast(pa.string()).fill_null(""), _real_folder))


def _real_folder(folder: str) -> str:
    return f"{os.path.realpath(folder)}/" if folder.startswith("/") else normalized(folder)
