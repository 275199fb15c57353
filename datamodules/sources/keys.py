"""Record keys: 64-bit hashes that come from a record alone.

A key survives moving the data, adding, removing and reordering records, and editing captions.
Checkpoints and stores hold keys, so the way that they are made must never change.
"""

import posixpath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from datamodules.plan.draws import bits
from datamodules.sources.paths import contains, normalized, with_folders_changed, without_secrets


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

    is_absolute = pc.any(pc.starts_with(paths, "/")).as_py()
    if place or is_absolute or contains(paths, b"./") or contains(paths, b"//"):
        return with_folders_changed(without_secrets(paths), portable)
    return paths
