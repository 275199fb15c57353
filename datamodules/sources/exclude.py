"""Lists of files to leave out: one name on each line, in JSON's quotes if it is not plain."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.sources.layouts.text import decode, head
from datamodules.sources.source import Source

log = logging.getLogger(__name__)

_HEADING = "# Files for exclude=, found by t2i check"


def is_list(path: Path) -> bool:
    return head(path).startswith(_HEADING)


def write_list(path: Path, names: Iterable[str]) -> None:
    def plain(name: str) -> bool:
        return name.isprintable() and name == name.strip() and not name.startswith('"')

    lines = (name if plain(name) else json.dumps(name) for name in dict.fromkeys(names))
    path.write_text("".join(line + "\n" for line in (_HEADING, *lines)), encoding="utf-8")


def read_list(path: Path) -> list[str]:
    try:
        text = decode(path.read_bytes(), str(path))
    except OSError as error:
        raise DataError(f"Cannot read the exclude list {path}: {error.strerror}.") from error
    names = []
    for line in filter(None, map(str.strip, text.replace("\r", "\n").split("\n"))):
        with suppress(ValueError):
            line = json.loads(line) if line.startswith('"') else line
        names.append(line)
    return [name for name in names if name != _HEADING]


def excluded(sources: Sequence[Source], names: Sequence[str | Path]) -> list[np.ndarray]:
    """For each source, the records with a file whose full name is, or ends in, one of `names`."""
    wanted = {os.fspath(name).replace("\\", "/").removeprefix("./") for name in names}
    listed, unused = pa.array(sorted(wanted), pa.string()), set(wanted)
    depths = {name.count("/") for name in wanted if not name.startswith("/")}
    masks = []
    for source in sources:
        mask = np.zeros(len(source), bool)
        for files in source.files():
            ends = (f"^.*[/#]((?:[^/]*/){{{depth}}}[^/]*)$" for depth in depths)
            for column in (files, *(pc.replace_substring_regex(files, end, r"\1") for end in ends)):
                found = pc.is_in(column, listed)
                unused -= set(column.filter(found).to_pylist())
                mask |= found.to_numpy()
        masks.append(mask)
    if unused:
        log.warning(
            f"{len(unused)} names in exclude match no record, such as {min(unused)}. "
            "If the data set has moved, write the list again with `t2i check`."
        )
    return masks
