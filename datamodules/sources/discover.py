"""From the value of `train=` or `val=` to a source: tells each file's layout, and indexes it."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tqdm import tqdm

from datamodules.errors import DataError
from datamodules.io.cache import state_of
from datamodules.io.failures import while_away
from datamodules.io.storage import DataPath
from datamodules.io.text import head
from datamodules.sources.containers import FileContainer
from datamodules.sources.find import find_data
from datamodules.sources.headers import SUFFIXES
from datamodules.sources.images import ImageSource
from datamodules.sources.index import IndexRows, NoRecords
from datamodules.sources.indexed import IndexedFile
from datamodules.sources.layouts import (
    dataset,
    delimited,
    folders,
    journeydb,
    json_document,
    json_lines,
    parquet,
    prompt_lines,
    webdataset,
)
from datamodules.sources.records import ReadContext, ReadOptions
from datamodules.sources.table import TableSource

log = logging.getLogger(__name__)

_PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"\x28\xb5\x2f\xfd": "zstd"}


def open_images(data: object, image_root: str | Path | None, options: ReadOptions) -> ImageSource:
    """`data` is a file, a folder, a glob, a map-style data set, or a list of those."""
    return ImageSource(_indexes(data, image_root, options))


def open_prompts(data: object, options: ReadOptions) -> TableSource:
    """The same, except that a list of strings holds the prompts themselves."""
    if isinstance(data, Sequence) and not isinstance(data, str) and len(data):
        data = [{"prompt": row} if isinstance(row, str) else row for row in data]
    return TableSource(_indexes(data, None, options))


def _indexes(
    data: object, image_root: str | Path | None, options: ReadOptions
) -> list[IndexedFile]:
    root = None if image_root is None else DataPath.of(image_root, options.storage)
    if root is not None and not root.is_folder():
        raise DataError(f"image_root {root} is not a folder. Check the path.")
    items = [
        found
        for item in _listed(data)
        for found in (find_data(item, options) if isinstance(item, str | os.PathLike) else [item])
    ]
    indexed, empty = [], DataError(f"{options.split}= is an empty list. Name at least one file.")
    for item in tqdm(items, "Indexing", unit="file", delay=1, disable=len(items) < 2):
        try:
            indexed.append(_index(item, root, options))
        except NoRecords as error:
            empty = error
            if len(items) > 1:
                log.warning(error)
    if not indexed:
        raise empty
    return indexed


def index_file(path: DataPath, options: ReadOptions) -> IndexedFile:
    version, reader = path.version(), _reader_for(path, options)
    indexed = IndexedFile.cached(str(path), path, state_of([path]), partial(reader, path), options)
    if reader is webdataset.read:  # read in place
        indexed.container = FileContainer(path, path, version)
    indexed.index_again = partial(index_file, path, options)
    return indexed


def _listed(data: object) -> Sequence[object]:
    """A plain list names several things, unless it holds dicts: then it is a data set of rows."""
    is_plain_list = isinstance(data, list | tuple) and type(data) in (list, tuple)
    return data if is_plain_list and not (data and isinstance(data[0], dict)) else [data]  # type: ignore[return-value, index]


def _index(item: object, root: DataPath | None, options: ReadOptions) -> IndexedFile:
    if not isinstance(item, DataPath):
        indexed, base = (
            dataset.open_dataset(item, options),
            root or DataPath.of(".", options.storage),
        )
    elif item.is_folder() and options.prompts_only:
        raise DataError(f"{item} is a folder. Name the file that holds the prompts.")
    elif item.is_folder():
        indexed = while_away(
            partial(_index_folder, item, options),
            options.storage.retry_seconds,
            is_away=lambda: not item.exists(),
        )
        base = item  # whatever image_root says: the captions are those of the images found here
    else:
        indexed, base = index_file(item, options), root or item.parent
    if not options.prompts_only:
        indexed.find_root(base)
    if repeats := indexed.info.repeats:
        log.warning(f"{item}: folders named REPEATS_NAME add {repeats} repeats of images.")
    return indexed


def _index_folder(folder: DataPath, options: ReadOptions) -> IndexedFile:
    files = list(folder.walk())
    state, read = state_of(folder / f for f in ["", *files]), partial(folders.read, folder, files)
    indexed = IndexedFile.cached(str(folder), folder, state, read, options)
    indexed.index_again = partial(_index_folder, folder, options)
    return indexed


def _reader_for(
    path: DataPath, options: ReadOptions
) -> Callable[[DataPath, ReadContext], IndexRows]:
    start = path.read(0, 512)
    suffix = path.suffix.lower()
    if start.startswith(b"PAR1"):
        return parquet.read
    for magic, kind in _PACKED.items():
        if start.startswith(magic):
            raise DataError(
                f"{path} is a {kind} file, which cannot be read in place. Unpack it, or save it "
                "as CSV if it is a spreadsheet."
            )
    if start[257:262] == b"ustar" or suffix == ".tar":
        return webdataset.read
    if suffix in SUFFIXES:
        raise DataError(f"{path} is an image. Name its folder, or a manifest that lists it.")
    text = head(path).lstrip()
    if options.prompts_only and suffix not in prompt_lines.TABLES and not text.startswith('{"'):
        return prompt_lines.read
    if json_document.begins(text, suffix):
        return json_document.read
    if journeydb.begins(text):
        return journeydb.read
    return json_lines.read if text.startswith("{") or "json" in suffix else delimited.read
