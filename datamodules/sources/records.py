"""What a layout's reader is given, and the records that it gives back."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from datamodules.errors import DataError
from datamodules.limits import Limits

UNKNOWN = (0, 0)


class NoPairs(DataError):
    """Pairs were asked for, and the data holds single images."""


class Ref(NamedTuple):
    """Where an image is: a file, or with an offset, a named stretch of a container."""

    path: str
    offset: int = -1
    length: int = -1
    size: tuple[int, int] = UNKNOWN


class Record(NamedTuple):
    number: int  # the line or row that it came from
    images: tuple[Ref, ...]  # one; or winner, loser and perhaps a reference
    captions: list[str]
    size: tuple[int, int] = UNKNOWN  # (height, width) of the first image, as the data states it
    label: int = -1


@dataclass(frozen=True)
class Options:
    """The user's settings that bear on reading."""

    pairs: bool = False
    split: str = "train"
    columns: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)


@dataclass
class Facts:
    """What a reader finds out on the way."""

    layout: str = ""
    unit: str = "line"  # what `Record.number` counts; empty if it means nothing to the user
    folders: list[str] = field(default_factory=lambda: ["", "imgs", "images"])  # of the images
    partial: bool = False  # absent images are normal, and are left out
    classes: list[str] = field(default_factory=list)  # what labels count
    rankings: list[int] = field(default_factory=list)  # hashes of those with a row for each image
    repeats: int = 0  # records that are copies of another
    left_out: Counter[str] = field(default_factory=Counter)


@dataclass
class Reading:
    """One file, folder or data set as it is being read."""

    name: str
    options: Options
    embed: Callable[[Any, str, int], Ref]  # keeps an image found in a cell: (value, column, row)
    facts: Facts = field(default_factory=Facts)

    def error(self, number: int, message: str) -> DataError:
        return DataError(f"{self.name}, {self.facts.unit or 'record'} {number}: {message}")

    def single_images(self, layout: str) -> None:
        """Names a layout that cannot hold pairs."""
        self.facts.layout = layout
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


def to_columns(records: list[Record]) -> pa.RecordBatch:
    numbers, images, captions, sizes, labels = zip(*records, strict=True)
    sizes = [size if all(size) else own[0].size for size, own in zip(sizes, images, strict=True)]  # type: ignore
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
