"""Folders of images: with sidecar captions and kohya's repeats, or one folder for each class."""

import os
import re
from pathlib import Path

from datamodules.errors import DataError
from datamodules.sources.headers import SUFFIXES
from datamodules.sources.index import Records
from datamodules.sources.layouts.text import decode
from datamodules.sources.records import Reading, Record, Ref

# No leading zero and at most three digits: 001_cat is a class, and 2024_trip a date.
_REPEATS = re.compile(r"([1-9]\d{0,2})_(.+)")


def read(root: Path, files: list[str], reading: Reading) -> Records:
    reading.facts.unit, reading.facts.folders = "", [""]
    images = [name for name in files if name.lower().endswith(SUFFIXES)]
    if not images:
        raise DataError(
            f"{root} holds no images, manifest, Parquet files or tar shards. Check the path."
        )
    sidecars: dict[str, str] = {}
    for suffix in (".txt", ".caption"):  # as in kohya, .caption wins
        sidecars |= {_stem(name): name for name in files if name.lower().endswith(suffix)}
    captions = {name: sidecars.get(_stem(name)) or sidecars.get(name) for name in images}
    groups = {name.partition("/")[0] if "/" in name else root.name for name in images}
    if any(captions.values()) or _is_kohya(root, groups):
        return _captioned(root, captions, reading)
    if loose := [name for name in images if "/" not in name]:
        raise DataError(
            f"{root}: found images but no captions. Put {_stem(loose[0])}.txt beside {loose[0]}, "
            "add a metadata.csv with file_name and text, or move each image into a class folder."
        )
    return _classes(images, reading)


def _is_kohya(root: Path, groups: set[str]) -> bool:
    matches = [_REPEATS.fullmatch(group) for group in groups]
    numbers = sorted(int(match[1]) for match in matches if match)
    if len(numbers) == len(groups) > 2 and numbers == list(range(1, len(groups) + 1)):
        raise DataError(
            f"{root}: the numbers in {', '.join(sorted(groups)[:3])} could be kohya's repeats or "
            "class numbers. For classes, start them with a zero; for repeats, add a caption file."
        )
    return all(matches)


def _captioned(root: Path, captions: dict[str, str | None], reading: Reading) -> Records:
    reading.single_images("sidecar captions")
    limits = reading.options.limits
    for number, (name, sidecar) in enumerate(captions.items()):
        folders = reversed((root.name, *name.split("/")[:-1]))
        match = next(filter(None, map(_REPEATS.fullmatch, folders)), None)
        repeats, caption = (int(match[1]), match[2]) if match else (1, None)
        if sidecar:
            path = root / sidecar
            try:
                if path.stat().st_size > limits.line_bytes:
                    raise DataError(f"{path}: its size in bytes is {limits.exceeded('line_bytes')}")
                caption = decode(path.read_bytes(), str(path)).replace("\r\n", "\n").strip()
            except OSError as error:
                raise DataError(f"Cannot read the caption {path}: {error.strerror}.") from error
        if caption is None:
            reading.facts.left_out["without a caption"] += 1
        else:
            reading.facts.repeats += repeats - 1
            yield from [Record(number, (Ref(name),), [caption])] * repeats


def _classes(images: list[str], reading: Reading) -> Records:
    reading.single_images("class folders")
    folders = (entry.name for entry in os.scandir(reading.name) if entry.is_dir())
    names = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
    reading.facts.classes = names
    labels = {name: label for label, name in enumerate(names)}
    for number, name in enumerate(images):
        folder = name.partition("/")[0]
        yield Record(number, (Ref(name),), [folder], label=labels[folder])


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]
