"""From the value of `train=` or `val=` to a source: finds files, and tells their layout."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from datamodules.errors import DataError
from datamodules.sources.cache import stamp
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
from datamodules.sources.layouts.columns import mentions_images
from datamodules.sources.layouts.text import head
from datamodules.sources.part import Part
from datamodules.sources.records import Options, Reading

log = logging.getLogger(__name__)

_MANIFESTS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_SPLIT = re.compile(r"(?<![a-z])(train|val|eval|dev|test)(?:ing|id|idation)?(?![a-z])")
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
        for found in (_expand(item, options) if isinstance(item, str | os.PathLike) else [item])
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


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def open_part(item: Any, root: Path | None, options: Options) -> Part:
    if not isinstance(item, Path):
        part, base = dataset.open_dataset(item, options), Path.cwd()
    elif item.is_dir():
        files = list(walk(item))
        read = partial(folders.read, item, files)
        part, base = (
            Part.cached(str(item), stamp(item / f for f in ["", *files]), read, options),
            item,
        )
    else:
        part, base = index_file(item, options), item.parent
    part.find_root(root or base)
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


def walk(folder: Path) -> Iterator[str]:
    """The relative paths of the files below `folder` that are not hidden, in sorted order."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}.") from error

    for parent, children, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent).resolve()
        children[:] = sorted(
            child
            for child in children
            if not child.startswith((".", "__MACOSX"))
            and not here.is_relative_to((here / child).resolve())  # a link back up
        )
        prefix = "" if parent == str(folder) else Path(parent).relative_to(folder).as_posix() + "/"
        yield from (prefix + name for name in sorted(files) if not name.startswith("."))


def _expand(given: str | os.PathLike[str], options: Options) -> list[Path]:
    if not os.fspath(given):
        raise DataError(f"{options.split}= is an empty path. Name a file, a folder or a glob.")
    path = absolute(given)
    matches = [path]
    if not path.exists():
        # Whatever exists is a name, not a pattern, even with brackets in it.
        fixed = next(parent for parent in path.parents if parent.exists())
        pattern = str(path.relative_to(fixed))
        matches = [fixed / m for m in sorted(glob.glob(pattern, root_dir=fixed, recursive=True))]
    if not matches:
        raise DataError(f"{path}: no such file or folder, and no match as a glob. Check the path.")
    return [found for m in matches for found in (_inside(m, options) if m.is_dir() else [m])]


def _inside(folder: Path, options: Options) -> list[Path]:
    """The files that describe a folder's data, or the folder itself if it is one of images."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    if "store.json" in names and "shards" in names:
        raise DataError(f"{folder} is a packed store. Use PackedDataModule (--data {folder}).")
    captioned = {os.path.splitext(name)[0] for name in names if name.lower().endswith(SUFFIXES)}

    def ending(*suffixes: str) -> list[str]:
        return [name for name in names if name.lower().endswith(suffixes)]

    def manifests() -> list[str]:
        own = (n for n in ending(*_MANIFESTS) if os.path.splitext(n)[0] not in captioned)
        found = _of_split([n for n in own if mentions_images(head(folder / n), options)], options)
        if len(found) > 1:
            raise DataError(
                f"{folder} holds several manifests ({', '.join(found[:5])}). Name the one that you "
                "mean, or take them all with a list or a glob."
            )
        return found

    def matching(pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=folder))

    searches: list[Callable[[], list[str]]] = [
        lambda: [n for n in names if re.fullmatch(r"metadata\.(jsonl|csv|parquet)", n)][:1],
        lambda: matching("annotations/captions_*.json"),
        lambda: ending(".tar"),
        lambda: ending(".parquet"),
        manifests,
        lambda: matching("*/metadata.jsonl") + matching("*/metadata.csv"),
        lambda: matching("*/*.tar") or matching("*/*.parquet"),
    ]
    for search in searches:
        if found := _of_split(search(), options):
            return [folder / name for name in found]
    splits = [name for name in names if _SPLIT.fullmatch(name.lower()) and (folder / name).is_dir()]
    # Beside bus/ and car/, train/ is a class.
    others = (folder / name for name in names if name not in splits)
    if "train" in map(_split_of, splits) and not any(map(_holds_images, others)):
        return [
            found
            for name in _of_split(splits, options)
            for found in _inside(folder / name, options)
        ]
    return [folder]


def _of_split(names: list[str], options: Options) -> list[str]:
    """Where names tell splits apart, only those of the split that is being read."""
    marks = {name: _split_of(name) for name in names}
    if options.split == "val" and set(marks.values()) == {"train"}:
        log.warning(f"val= finds only training data ({names[0]}), and validates on that.")
    if len(set(marks.values())) < 2:
        return names
    for wanted in [("train", None)] if options.split == "train" else [("val",), ("test",)]:
        if chosen := [name for name, mark in marks.items() if mark in wanted]:
            return chosen
    raise DataError(f"None of {', '.join(names[:5])} is a {options.split} split. Name the file.")


def _split_of(name: str) -> str | None:
    match = _SPLIT.search(name.lower())
    return match and {"eval": "val", "dev": "val"}.get(match[1], match[1])


def _holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(name.lower().endswith(SUFFIXES) for name in walk(folder))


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
