"""Images with text, or pairs of them, in any layout."""

import hashlib
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath
from datamodules.io.witnesses import Witnesses, sampled
from datamodules.sources.containers import Outdated
from datamodules.sources.fields import DECODED, SINGLE, Fields, ImageField
from datamodules.sources.headers import Picture
from datamodules.sources.indexed import IndexedFile
from datamodules.sources.sizes import MISSING, sizes_of


class ImageSource:
    """The records of one or more indexed files, end to end."""

    def __init__(self, indexes: Sequence[IndexedFile]) -> None:
        first = indexes[0]
        for indexed in indexes:
            if _fields(indexed) != _fields(first):
                raise DataError(
                    f"{first.name} and {indexed.name} cannot share batches: only one of them has "
                    "class labels or reference images. Train on them separately."
                )
        self.indexes, self.limits, self.fields = list(indexes), first.limits, _fields(first)
        self.classes = sorted({name for indexed in indexes for name in indexed.info.classes})
        self.name = first.name + (f" and {len(indexes) - 1} more" if indexes[1:] else "")
        self.layout = ", ".join(dict.fromkeys(indexed.info.layout for indexed in indexes))
        self.digest = hashlib.sha256("".join(own.digest for own in indexes).encode()).hexdigest()
        self._starts = [0, *accumulate(map(len, indexes))]
        self._witnesses = Witnesses(self._sampled_files())

    def __len__(self) -> int:
        return self._starts[-1]

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_sizes"}

    @property
    def left_out(self) -> Counter[str]:
        files = Counter(ranking for indexed in self.indexes for ranking in indexed.info.rankings)
        own = {
            "whose image is absent": int(np.count_nonzero(~self.usable())),
            "rankings in part, as pairs do not span files": sum(n > 1 for n in files.values()),
        }
        return sum((indexed.info.left_out for indexed in self.indexes), Counter(own))

    def picture(self, index: int, slot: int) -> Picture:
        while True:
            indexed, row = self._locate(index)
            try:
                return indexed.fetch(indexed.ref(row, slot), self._witnesses)
            except Outdated:
                self.indexes[bisect_right(self._starts, index) - 1] = indexed.renewed()

    def captions(self, index: int) -> list[str]:
        indexed, row = self._locate(index)
        return indexed.table["captions"][row].as_py()

    def label(self, index: int) -> int:
        if not self.fields.has_labels:
            return -1
        indexed, row = self._locate(index)
        return bisect_left(self.classes, indexed.info.classes[indexed.table["label"][row].as_py()])

    def label_like(self, other: "ImageSource") -> None:
        """Takes over another split's labels, which this one's own may have gaps against."""
        if other.fields.has_labels and (unknown := set(self.classes) - set(other.classes)):
            raise DataError(
                f'{self.name} has the class "{min(unknown)}", which {other.name} lacks, so their '
                "labels would not agree. Add a folder for it there, even an empty one."
            )
        self.classes = other.classes or self.classes

    def stated_size(self, index: int) -> tuple[int, int]:
        """(height, width) by the manifest, or zeros."""
        indexed, row = self._locate(index)
        return indexed.table["height"][row].as_py(), indexed.table["width"][row].as_py()

    def describe(self, index: int, slot: int = 0) -> str:
        indexed, row = self._locate(index)
        file = indexed.file_name(indexed.ref(row, slot))
        if not indexed.info.unit:
            return file
        return f"{indexed.name}, {indexed.info.unit} {indexed.table['number'][row]}: {file}"

    def usable(self) -> np.ndarray:
        if not any(indexed.info.partial for indexed in self.indexes):
            return np.ones(len(self), bool)
        return ~((self._sizes[:, 0] == MISSING) & self._may_lack_images())

    def files(self) -> list[pa.ChunkedArray]:
        slots = range(len(self.fields.images))
        return [_joined([indexed.file_names(slot) for indexed in self.indexes]) for slot in slots]

    def groups(self) -> np.ndarray:
        """Pairs are grouped by prompt, single images by file."""
        if self.fields.images[0].name == SINGLE:
            return number_values(self.files()[0])
        prompts = [pc.list_element(indexed.table["captions"], 0) for indexed in self.indexes]
        return number_values(_joined(prompts))

    def sizes(self) -> np.ndarray:
        return np.maximum(self._sizes, 0)

    @cached_property
    def _sizes(self) -> np.ndarray:
        sizes = np.concatenate([sizes_of(indexed, self._witnesses) for indexed in self.indexes])
        is_left_out = (sizes[:, 0] == MISSING) & self._may_lack_images()
        if len(failed := np.flatnonzero((sizes[:, 0] <= 0) & ~is_left_out)):
            notice(
                f"The sizes of {len(failed):,} images could not be read, such as "
                f"{self.describe(failed[0])}. They count as square, and are read again at the "
                "next start. `t2i check` says what is wrong with each."
            )
        return sizes

    def _may_lack_images(self) -> np.ndarray:
        return np.repeat([indexed.info.partial for indexed in self.indexes], np.diff(self._starts))

    def _sampled_files(self) -> Iterator[DataPath]:
        for indexed, row in map(self._locate, sampled(len(self))):
            refs = (indexed.ref(row, slot) for slot in range(len(self.fields.images)))
            yield from (indexed.root / ref.path for ref in refs if ref.offset < 0)

    def _locate(self, index: int) -> tuple[IndexedFile, int]:
        at = bisect_right(self._starts, index) - 1
        return self.indexes[at], int(index) - self._starts[at]


def number_values(values: pa.ChunkedArray) -> np.ndarray:
    """Equal values get equal numbers, counted in order of first appearance."""
    encoded = values.cast(pa.large_string()).dictionary_encode()
    return np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])


def _joined(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks])


def _fields(indexed: IndexedFile) -> Fields:
    images = tuple(ImageField(name, DECODED) for name in indexed.info.images)
    return Fields(images, has_labels=bool(indexed.info.classes))
