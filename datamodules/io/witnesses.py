"""Tells a file that is missing from a folder that is away, which give the same error."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

import numpy as np

from datamodules.io.failures import UnusableFile, while_away
from datamodules.io.storage import DataPath

T = TypeVar("T")

_RECORDS_SAMPLED, _IN_EACH_FOLDER = 2000, 4


def sampled(count: int) -> list[int]:
    """The records whose files should be the witnesses, evenly spread."""
    return np.linspace(0, count - 1, min(count, _RECORDS_SAMPLED)).astype(int).tolist()


class Witnesses:
    """A few files of each folder that are there at set-up. If all of them go, the folder has."""

    def __init__(self, paths: Iterable[DataPath]) -> None:
        by_folder = defaultdict(list)
        for path in dict.fromkeys(path for path in paths if not path.url):
            by_folder[str(path.parent)].append(path)
        self._by_folder: dict[str, list[DataPath]] = {}
        for folder, files in by_folder.items():
            # From all over it, since what users remove tends to lie together.
            stride = max(1, len(files) // _IN_EACH_FOLDER)
            spread = (file for start in range(stride) for file in files[start::stride])
            if present := list(islice(filter(DataPath.is_file, spread), _IN_EACH_FOLDER)):
                self._by_folder[folder] = present

    def reading(self, path: DataPath, read: Callable[[], T]) -> T:
        """What `read` gives. UnusableFile comes out of it only if the fault is the file's own."""
        if path.url:  # a server tells the two apart itself
            return read()
        return while_away(read, path.storage.retry_seconds, lambda: self._is_away(path))

    def _is_away(self, path: DataPath) -> bool:
        if not self._by_folder:
            return False
        own = str(path.parent)
        nearest = own if own in self._by_folder else max(self._by_folder, key=_likeness(own))
        return not any(map(_is_readable, self._by_folder[nearest]))


def _likeness(folder: str) -> Callable[[str], int]:
    return lambda other: len(os.path.commonpath([folder, other]))


def _is_readable(path: DataPath) -> bool:
    try:
        path.read(0, 1)
    except UnusableFile:
        return False
    return True
