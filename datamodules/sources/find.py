"""From a path or a glob to the files, or folders of images, that hold one split."""

import logging
import os
import re
from collections.abc import Callable

from datamodules.errors import DataError
from datamodules.io.storage import DataPath
from datamodules.io.text import head
from datamodules.sources.headers import SUFFIXES
from datamodules.sources.layouts.columns import mentions_images
from datamodules.sources.records import ReadOptions

log = logging.getLogger(__name__)

_MANIFESTS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_SPLIT = re.compile(r"(?<![a-z])(train|val|eval|dev|test)(?:ing|id|idation)?(?![a-z])")
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def find_data(given: str | os.PathLike[str], options: ReadOptions) -> list[DataPath]:
    if not os.fspath(given):
        raise DataError(f"{options.split}= is an empty path. Name a file, a folder or a glob.")
    path = DataPath.of(given, options.storage)
    matches = [path] if path.exists() else _glob(path)
    if not matches:
        raise DataError(f"{path}: no such file or folder, and no match as a glob. Check the path.")
    return [found for m in matches for found in (_inside(m, options) if m.is_folder() else [m])]


def _glob(pattern: DataPath) -> list[DataPath]:
    """Whatever exists of it is a name, not a pattern, even with brackets in it."""
    fixed, rest = pattern.parent, pattern.name
    while not fixed.exists():
        fixed, rest = fixed.parent, f"{fixed.name}/{rest}"
    return [(fixed / match).normalized() for match in fixed.glob(rest)]


def is_manifest(path: DataPath, options: ReadOptions) -> bool:
    named = path.name.lower().endswith(_MANIFESTS) and path.is_file()
    return named and mentions_images(head(path), options)


def is_held_out(name: str) -> bool:
    """Whether a folder is named for nothing but a split that is not trained on, as val2014 is."""
    return bool(_SPLIT.fullmatch(name.lower().rstrip("0123456789"))) and _split_of(name) != "train"


def _inside(folder: DataPath, options: ReadOptions) -> list[DataPath]:
    """The files that describe a folder's data, or the folder itself if it is one of images."""
    files, children = folder.listing()
    names = sorted(files + children)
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

    def metadata(*folders: str) -> list[str]:
        choices = ([os.path.join(each, name) for name in _METADATA] for each in folders)
        found = (next((n for n in own if (folder / n).is_file()), None) for own in choices)
        return list(filter(None, found))

    searches: list[Callable[[], list[str]]] = [
        lambda: metadata(""),
        lambda: folder.glob("annotations/captions_*.json"),
        lambda: ending(".tar"),
        lambda: ending(".parquet"),
        manifests,
        lambda: metadata(*children),
        lambda: folder.glob("*/*.tar") or folder.glob("*/*.parquet"),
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


def _of_split(names: list[str], options: ReadOptions) -> list[str]:
    """Where names tell splits apart, only those of the split that is being read."""
    marks = {name: _split_of(name) for name in names}
    if options.split != "train" and set(marks.values()) == {"train"}:
        log.warning(f"{options.split}= finds only training data ({names[0]}), and uses that.")
    if len(set(marks.values())) < 2:
        return names
    preferences: dict[str, list[tuple[str | None, ...]]] = {
        "train": [("train", None)],
        "val": [("val",), ("test",)],
        "test": [("test",)],
    }
    for wanted in preferences.get(options.split, ()):
        if chosen := [name for name, mark in marks.items() if mark in wanted]:
            if options.split == "train" and "train" not in marks.values():
                others = ", ".join([name for name in names if marks[name]][:5])
                log.warning(f"Left out as held-out splits: {others}. To train on them, list them.")
            return chosen
    raise DataError(f"None of {', '.join(names[:5])} is a {options.split} split. Name the file.")


def _split_of(name: str) -> str | None:
    match = _SPLIT.search(name.lower())
    return match and {"eval": "val", "dev": "val"}.get(match[1], match[1])


def _holds_images(folder: DataPath) -> bool:
    return folder.is_folder() and any(name.lower().endswith(SUFFIXES) for name in folder.walk())
