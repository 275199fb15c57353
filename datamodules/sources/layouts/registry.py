"""The layouts of single files, in the order in which they are tried."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from datamodules.errors import DataError
from datamodules.io.files.text import head
from datamodules.io.storage import DataPath
from datamodules.sources.discovery.file_kinds import is_image
from datamodules.sources.layouts import (
    arrow,
    delimited,
    journeydb,
    json_document,
    json_lines,
    parquet,
    prompt_lines,
    webdataset,
)
from datamodules.sources.reading import ReadContext, ReadOptions
from datamodules.sources.tables.rows import Rows

_PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"\x28\xb5\x2f\xfd": "zstd"}
_FOLDER_IN_CONFIG = re.compile(
    r"""\b(?:image_dir|image_directory|train_data_dir|folder_path)["']?\s*[=:]\s*["']?([^"'\n]+)"""
)


class FileStart:
    """What a layout is recognised by. Nothing is read until it is asked for."""

    def __init__(self, path: DataPath, options: ReadOptions) -> None:
        self.path, self.options, self.suffix = path, options, path.suffix.lower()

    @cached_property
    def bytes(self) -> bytes:
        return self.path.read(0, 512)

    @cached_property
    def text(self) -> str:
        """Its first 64 KB, without leading blanks. It raises for what is known to be no data."""
        _refuse_other_kinds(self)
        text = head(self.path).lstrip()
        if self.suffix in (".toml", ".yaml", ".yml") and not text.startswith(('{"', "[{")):
            raise _is_a_config(self, text)
        return text


class Layout(NamedTuple):
    name: str  # for messages
    recognises: Callable[[FileStart], bool]
    read: Callable[[DataPath, ReadContext], Iterable[Rows]]
    suffix: str = (
        ""  # by which its files are found in a folder, if `discovery/tables.py` has no rule
    )


LAYOUTS = [
    Layout(
        "WebDataset", lambda f: f.suffix == ".tar" or f.bytes[257:262] == b"ustar", webdataset.read
    ),
    Layout("Parquet", lambda f: f.bytes.startswith(b"PAR1"), parquet.read),
    Layout("Arrow", lambda f: f.bytes.startswith(b"ARROW1") or f.suffix == ".arrow", arrow.read),
    # A new layout goes here. Those below take any text.
    Layout("text", lambda f: prompt_lines.begins(f.text, f.suffix, f.options), prompt_lines.read),
    Layout("JSON", lambda f: json_document.begins(f.text, f.suffix), json_document.read),
    Layout("JourneyDB", lambda f: journeydb.begins(f.text), journeydb.read),
    Layout("JSON Lines", lambda f: f.text.startswith("{") or "json" in f.suffix, json_lines.read),
    Layout("CSV", lambda f: True, delimited.read),
]


def read_file(path: DataPath, context: ReadContext) -> Iterable[Rows]:
    start = FileStart(path, context.options)
    layout = next(layout for layout in LAYOUTS if layout.recognises(start))
    context.info.layout = layout.name
    return layout.read(path, context)


def _refuse_other_kinds(start: FileStart) -> None:
    for magic, kind in _PACKED.items():
        if start.bytes.startswith(magic):
            raise DataError(
                f"{start.path} is a {kind} file, which cannot be read in place. Unpack it, or save "
                "it as CSV if it is a spreadsheet."
            )
    if is_image(start.path.name):
        raise DataError(f"{start.path} is an image. Name its folder, or a manifest that lists it.")


def _is_a_config(start: FileStart, text: str) -> DataError:
    named = [f'"{start.path.parent / name.strip()}"' for name in _FOLDER_IN_CONFIG.findall(text)]
    example = f", as in {start.options.split}=[{', '.join(named)}]" if named else ""
    return DataError(
        f"{start.path} is a trainer's config, not data. Name its image folders{example}. Its other "
        "settings, such as repeats, are not read. A config of this package goes after --data."
    )
