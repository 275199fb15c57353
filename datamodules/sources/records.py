"""What a layout's reader is given, and the records that it gives back."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from datamodules.errors import DataError
from datamodules.io.limits import Limits
from datamodules.io.storage import Storage
from datamodules.sources.fields import SINGLE

UNKNOWN = (0, 0)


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


@dataclass(frozen=True)
class ReadOptions:
    """The user's settings that bear on reading."""

    pairs: bool = False
    split: str = "train"
    columns: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    storage: Storage = field(default=Storage(), repr=False)  # the cache knows the rest by repr()


@dataclass
class IndexInfo:
    """What a reader finds out about a file as a whole."""

    layout: str = ""
    images: list[str] = field(default_factory=list)  # the names of each record's images
    unit: str = "line"  # what `IndexRow.number` counts; empty if it means nothing to the user
    folders: list[str] = field(default_factory=lambda: ["", "imgs", "images"])  # of the images
    partial: bool = False  # absent images are normal, and are left out
    classes: list[str] = field(default_factory=list)  # what labels count
    rankings: list[int] = field(default_factory=list)  # hashes of those with a row for each image
    repeats: int = 0  # records that are copies of another
    left_out: Counter[str] = field(default_factory=Counter)


@dataclass
class ReadContext:
    """One file, folder or data set as it is being read."""

    name: str
    options: ReadOptions
    # Keeps an image that was found in a cell. It takes (value, column, row).
    embed: Callable[[Any, str, int], ImageRef]
    info: IndexInfo = field(default_factory=IndexInfo)

    def error(self, number: int, message: str) -> DataError:
        return DataError(f"{self.name}, {self.info.unit or 'record'} {number}: {message}")

    @property
    def limits(self) -> Limits:
        return self.options.limits

    def declare_images(self, number: int, *names: str) -> None:
        """Says which images a record has. All must have the same."""
        if not self.info.images:
            self.info.images = list(names)
        elif self.info.images != list(names):
            raise self.error(
                number,
                "some pairs have a reference image and some have none, so they cannot share a "
                "batch. Put them in two manifests.",
            )

    def single_images(self, layout: str) -> None:
        """Names a layout that cannot hold pairs."""
        self.info.layout, self.info.images = layout, [SINGLE]
        if self.options.pairs:
            raise NoPairs(f"{self.name} holds no pairs ({layout}). Use ImageTextDataModule.")


def schema(images: int) -> pa.Schema:
    """The index's columns, for records of so many images."""
    fields = [("number", pa.int64()), ("captions", pa.list_(pa.string()))]
    fields += [(name, pa.int32()) for name in ("height", "width", "label")]
    for n in range(images):
        fields += [
            (f"path{n}", pa.string()),
            (f"offset{n}", pa.int64()),
            (f"length{n}", pa.int64()),
        ]
    return pa.schema(fields)


def to_columns(records: list[IndexRow]) -> pa.RecordBatch:
    numbers, images, captions, sizes, labels = zip(*records, strict=True)
    sizes = [size if all(size) else own[0].size for size, own in zip(sizes, images, strict=True)]  # type: ignore[assignment]
    columns: list[Any] = [numbers, captions, *zip(*sizes, strict=True), labels]
    for refs in zip(*images, strict=True):
        columns += list(zip(*refs, strict=True))[:3]
    try:
        return pa.record_batch(columns, schema=schema(len(images[0])))
    except UnicodeEncodeError:  # JSON can spell half an emoji, which UTF-8 cannot
        return pa.record_batch(_mended(columns), schema=schema(len(images[0])))


def _mended(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return [_mended(item) for item in value] if isinstance(value, list | tuple) else value
