"""What every source offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError
from datamodules.io.cache.arrays import kept
from datamodules.sources.account import Account
from datamodules.sources.fields import Fields
from datamodules.sources.keys import combined, hashes_of_files
from datamodules.sources.paths import split_at_last


class Source(ABC):
    """Records by position, with what is known of them without decoding any."""

    fields: Fields
    name: str  # for messages
    layout: str
    digest: str  # of the records; it does not change when the data set moves
    # Changes whenever its files or groups may. What is slow to work out from those is kept in the
    # cache under it, unless it is None.
    state: str | None = None
    has_weights = False  # of the captions
    has_split_marks = False  # its records say that they are of several splits
    may_vary = False  # it has an object, whose code may give other captions each time
    is_remote = False  # its records should be fetched ahead

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def account(self) -> Account:
        """What of the user's data is not used, and why."""

    @abstractmethod
    def usable(self) -> np.ndarray:
        """For each record, False if it is known to be absent, or a filter leaves it out."""

    @abstractmethod
    def describe(self, index: int, slot: int = 0) -> str:
        """Where the user finds this record, or one image of a pair."""

    @abstractmethod
    def files(self) -> list[pa.ChunkedArray]:
        """Columns of the full names of each record's files, as `exclude` lists them."""

    @abstractmethod
    def groups(self) -> np.ndarray:
        """A number for each record, by which states of version 1 hold out."""

    @abstractmethod
    def caption_counts(self, indices: np.ndarray) -> np.ndarray: ...

    def keys(self) -> np.ndarray:
        """Each record's key. Those that share one, as an image's five captions do, go by order."""
        return kept("keys", self.state, None, lambda: self._filled(self._keys(), np.uint64))

    def file_starts(self) -> list[tuple[int, str]]:
        """For each file of records: (its first position, the folder that its keys count from)."""
        return [(0, self.name)]

    def first_caption(self, index: int) -> str:
        """A record's first caption before any join, or "" if only loading it would tell."""
        return ""

    def group_keys(self) -> np.ndarray:
        """Records that share one are on the same side of `val_fraction`."""
        return self.keys()

    def group_files(self) -> np.ndarray:
        """For each record, a hash of the full name of the file that its group goes by, if any."""
        return self.group_keys()

    def target_files(self) -> np.ndarray:
        """A hash that two records share if they train on the very same files."""
        names = self.files()[: sum(image.is_target for image in self.fields.images)]
        hashes = (self._filled(map(hashes_of_files, own.chunks), np.uint64) for own in names)
        return kept("target files", self.state, None, lambda: reduce(combined, hashes))

    @property
    def may_name_a_file_twice(self) -> bool:
        return False

    @property
    def extra_digests(self) -> dict[str, str]:
        """Of its extra images and columns, by name."""
        return {}

    def sizes(self) -> np.ndarray | None:
        """The upright (height, width) of each record's image; 0 where that cannot be read."""
        return None

    def caption_weights(self, index: int) -> list[float] | None:
        """None where all are equal."""
        return None

    def columns(self, index: int) -> dict[str, Any]:
        """The extra columns, by batch key."""
        return {}

    def source_keys(self) -> pa.ChunkedArray:
        """Each record's name in its data."""
        return pa.chunked_array(self._source_keys())

    def _source_keys(self) -> Iterator[pa.Array]:
        for names in self.files()[0].chunks:
            yield split_at_last(names.cast(pa.string()), "/")[1]

    def repeats(self) -> np.ndarray | None:
        """For each record, if the data says so itself, as kohya's folders do."""
        return None

    def numbers_in(self, column: str) -> np.ndarray:
        """Each record's number in a column, or NaN."""
        raise self._has_no(column)

    def classes_in(self, column: str, indices: np.ndarray) -> np.ndarray:
        """For each of these records, a number that those with equal cells in a column share."""
        raise self._has_no(column)

    def _has_no(self, column: str) -> DataError:
        return DataError(
            f'{self.name} has no column "{column}", nor any other. Pack it, and join a table to '
            f"the store."
        )

    def label(self, index: int) -> int:
        """-1 where there is none."""
        return -1

    @abstractmethod
    def _keys(self) -> Iterable[np.ndarray]:
        """In pieces."""

    def _filled(self, pieces: Iterable[np.ndarray], dtype: Any) -> np.ndarray:
        """The pieces end to end, without holding them all twice."""
        values, start = np.empty(len(self), dtype), 0
        for piece in pieces:
            values[start : start + len(piece)] = piece
            start += len(piece)
        return values
