"""Splits that a folder of Hugging Face's names itself, whatever its files are called."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from posixpath import join, normpath
from typing import Any

import yaml

from datamodules.errors import DataError
from datamodules.io.files.text import head, parse_json, read_text
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath
from datamodules.sources.discovery.split_names import TRAIN, split_in, usual_name

_FRONT_MATTER = re.compile(r"---\s*\n(.*?)\n---", re.DOTALL)


def declared_splits(folder: DataPath, files: Collection[str], limits: Limits) -> dict[str, str]:
    """The split of each file that a saved DatasetDict, or a data set card, gives one."""
    if "dataset_dict.json" in files:
        names = _listed_in(folder / "dataset_dict.json", "splits", limits)
        tops = {name: name.partition("/")[0] for name in files}
        return {name: usual_name(top) for name, top in tops.items() if top in names}
    marks: dict[str, str] = {}
    card = None
    if "README.md" in files and head(folder / "README.md").startswith("---"):
        card = _FRONT_MATTER.match(read_text(folder / "README.md", limits))
    if card:
        # A README is free text, and need be no card.
        with suppress(yaml.YAMLError, RecursionError, AttributeError, KeyError, TypeError):
            for split, pattern in _patterns(yaml.safe_load(card[1])["configs"]):
                if not normpath(pattern).startswith(("..", "/")):
                    own = filter(files.__contains__, folder.glob(normpath(pattern)))
                    marks = {n: usual_name(split or split_in(n) or TRAIN) for n in own} | marks
    return marks


def saved_arrow_files(folder: DataPath, files: Collection[str], limits: Limits) -> list[str]:
    """The Arrow files of a folder that `save_to_disk` wrote."""
    if "state.json" not in files or not any(name.endswith(".arrow") for name in files):
        return []
    entries = _listed_in(folder / "state.json", "_data_files", limits)
    names = [str(entry.get("filename")) for entry in entries if isinstance(entry, dict)]
    for name in names:
        if name not in files:
            raise DataError(f"{folder} lacks {name}, which state.json lists. Copy it again.")
    return names


def _listed_in(path: DataPath, key: str, limits: Limits) -> list[Any]:
    content = parse_json(read_text(path, limits), str(path), limits)
    if not isinstance(content, dict) or not isinstance(content.get(key), list):
        raise DataError(f'{path} has no list "{key}". Save the data set again.')
    return content[key]


def _patterns(configs: list[dict[str, Any]]) -> Iterator[tuple[str | None, str]]:
    default = [own for own in configs if own.get("default") or own.get("config_name") == "default"]
    for config in default or configs:
        inside, entries = config.get("data_dir", ""), _as_list(config.get("data_files", []))
        if inside and not entries:  # its splits go by their names, as usual
            yield None, f"{inside}/**"
        for entry in entries:
            split, paths = (
                (TRAIN, entry) if isinstance(entry, str) else (entry["split"], entry["path"])
            )
            yield from ((str(split), join(inside, path)) for path in _as_list(paths))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
