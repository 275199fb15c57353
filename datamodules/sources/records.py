"""What a layout's reader is given, and the records that it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from datamodules.errors import DataError
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath, Storage
from datamodules.io.urls import hide_in_text
from datamodules.sources.account import Account
from datamodules.sources.fields import REFERENCE, SINGLE
from datamodules.sources.formats import undecodable_suffixes
from datamodules.sources.wanted import Wanted

UNKNOWN = (0, 0)
CELLS, WEIGHTS = "cells of ", "weights"  # in the names of an index's columns


class NoPairs(DataError):
    """Pairs were asked for, and the data holds single images."""


class ImageRef(NamedTuple):
    """Where an image is: a file, or with an offset, a named stretch of a container."""

    path: str
    offset: int = -1
    length: int = -1
    size: tuple[int, int] = UNKNOWN


class IndexRow(NamedTuple):
    """One record, as the index holds it."""

    number: int  # the line or row that it came from
    images: tuple[ImageRef, ...]  # in the order of `IndexInfo.images`
    captions: list[str]
    size: tuple[int, int] = UNKNOWN  # (height, width) of the first image, as the data states it
    label: int = -1
    extra_images: tuple[ImageRef, ...] = ()  # in the order of `IndexInfo.extra_images`
    cells: tuple[str | None, ...] = ()  # of the wanted columns
    weights: list[float] | None = None  # of the captions
    split: str | None = None  # as its own field of that name says


class Folder(NamedTuple):
    """A folder of images, as far as it is of one split."""

    root: DataPath
    files: list[str]  # relative to it. Some that could hold captions may lie above it.
    skipped: frozenset[str] = frozenset()  # its folders that are of other splits
    keyed: str = ""  # a JSON file of captions that the user has named

    def path(self, name: str) -> DataPath:
        return (self.root / name).normalized() if name.startswith("../") else self.root / name


@dataclass(frozen=True)
class ReadOptions:
    """The user's settings that bear on reading."""

    pairs: bool = False
    split: str = "train"
    columns: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    wanted: Wanted = field(default_factory=Wanted)
    prompts_only: bool = False
    layout: str | None = None
    caption_lines: str = "whole"
    undecodable: tuple[str, ...] = field(default_factory=undecodable_suffixes)
    # The cache knows the options by repr(), and these two don't change an index.
    storage: Storage = field(default=Storage(), repr=False)
    filtered: frozenset[str] = field(default=frozenset(), repr=False)  # the columns of `filters`


@dataclass
class IndexInfo:
    """What a reader finds out about a file as a whole."""

    layout: str = ""
    records: int = 0
    images: list[str] = field(default_factory=list)  # the names of each record's images
    # Each other image's name, and whether it is a mask. They are not in the digest.
    extra_images: dict[str, bool] = field(default_factory=dict)
    kinds: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # of the wanted columns
    unit: str = "line"  # what `IndexRow.number` counts; empty if it means nothing to the user
    folders: list[str] = field(default_factory=lambda: ["", "imgs", "images"])  # of the images
    partial: bool = False  # absent images are normal, and are left out
    classes: list[str] = field(default_factory=list)  # what labels count
    rankings: list[int] = field(default_factory=list)  # hashes of those with a row for each image
    may_vary: bool = False  # it is an object, whose code may give other captions each time
    is_read_in_place: bool = False  # offsets are into the file itself, not into the cache's copy
    has_splits: bool = False  # some records say which split they are of
    account: Account = field(default_factory=Account)


@dataclass
class ReadContext:
    """One file, folder or data set as it is being read."""

    name: str
    options: ReadOptions
    # Keeps an image that was found in a cell. It takes (value, column, row, needs_size).
    embed: Callable[[Any, str, int, bool], ImageRef]
    info: IndexInfo = field(default_factory=IndexInfo)

    def __post_init__(self) -> None:
        self.info.extra_images = {image.name: image.is_mask for image in self.options.wanted.images}
        self._declared: tuple[str, ...] | None = None

    def where(self, number: int) -> str:
        return f"{self.name}, {self.info.unit or 'record'} {number}"

    def error(self, number: int, message: str) -> DataError:
        return DataError(f"{self.where(number)}: {hide_in_text(message)}")

    @property
    def limits(self) -> Limits:
        return self.options.limits

    def leave_out(self, reason: str, number: int) -> None:
        example = f"{self.info.unit or 'record'} {number} of {self.name.rpartition('/')[2]}"
        self.info.account.leave_out(reason, example)

    def declare_images(self, number: int, *names: str) -> None:
        """Says which images a record has. All must have the same."""
        if self._declared is None:
            self._declared, self.info.images = names, list(names)
            if names == (SINGLE, REFERENCE):  # not in the digest, where checkpoints do not have it
                self.info.images = [SINGLE]
                self.info.extra_images = {REFERENCE: False} | self.info.extra_images
        elif self._declared != names:
            raise self.error(
                number,
                f"some {'pairs' if self.options.pairs else 'records'} have a reference image and "
                "some have none, so they cannot share a batch. Put them in two manifests, or "
                'ignore it with columns={"ref_img_path": ""}.',
            )

    def single_images(self, layout: str) -> None:
        """Names a layout that cannot hold pairs."""
        self.info.layout, self.info.images = layout, [SINGLE]
        if self.options.pairs:
            raise NoPairs(f"{self.name} holds no pairs ({layout}). Use ImageTextDataModule.")


def schema(images: int, wanted: Wanted) -> pa.Schema:
    """The index's columns, for records of so many images."""
    fields = [("number", pa.int64()), ("captions", pa.list_(pa.string())), ("split", pa.string())]
    fields += [(name, pa.int32()) for name in ("height", "width", "label")]
    for n in range(images):
        fields += [
            (f"path{n}", pa.string()),
            (f"offset{n}", pa.int64()),
            (f"length{n}", pa.int64()),
        ]
    fields += [(CELLS + column, pa.string()) for column in wanted.columns]
    return pa.schema(fields + [(WEIGHTS, pa.list_(pa.float64()))] * bool(wanted.prompts))


def to_columns(records: list[IndexRow], wanted: Wanted) -> pa.RecordBatch:
    by_field = zip(*records, strict=True)
    numbers, images, captions, sizes, labels, extras, cells, weights, splits = by_field
    sizes = tuple(
        size if all(size) or not own else own[0].size
        for size, own in zip(sizes, images, strict=True)
    )
    columns: list[Any] = [numbers, captions, splits, *zip(*sizes, strict=True), labels]
    slots = [*zip(*images, strict=True), *zip(*extras, strict=True)]
    for refs in slots:
        columns += list(zip(*refs, strict=True))[:3]
    columns += [*zip(*cells, strict=True), *[weights] * bool(wanted.prompts)]
    try:
        return pa.record_batch(columns, schema=schema(len(slots), wanted))
    except UnicodeEncodeError:  # JSON can spell half an emoji, which UTF-8 cannot
        return pa.record_batch(_mended(columns), schema=schema(len(slots), wanted))


def _mended(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return [_mended(item) for item in value] if isinstance(value, list | tuple) else value
