"""Lists of files to leave out: one name on each line, in JSON's quotes if it is not plain."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.io.cache.arrays import kept
from datamodules.io.failures import UnusableFile
from datamodules.io.files.text import head, read_text
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath
from datamodules.sources.source import Source

_HEADING = "# Files for exclude=, found by t2i check"


def is_list(path: Path) -> bool:
    return head(DataPath.of(path)).startswith(_HEADING)


def write_list(path: Path, names: Iterable[str]) -> None:
    def plain(name: str) -> bool:
        return name.isprintable() and name == name.strip() and not name.startswith('"')

    lines = (name if plain(name) else json.dumps(name) for name in dict.fromkeys(names))
    path.write_text("".join(line + "\n" for line in (_HEADING, *lines)), encoding="utf-8")


def read_list(path: DataPath) -> list[str]:
    try:
        text = read_text(path, Limits())
    except UnusableFile as error:
        raise DataError(f"Cannot read the exclude list {path}: {error.cause}.") from error
    names = []
    for line in filter(None, map(str.strip, text.replace("\r", "\n").split("\n"))):
        with suppress(ValueError):
            line = json.loads(line) if line.startswith('"') else line
        names.append(line)
    return [name for name in names if name != _HEADING]


def excluded(
    sources: Sequence[Source], names: Sequence[str | Path]
) -> tuple[list[np.ndarray], set[str]]:
    """For each source, the records with a file whose full name is, or ends in, one of `names`.

    Then the names that match none.
    """
    masks, unused = _excluded(sources, {os.fspath(name).removeprefix("./") for name in names})
    # A backslash is part of a name, or else Windows' separator.
    if of_windows := {
        name.replace("\\", "/").removeprefix("./") for name in unused if "\\" in name
    }:
        more, still_unused = _excluded(sources, of_windows)
        masks = list(map(np.logical_or, masks, more))
        unused = {name for name in unused if "\\" not in name} | still_unused
    return masks, unused


def _excluded(sources: Sequence[Source], names: set[str]) -> tuple[list[np.ndarray], set[str]]:
    wanted = sorted(names)
    masks, is_used = [], np.zeros(len(wanted), bool)
    for source in sources:
        found = kept("exclude", source.state, wanted, partial(_matches, source, wanted))
        masks.append(found[: len(source)])
        is_used |= found[len(source) :]
    return masks, set(compress(wanted, ~is_used))


def _matches(source: Source, names: list[str]) -> np.ndarray:
    """For each record, whether it is named; and after those, for each name, whether it is used."""
    listed, found = pa.array(names, pa.string()), np.zeros(len(source) + len(names), bool)
    depths = {name.count("/") for name in names if not name.startswith("/")}
    for files in source.files():
        for column in chain([files], (_endings(files, depth) for depth in depths)):
            numbers = pc.index_in(column, listed)
            found[: len(source)] |= numbers.is_valid().to_numpy()
            found[len(source) :][numbers.drop_null().to_numpy()] = True
    return found


def shortest_names(sources: Sequence[Source], names: Sequence[str]) -> list[str]:
    """Each file by as few of its last parts as tell it from all others, so that it can move."""
    columns = (files.cast(pa.large_string()) for source in sources for files in source.files())
    everything = pa.chunked_array([chunk for files in columns for chunk in files.chunks]).unique()
    short: dict[str, str] = {}
    for depth in range(4):
        own = _endings(pa.array(names, pa.large_string()), depth)
        all_endings = _endings(everything, depth)
        users = Counter(all_endings.filter(pc.is_in(all_endings, own)).to_pylist())
        found = zip(names, own.to_pylist(), strict=True)
        short = {name: ending for name, ending in found if users[ending] == 1} | short
    return [short.get(name, name) for name in names]


def _endings(files: pa.Array | pa.ChunkedArray, folders: int) -> pa.Array | pa.ChunkedArray:
    """Each name's last part, with so many folders before it."""
    return pc.replace_substring_regex(files, f"(?s)^.*[/#]((?:[^/]*/){{{folders}}}[^/]*)$", r"\1")
