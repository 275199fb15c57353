"""A `datasets.Dataset`, or any map-style data set of dicts. Its images stay where they are."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np
from PIL import Image
from tqdm import tqdm

from datamodules.errors import BadRecord, DataError, gist
from datamodules.imaging.headers import DAMAGE, UNKNOWN, Picture, size_if_readable
from datamodules.io.failures import UnusableFile, failure, while_away
from datamodules.io.files.archives import read_member
from datamodules.io.limits import check_record_count
from datamodules.io.notices import warn
from datamodules.io.storage import DataPath, Storage
from datamodules.sources.index.building import cached_index_of, index_in_memory
from datamodules.sources.index.mapped import IndexedFile
from datamodules.sources.keys import hash_of
from datamodules.sources.reading import ImageRef, ReadContext, ReadOptions
from datamodules.sources.tables.cells import LIST, OBJECT, PICTURE, PythonCells
from datamodules.sources.tables.names import holds_image
from datamodules.sources.tables.records import records_of
from datamodules.sources.tables.rows import ROWS_AT_ONCE, Rows, rows_of_dicts
from datamodules.sources.wanted import SOURCE_ROW, Wanted

FROZEN_CAPTIONS = (
    "A data set object's captions are read once, at set-up, so random ones stay frozen, and differ "
    "between ranks and between runs. Have __getitem__ give fixed ones, or a list to choose from, "
    "and vary them with prompt_transform."
)
_ROWS_READ_TWICE, _ROWS_WITH_IMAGES = 32, 32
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

    reader = _ObjectReader(cells, options)
    if _is_hugging_face(dataset) and dataset.format["type"] is None:
        indexed = cached_index_of(name, None, dataset._fingerprint, reader.read, options)
    else:  # nothing tells when its content changes, so it is read at every start
        reader.look_for_chance()
        indexed = index_in_memory(ReadContext(name, options, reader.embed), reader.read)
        indexed.info.may_vary = True
    indexed.container = cells
    return indexed


@dataclass
class _ObjectReader:
    cells: "_Cells"
    options: ReadOptions
    has_random_images: bool = False  # then a record's key is its position

    def read(self, context: ReadContext, count: int | None = None) -> Iterator[Rows]:
        context.embed, context.info.unit, context.info.layout = self.embed, "row", "data set"
        rows = self._rows(context, len(self.cells.dataset) if count is None else count)
        first = list(islice(rows, 1))
        has_images = any(
            isinstance(row, Mapping) and PythonCells(row.values()).are(PICTURE, OBJECT, LIST).any()
            for _, row in first
        )
        at_once = _ROWS_WITH_IMAGES if has_images else ROWS_AT_ONCE
        return rows_of_dicts(chain(first, rows), context, at_once)

    def embed(self, value: Any, column: str, row: int, needs_size: bool) -> ImageRef:
        try:
            picture = as_picture(value)
            size = size_if_readable(picture, self.options.limits) if needs_size else UNKNOWN
        except DataError as error:
            raise DataError(f"{self.cells.name}, row {row}: {error}") from None
        path, length = f"{row}/{column}", len(value) if isinstance(value, bytes) else 0
        content: str | bytes = f"{self.cells.name} {path}"
        if not self.has_random_images:
            content = picture if isinstance(picture, bytes) else _content_of(picture)
        return ImageRef(path, row, length, *size, hash_of(content))

    def look_for_chance(self) -> None:
        """Reads the first rows twice, to see whether the object's code draws captions or crops."""

        def first_records() -> list[dict[str, Any]]:
            context = ReadContext(self.cells.name, self.options, self.embed)
            rows = self.read(context, min(_ROWS_READ_TWICE, len(self.cells.dataset)))
            return [row for batch in records_of(rows, context) for row in batch.to_pylist()]

        with suppress(DataError):  # the real reading raises it
            twice = list(zip(first_records(), first_records(), strict=False))
            self.has_random_images = any(a.get("image0") != b.get("image0") for a, b in twice)
            for number in [a["number"] for a, b in twice if a["captions"] != b["captions"]][:1]:
                where = f"{self.cells.name}, row {number}"
                warn(f"{where} has another caption at each reading. {FROZEN_CAPTIONS}")

    def _rows(self, context: ReadContext, count: int) -> Iterator[tuple[int, Any]]:
        """An unreadable row keeps its place if only its image is needed, and loading reports it."""
        options, lost = self.options, list[int]()
        keeps_place = not (options.pairs or options.prompts_only or options.wanted != Wanted())
        row: Mapping[str, Any] = {"img_path": b"", "prompt": ""}
        for number in tqdm(range(count), f"Indexing {context.name}", unit="row", delay=1):
            try:
                row = self.cells.row(number)
            except BadRecord:
                lost += [number] * keeps_place
                context.leave_out("unreadable", [number] * (not keeps_place))
                continue
            while lost:
                yield _lost_row(lost.pop(0), row)
            is_counted = SOURCE_ROW in options.wanted.columns and isinstance(row, Mapping)
            yield number, {SOURCE_ROW: number, **row} if is_counted else row
        yield from (_lost_row(number, row) for number in lost)


def _lost_row(number: int, like: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    image = ImageRef(f"{number}/", number, 0)
    images = {name for name, cell in like.items() if holds_image(cell) or type(cell) is bytes}
    return number, {name: image if name in images else None for name in like}


def _content_of(image: Image.Image) -> bytes:
    """What it is known by. One that was opened from a file is not decoded for this."""
    try:
        file = getattr(image, "filename", "")
        return DataPath.of(os.fsdecode(file)).read() if file else image.tobytes()
    except DAMAGE:  # loading will report it
        return b""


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
    """The data set with its images as bytes, which are decoded faster and more strictly here."""
    if not _is_hugging_face(dataset) or dataset.format["type"] == "custom":
        return dataset
    kind = sys.modules["datasets"].Image
    for column, feature in dataset.features.items():
        if isinstance(feature, kind):
            dataset = dataset.cast_column(column, kind(decode=False))
    return dataset.with_format(None) if dataset.format["type"] else dataset
