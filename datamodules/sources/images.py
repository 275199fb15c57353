"""Images with text, or pairs of them, in any layout."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError
from datamodules.io.arrays import shared
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath
from datamodules.io.witnesses import Witnesses, sampled
from datamodules.sources.account import Account
from datamodules.sources.containers import Outdated
from datamodules.sources.fields import DECODED, SINGLE, Fields, ImageField
from datamodules.sources.filters import Condition
from datamodules.sources.headers import Picture
from datamodules.sources.indexed import IndexedFile
from datamodules.sources.sizes import MISSING, sizes_of
from datamodules.sources.table import TableSource, joined, number_values

SIDES = ("height", "width")  # in filters, these are the image's own


class ImageSource(TableSource):
    def __init__(self, indexes: Sequence[IndexedFile], found: Account | None = None) -> None:
        super().__init__(indexes, found)
        first = indexes[0]
        for indexed in indexes:
            if _fields(indexed) != _fields(first):
                raise DataError(
                    f"{first.name} and {indexed.name} cannot share batches: only one of them has "
                    "class labels or reference images. Train on them separately."
                )
        self.fields = _fields(first)
        self.classes = sorted({name for indexed in indexes for name in indexed.info.classes})
        self._witnesses = Witnesses(self._sampled_files())

    @property
    def account(self) -> Account:
        account = super().account
        self._count_in(account, "whose image is absent", self._absent())
        files = Counter(ranking for indexed in self.indexes for ranking in indexed.info.rankings)
        cut = sum(count > 1 for count in files.values())
        account.leave_out("rankings in part, as pairs do not span files", count=cut)
        return account

    def picture(self, index: int, slot: int) -> Picture:
        while True:
            indexed, row = self._locate(index)
            try:
                return indexed.fetch(indexed.ref(row, slot), self._witnesses)
            except Outdated:
                self.indexes[bisect_right(self._starts, index) - 1] = indexed.renewed()

    def is_fetched(self, index: int) -> bool:
        """Whether this record's images come from a server."""
        return self._locate(index)[0].is_remote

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
        return super().usable() & ~self._absent()

    def files(self) -> list[pa.ChunkedArray]:
        slots = range(len(self.fields.images))
        return [joined([indexed.file_names(slot) for indexed in self.indexes]) for slot in slots]

    def groups(self) -> np.ndarray:
        """Pairs are grouped by prompt, single images by file."""
        if self.fields.images[0].name != SINGLE:
            return super().groups()
        return number_values(joined([indexed.file_names(0) for indexed in self.indexes]))

    def sizes(self) -> np.ndarray:
        return self._measured[0]

    @cached_property
    def _measured(self) -> tuple[np.ndarray, np.ndarray]:
        """(the sizes, which images are absent from a layout that allows it)."""
        sizes, is_absent = np.empty((len(self), 2), np.int32), np.zeros(len(self), bool)
        for start, indexed in zip(self._starts, self.indexes, strict=False):
            own = slice(start, start + len(indexed))
            sizes[own] = sizes_of(indexed, self._witnesses)
            if indexed.info.partial:
                is_absent[own] = sizes[own, 0] == MISSING
        if len(failed := np.flatnonzero((sizes[:, 0] <= 0) & ~is_absent)):
            notice(
                f"The sizes of {len(failed):,} images could not be read, such as "
                f"{self.describe(failed[0])}. They count as square, and are read again at the "
                "next start. `t2i check` says what is wrong with each."
            )
        return shared(np.maximum(sizes, 0, out=sizes)), shared(is_absent)

    def _sampled_files(self) -> Iterator[DataPath]:
        for indexed, row in map(self._locate, sampled(len(self))):
            refs = (indexed.ref(row, slot) for slot in range(len(self.fields.images)))
            yield from (indexed.root / ref.path for ref in refs if ref.offset < 0)

    def _absent(self) -> np.ndarray:
        if not any(indexed.info.partial for indexed in self.indexes):
            return np.zeros(len(self), bool)
        return self._measured[1]

    def _records_that_meet(self, condition: Condition) -> np.ndarray:
        if condition.column not in SIDES:
            return super()._records_that_meet(condition)
        sides = np.ascontiguousarray(self.sizes()[:, SIDES.index(condition.column)])
        return condition.holds(pa.chunked_array([sides])) & (sides > 0)


def _fields(indexed: IndexedFile) -> Fields:
    info = indexed.info
    images = [ImageField(name, DECODED) for name in info.images]
    images += [ImageField(name, DECODED, mask, True) for name, mask in info.extra_images.items()]
    return Fields(tuple(images), has_labels=bool(info.classes))
