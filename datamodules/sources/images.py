"""Images with text, or pairs of them, in any layout."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.imaging.headers import Picture
from datamodules.io.cache.arrays import kept, shared
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath
from datamodules.io.witnesses import Witnesses, sampled
from datamodules.sources.account import Account
from datamodules.sources.columns import number_values
from datamodules.sources.fields import (
    DECODED,
    SINGLE,
    Fields,
    ImageField,
    reference_name,
)
from datamodules.sources.index.containers import Outdated
from datamodules.sources.index.mapped import FIRST_IMAGE, ImageColumn, IndexedFile
from datamodules.sources.index.sizes import MISSING, sizes_of
from datamodules.sources.keys import combined, hash_of
from datamodules.sources.table import TableSource
from datamodules.sources.tables.cells import as_mask

ImageHashes = Callable[[IndexedFile, ImageColumn], Iterator[np.ndarray]]


class ImageSource(TableSource):
    to_measure: np.ndarray | None = None  # if not all: the records whose images' sizes are read

    def __init__(self, indexes: Sequence[IndexedFile], found: Account | None = None) -> None:
        super().__init__(indexes, found)
        first = max(indexes, key=lambda indexed: indexed.info.most_references)
        for indexed in indexes:
            if bool(indexed.info.classes) != bool(first.info.classes):
                raise DataError(
                    f"{first.name} and {indexed.name} cannot share batches: only one of them has "
                    "class labels. Train on them separately."
                )
        for name in set.intersection(*(set(indexed.info.absent_references) for indexed in indexes)):
            raise DataError(f'{self.name}: no column "{name}". Correct references, or add it.')
        self.fields, self._columns = _fields(first), first.image_columns
        self.classes = sorted({name for indexed in indexes for name in indexed.info.classes})
        self.is_remote = any(indexed.is_remote for indexed in indexes)
        self._witnesses = Witnesses(self._sampled_files())

    @property
    def account(self) -> Account:
        account = super().account
        self._count_in(account, "whose image is absent", self._absent())
        files = Counter(ranking for indexed in self.indexes for ranking in indexed.info.rankings)
        cut = sum(count > 1 for count in files.values())
        if cut:
            account.note(
                f"{cut:,} rankings are split over two files, so some of their pairs are left out."
            )
        return account

    def picture(self, index: int, slot: int) -> Picture:
        while True:
            indexed, row = self._locate(index)
            ref = indexed.ref(row, self._columns[slot])
            assert ref is not None
            try:
                return indexed.fetch(ref, self._witnesses)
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
        return indexed.images("height")[row].as_py(), indexed.images("width")[row].as_py()

    def describe(self, index: int, slot: int = 0) -> str:
        indexed, row = self._locate(index)
        ref = indexed.ref(row, self._columns[slot])
        file = indexed.file_name(ref) if ref else "no such reference"
        if not indexed.info.unit:
            return file
        return f"{indexed.name}, {indexed.info.unit} {indexed.table['number'][row]}: {file}"

    def usable(self) -> np.ndarray:
        return super().usable() & ~self._absent()

    def files(self) -> list[pa.ChunkedArray]:
        return list(map(self._file_names, self._columns))

    def groups(self) -> np.ndarray:
        """Pairs are grouped by prompt, single images by file."""
        if self.fields.images[0].name != SINGLE:
            return super().groups()
        return number_values(self._file_names(FIRST_IMAGE))

    def group_keys(self) -> np.ndarray:
        """Pairs go by their prompt, and an edit by the image that it starts from."""
        if self.fields.images[0].name != SINGLE:
            return kept(
                "prompts", self.state, None, lambda: self._filled(self.prompt_keys(), np.uint64)
            )
        return (
            self._of_grouping_image("group keys", IndexedFile.keys)
            if self._references
            else self.keys()
        )

    def group_files(self) -> np.ndarray:
        if self.fields.images[0].name != SINGLE:
            return self.group_keys()
        if self._references:
            return self._of_grouping_image("group files", IndexedFile.file_hashes)
        return self.target_files()

    def target_files(self) -> np.ndarray:
        hashes = self._of_targets(IndexedFile.file_hashes)
        return kept("target files", self.state, None, lambda: self._filled(hashes, np.uint64))

    @property
    def may_name_a_file_twice(self) -> bool:
        places = {(str(indexed.root), indexed.place) for indexed in self.indexes}
        return len(places) > 1 or any(indexed.info.has_outside_paths for indexed in self.indexes)

    @property
    def extra_digests(self) -> dict[str, str]:
        others = self._columns[len(self.indexes[0].info.targets) :]
        return super().extra_digests | {
            name.removeprefix(
                "extra "
            ): f"{hash_of(repr([own.info.digests.get(name) for own in self.indexes])):x}"
            for name in (column.name for column in others)
        }

    def repeats(self) -> np.ndarray | None:
        if not any(indexed.info.has_repeats for indexed in self.indexes):
            return None
        return self._filled((own.table["repeats"].to_numpy() for own in self.indexes), np.int32)

    def _source_keys(self) -> Iterator[pa.Array]:
        for indexed in self.indexes:
            for refs, keys in zip(
                indexed.refs().chunks, indexed.table["member_key"].chunks, strict=True
            ):
                yield pc.coalesce(keys, indexed.portable_names(refs))

    def sizes(self) -> np.ndarray:
        return self._measured[0]

    def reference_sizes(self, number: int, are_needed: bool) -> np.ndarray:
        """Of each record's reference with that number.

        It is 0 if unknown, and -1 if there is none.
        """
        column, sizes = self._references[number], np.zeros((len(self), 2), np.int32)
        for start, indexed in zip(self._starts, self.indexes, strict=False):
            part = sizes[start : start + len(indexed)]
            if are_needed and indexed.info.most_references > number:
                np.maximum(self._sizes_in(indexed, start, column), 0, out=part)
            part[as_mask(indexed.refs(column).is_null())] = -1
        return sizes

    @cached_property
    def _measured(self) -> tuple[np.ndarray, np.ndarray]:
        """(the sizes, which images are absent from a layout that allows it)."""
        sizes, is_absent = np.empty((len(self), 2), np.int32), np.zeros(len(self), bool)
        for start, indexed in zip(self._starts, self.indexes, strict=False):
            own = slice(start, start + len(indexed))
            sizes[own] = self._sizes_in(indexed, start, FIRST_IMAGE)
            if indexed.info.partial:
                is_absent[own] = sizes[own, 0] == MISSING
        has_failed = (sizes[:, 0] <= 0) & ~is_absent
        if len(
            failed := np.flatnonzero(
                has_failed & (True if self.to_measure is None else self.to_measure)
            )
        ):
            notice(
                f"The sizes of {len(failed):,} images could not be read, such as "
                f"{self.describe(failed[0])}. They count as square, and are read again at the "
                "next start. `t2i check` says what is wrong with each."
            )
        return shared(np.maximum(sizes, 0, out=sizes)), shared(is_absent)

    def _sizes_in(self, indexed: IndexedFile, start: int, column: ImageColumn) -> np.ndarray:
        wanted = True if self.to_measure is None else self.to_measure[start : start + len(indexed)]
        return sizes_of(indexed, self._witnesses, column, wanted)

    def _sampled_files(self) -> Iterator[DataPath]:
        for indexed, row in map(self._locate, sampled(len(self))):
            refs = (indexed.ref(row, column) for column in self._columns)
            yield from (indexed.root / ref.path for ref in refs if ref and ref.offset < 0)

    def _file_names(self, column: ImageColumn) -> pa.ChunkedArray:
        return pa.chunked_array(names for own in self.indexes for names in own.file_names(column))

    def _keys(self) -> Iterator[np.ndarray]:
        return self._of_targets(IndexedFile.keys)

    def _of_targets(self, hashes: ImageHashes) -> Iterator[np.ndarray]:
        for indexed in self.indexes:
            targets = (hashes(indexed, own) for own in self._columns[: len(indexed.info.targets)])
            yield from (reduce(combined, pieces) for pieces in zip(*targets, strict=True))

    def _of_grouping_image(self, purpose: str, hashes: ImageHashes) -> np.ndarray:
        """Of each record's first reference, or else of its target."""

        def compute() -> np.ndarray:
            targets, references = (
                self._filled(
                    (own for indexed in self.indexes for own in hashes(indexed, column)), np.uint64
                )
                for column in (FIRST_IMAGE, self._references[0])
            )
            return np.where(references != 0, references, targets)

        return kept(purpose, self.state, None, compute)

    @property
    def _references(self) -> list[ImageColumn]:
        return [column for column in self._columns if column.item is not None]

    def _absent(self) -> np.ndarray:
        if not any(indexed.info.partial for indexed in self.indexes):
            return np.zeros(len(self), bool)
        return self._measured[1]


def _fields(indexed: IndexedFile) -> Fields:
    info = indexed.info
    images = [ImageField(name, DECODED) for name in info.targets]
    names = list(map(reference_name, range(info.most_references)))
    for name in set(names) & info.extra_images.keys():
        raise DataError(f'"{name}" is the name of a reference. Give that extra image another.')
    images += [ImageField(name, DECODED, False, len(images) == 1, True) for name in names]
    images += [ImageField(name, DECODED, mask, True) for name, mask in info.extra_images.items()]
    return Fields(tuple(images), has_labels=bool(info.classes))
