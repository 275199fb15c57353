"""From a path or a glob to the files, or folders of images, that hold one split."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from datamodules.errors import DataError
from datamodules.sources.headers import SUFFIXES
from datamodules.sources.layouts.columns import mentions_images
from datamodules.sources.layouts.text import head
from datamodules.sources.records import Options

log = logging.getLogger(__name__)

_MANIFESTS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_SPLIT = re.compile(r"(?<![a-z])(train|val|eval|dev|test)(?:ing|id|idation)?(?![a-z])")
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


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


def find_data(given: str | os.PathLike[str], options: Options) -> list[Path]:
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


def is_manifest(path: Path, options: Options) -> bool:
    named = path.name.lower().endswith(_MANIFESTS) and path.is_file()
    return named and mentions_images(head(path), options)


def is_held_out(name: str) -> bool:
    """Whether a folder is named for nothing but a split that is not trained on, as val2014 is."""
    return bool(_SPLIT.fullmatch(name.lower().rstrip("0123456789"))) and _split_of(name) != "train"


def _inside(folder: Path, options: Options) -> list[Path]:
    """The files that describe a folder's data, or the folder itself if it is one of images."""
    entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    names = sorted(entry.name for entry in entries)
    if "store.json" in names and "shards" in names:
        raise DataError(f"{folder} is a packed store. Use PackedDataModule (--data {folder}).")
    captioned = {os.path.splitext(name)[0] for name in names if name.lower().endswith(SUFFIXES)}

    def ending(*suffixes: str) -> list[str]:
        return [name for name in names if name.lower().endswith(suffixes)]

    def manifests() -> list[str]:
        own = (name for name in names if os.path.splitext(name)[0] not in captioned)
        found = _of_split([name for name in own if is_manifest(folder / name, options)], options)
        if len(found) > 1:
            raise DataError(
                f"{folder} holds several manifests ({', '.join(found[:5])}). Name the one that you "
                "mean, or take them all with a list or a glob."
            )
        return found

    def matching(pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=folder))

    def metadata(*folders: str) -> list[str]:
        choices = ([os.path.join(each, name) for name in _METADATA] for each in folders)
        found = (next((n for n in own if (folder / n).is_file()), None) for own in choices)
        return list(filter(None, found))

    children = sorted(entry.name for entry in entries if entry.is_dir())
    searches: list[Callable[[], list[str]]] = [
        lambda: metadata(""),
        lambda: matching("annotations/captions_*.json"),
        lambda: ending(".tar"),
        lambda: ending(".parquet"),
        manifests,
        lambda: metadata(*children),
        lambda: matching("*/*.tar") or matching("*/*.parquet"),
    ]
    for search in searches:
        if found := _of_split(search(), options):
            return [folder / name for name in found]
    splits = [name for name in children if _SPLIT.fullmatch(name.lower())]
    # Beside bus/ and car/, train/ is a class.
    others = (folder / name for name in names if name not in splits)
    if "train" in map(_split_of, splits) and not any(map(_holds_images, others)):
        return [
            found
            for name in _of_split(splits, options)
            for found in _inside(folder / name, options)
        ]
    if children == ["data"] and not captioned:  # as in a Hugging Face repository
        return _inside(folder / "data", options)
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
            if options.split == "train" and "train" not in marks.values():
                others = ", ".join([name for name in names if marks[name]][:5])
                log.warning(f"Left out as held-out splits: {others}. To train on them, list them.")
            return chosen
    raise DataError(f"None of {', '.join(names[:5])} is a {options.split} split. Name the file.")


def _split_of(name: str) -> str | None:
    match = _SPLIT.search(name.lower())
    return match and {"eval": "val", "dev": "val"}.get(match[1], match[1])


def _holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(name.lower().endswith(SUFFIXES) for name in walk(folder))
