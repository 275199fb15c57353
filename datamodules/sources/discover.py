"""From the value of `train=` or `val=` to a source: tells each file's layout, and indexes it."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from datamodules.errors import DataError
from datamodules.sources.cache import stamp
from datamodules.sources.find import absolute, find_data, walk
from datamodules.sources.headers import SUFFIXES
from datamodules.sources.images import ImageSource
from datamodules.sources.index import NoRecords, Records
from datamodules.sources.layouts import (
    dataset,
    delimited,
    folders,
    journeydb,
    json_document,
    json_lines,
    parquet,
    webdataset,
)
from datamodules.sources.layouts.text import head
from datamodules.sources.part import Part
from datamodules.sources.records import Options, Reading

log = logging.getLogger(__name__)

_PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"\x28\xb5\x2f\xfd": "zstd"}


def open_images(data: Any, image_root: str | Path | None, options: Options) -> ImageSource:
    """`data` is a file, a folder, a glob, a map-style data set, or a list of those."""
    root = None if image_root is None else absolute(image_root)
    if root is not None and not root.is_dir():
        raise DataError(f"image_root {root} is not a folder. Check the path.")
    listed = type(data) in (list, tuple) and not (data and isinstance(data[0], dict))
    items = [
        found
        for item in (data if listed else [data])
        for found in (find_data(item, options) if isinstance(item, str | os.PathLike) else [item])
    ]
    parts, empty = [], DataError(f"{options.split}= is an empty list. Name at least one file.")
    for item in tqdm(items, "Indexing", unit="file", delay=1, disable=len(items) < 2):
        try:
            parts.append(open_part(item, root, options))
        except NoRecords as error:
            empty = error
            if len(items) > 1:
                log.warning(error)
    if not parts:
        raise empty
    return ImageSource(parts)


def open_part(item: Any, root: Path | None, options: Options) -> Part:
    if not isinstance(item, Path):
        part, base = dataset.open_dataset(item, options), root or Path.cwd()
    elif item.is_dir():
        files = list(walk(item))
        read = partial(folders.read, item, files)
        part = Part.cached(str(item), stamp(item / f for f in ["", *files]), read, options)
        base = item  # whatever image_root says: the captions are those of the images found here
    else:
        part, base = index_file(item, options), root or item.parent
    part.find_root(base)
    if part.facts.repeats:
        log.warning(
            f"{item}: folders named REPEATS_NAME add {part.facts.repeats} repeats of images."
        )
    return part


def index_file(path: Path, options: Options) -> Part:
    reader = _reader_for(path)
    part = Part.cached(str(path), stamp([path]), partial(reader, path), options)
    if reader is webdataset.read:  # read in place
        part.container = path
    return part


def _reader_for(path: Path) -> Callable[[Path, Reading], Records]:
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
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
    if json_document.begins(text, suffix):
        return json_document.read
    if journeydb.begins(text):
        return journeydb.read
    return json_lines.read if text.startswith("{") or "json" in suffix else delimited.read
