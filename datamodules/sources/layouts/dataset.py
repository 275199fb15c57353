"""A `datasets.Dataset`, or any map-style data set of dicts. Its images stay where they are."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from PIL import Image
from tqdm import tqdm

from datamodules.errors import BadRecord, DataError, gist
from datamodules.io.archives import read_member
from datamodules.io.failures import UnusableFile, failure, while_away
from datamodules.io.limits import check_record_count
from datamodules.io.notices import warn
from datamodules.io.storage import DataPath, Storage
from datamodules.sources.fields import SINGLE
from datamodules.sources.headers import Picture, size_if_readable
from datamodules.sources.index import IndexRows
from datamodules.sources.indexed import IndexedFile
from datamodules.sources.layouts.rows import RowReader
from datamodules.sources.records import UNKNOWN, ImageRef, IndexRow, ReadContext, ReadOptions
from datamodules.sources.wanted import Wanted

FROZEN_CAPTIONS = (
    "A data set object's captions are read once, at set-up, so random ones stay frozen, and differ "
    "between ranks and between runs. Have __getitem__ give fixed ones, or a list to choose from, "
    "and vary them with prompt_transform."
)
_ROWS_READ_TWICE = 32
_IN_ZIP = re.compile(r"zip://(.+?)::(?:file://)?(.+)", re.DOTALL)


class MapStyle(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Mapping[str, Any]: ...


def open_dataset(dataset: Any, options: ReadOptions) -> IndexedFile:
    name = f"the {options.split} {type(dataset).__name__}"
    if "pandas" in sys.modules and isinstance(dataset, sys.modules["pandas"].DataFrame):
        dataset = _FrameRows({name: column.tolist() for name, column in dataset.items()})
    sized = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not sized or isinstance(dataset, Mapping):
        raise DataError(
            f"{options.split}= must be a path, a glob, a map-style data set or a list of those; "
            f"got a {type(dataset).__name__}. Pick one split of a DatasetDict, and batch a stream "
            "with bucket_stream."
        )
    check_record_count(name, len(dataset))
    dataset = _undecoded(dataset)
    cells = _Cells(dataset, name, options.storage, options.limits.image_bytes)

    def embed(value: Any, column: str, row: int, needs_size: bool) -> ImageRef:
        try:
            picture = as_picture(value)
            size = size_if_readable(picture, options.limits) if needs_size else UNKNOWN
        except DataError as error:
            raise DataError(f"{name}, row {row}: {error}") from None
        return ImageRef(f"{row}/{column}", row, len(value) if isinstance(value, bytes) else 0, size)

    def read(context: ReadContext) -> IndexRows:
        context.embed, context.info.unit = embed, "row"
        reader = RowReader(context, "data set")
        for row in tqdm(range(len(dataset)), f"Indexing {name}", unit="row", delay=1):
            try:
                values = cells.row(row)
            except BadRecord:
                reader.rows_read += 1
                if options.pairs or options.prompts_only or context.options.wanted != Wanted():
                    context.leave_out("unreadable", row)
                else:  # it keeps its place, and loading reports it
                    lost = ImageRef(f"{row}/", row, 0)
                    others = (lost,) * len(context.info.extra_images)
                    context.declare_images(row, SINGLE, *context.info.extra_images)
                    yield IndexRow(row, (lost,), [""], extra_images=others)
                continue
            records = reader.read(row, values)
            if len(first_captions) < _ROWS_READ_TWICE:
                first_captions[row] = [record.captions for record in records]
            yield from records
        yield from reader.finish()

    first_captions: dict[int, list[list[str]]] = {}
    if _is_hugging_face(dataset) and dataset.format["type"] is None:
        indexed = IndexedFile.cached(name, None, dataset._fingerprint, read, options)
    else:  # nothing tells when its content changes, so it is read at every start
        indexed = IndexedFile.in_memory(ReadContext(name, options, embed), read)
        indexed.info.may_vary = True
        _warn_if_random(cells, first_captions, ReadContext(name, options, embed))
    indexed.container = cells
    return indexed


def _warn_if_random(
    cells: "_Cells", captions: dict[int, list[list[str]]], context: ReadContext
) -> None:
    reader, context.info.unit = RowReader(context, "data set"), "row"
    for row, earlier in captions.items():
        with suppress(BadRecord):
            if [record.captions for record in reader.read(row, cells.row(row))] != earlier:
                warn(f"{context.where(row)} has another caption at each reading. {FROZEN_CAPTIONS}")
                return


@dataclass
class _FrameRows:
    """A pandas DataFrame's rows, by position whatever its index."""

    columns: dict[str, list[Any]]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: _from_pandas(cells[index]) for name, cells in self.columns.items()}


def _from_pandas(cell: Any) -> Any:
    if isinstance(cell, np.ndarray):
        return cell if cell.dtype == np.uint8 and cell.ndim > 1 else cell.tolist()
    return None if sys.modules["pandas"].isna(cell) is True else cell


@dataclass
class _Cells:
    dataset: MapStyle
    name: str
    storage: Storage
    most: int  # bytes in an image
    _witnesses: list[int] = field(default_factory=list)  # rows that could be read

    def row(self, number: int) -> Mapping[str, Any]:
        seconds = self.storage.retry_seconds
        try:
            values = while_away(lambda: self._unzipped(self._get(number)), seconds, self._is_away)
        except UnusableFile as error:
            raise BadRecord(f"cannot be read ({error.cause}). Mend that, or exclude it.") from error
        if len(self._witnesses) < 8 and number not in self._witnesses:
            self._witnesses.append(number)
        return values

    def _get(self, number: int) -> Mapping[str, Any]:
        try:
            return self.dataset[number]
        except OSError as error:  # anything else is a fault in the data set's code
            if error.errno or isinstance(error, ConnectionError | TimeoutError):
                raise failure(f"read row {number} of {self.name}", error) from error
            cause = gist(error)  # as a rule, Pillow's on a damaged image
            raise UnusableFile(
                f"Cannot read row {number} of {self.name}: {cause}.", cause
            ) from error

    def _unzipped(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """`datasets` leaves the images of a zip file in it, and gives paths into it."""
        found = {}
        for column, cell in values.items() if isinstance(values, Mapping) else ():
            is_path = isinstance(cell, Mapping) and cell.get("bytes") is None
            if is_path and (match := _IN_ZIP.fullmatch(str(cell.get("path")))):
                archive = DataPath.of(match[2], self.storage)
                found[column] = {"bytes": read_member(archive, match[1], self.most), "path": None}
        return {**values, **found} if found else values

    def _is_away(self) -> bool:
        for number in self._witnesses:
            with suppress(UnusableFile):
                self._unzipped(self._get(number))
                return False
        return bool(self._witnesses)

    def read(self, ref: ImageRef) -> Picture:
        values, column = self.row(ref.offset), ref.path.partition("/")[2]
        if not column:
            raise BadRecord("could not be read at set-up. Start again if that is mended.")
        if column in values:
            return as_picture(values[column])
        column, _, item = column.rpartition("/")
        return as_picture(values[column][int(item)])


def as_picture(value: Any) -> Picture:
    if isinstance(value, Mapping):
        value = value.get("bytes")
    if isinstance(value, Image.Image):
        return value
    if isinstance(value, bytes | bytearray | memoryview | None):
        return bytes(value or b"")
    array = np.asarray(value)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or array.ndim not in (2, 3) or array.shape[2:] > (4,):
        raise DataError(
            "an image must be encoded bytes, a Pillow image or a uint8 array; "
            f"got {type(value).__name__} of {array.dtype} {array.shape}. Remove any transform."
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _is_hugging_face(dataset: Any) -> bool:
    return "datasets" in sys.modules and isinstance(
        dataset, getattr(sys.modules["datasets"], "Dataset", ())
    )


def _undecoded(dataset: Any) -> Any:
    """The same rows with images as bytes, which are decoded faster and more strictly here."""
    if not _is_hugging_face(dataset) or dataset.format["type"] == "custom":
        return dataset
    kind = sys.modules["datasets"].Image
    for column, feature in dataset.features.items():
        if isinstance(feature, kind):
            dataset = dataset.cast_column(column, kind(decode=False))
    return dataset.with_format(None) if dataset.format["type"] else dataset
