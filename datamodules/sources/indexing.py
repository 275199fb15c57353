"""Indexes one file or one folder of images, with the reader for its layout."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from datamodules.errors import DataError
from datamodules.io.cache import cached, entry_of
from datamodules.io.failures import while_away
from datamodules.io.indexes import state_of, state_of_many, unbundle
from datamodules.io.storage import DataPath
from datamodules.io.text import head
from datamodules.sources.containers import FileContainer, RemoteShard
from datamodules.sources.embedded import INDEX
from datamodules.sources.file_kinds import is_image
from datamodules.sources.index import IndexRows, NoRecords
from datamodules.sources.indexed import IndexedFile
from datamodules.sources.layouts import (
    arrow,
    delimited,
    folders,
    journeydb,
    json_document,
    json_lines,
    parquet,
    prompt_lines,
    webdataset,
)
from datamodules.sources.records import Folder, ReadContext, ReadOptions

_PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"\x28\xb5\x2f\xfd": "zstd"}
_FOLDER_IN_CONFIG = re.compile(
    r"""\b(?:image_dir|image_directory|train_data_dir|folder_path)["']?\s*[=:]\s*["']?([^"'\n]+)"""
)


@dataclass(frozen=True)
class FileToIndex:
    path: DataPath
    options: ReadOptions

    @property
    def entry(self) -> Path:
        """In the cache, once it is indexed."""
        return entry_of(INDEX, str(self.path), state_of([self.path]), self.options)

    @property
    def stays_on_server(self) -> bool:
        """Whether it is read by ranges, so that its index is all that a node needs of it."""
        remote = self.path.remote
        return self.path.suffix == ".tar" and remote is not None and not remote.goes_whole

    def index(self) -> None:
        with suppress(NoRecords):
            index_file(self.path, self.options)

    def adopt(self, bundle: bytes) -> None:
        """Takes over the entry that another rank has made."""
        fill = partial(unbundle, io.BytesIO(bundle))
        cached(INDEX, str(self.path), state_of([self.path]), self.options, fill)


def index_file(path: DataPath, options: ReadOptions) -> IndexedFile:
    version = path.version()
    indexed = IndexedFile.cached(str(path), path, state_of([path]), partial(_read, path), options)
    if indexed.info.is_read_in_place:
        indexed.container = (
            RemoteShard(path, version) if path.url else FileContainer(path, path, version)
        )
    indexed.index_again = partial(index_file, path, options)
    return indexed


def index_folder(folder: Folder, options: ReadOptions) -> IndexedFile:
    root = folder.root

    def index() -> IndexedFile:
        names = folder.files if root.url else ["", *folder.files]  # for an empty class folder
        state = state_of_many(list(map(folder.path, names))) + folder.keyed
        return IndexedFile.cached(str(root), root, state, partial(folders.read, folder), options)

    indexed = while_away(index, options.storage.retry_seconds, lambda: not root.exists())
    indexed.index_again = partial(index_folder, folder, options)
    return indexed


def _read(path: DataPath, context: ReadContext) -> IndexRows:
    reader = _reader_for(path, context.options)
    yield from reader(path, context)
    if path.remote and reader in (parquet.read, arrow.read):  # all that it held is in the entry
        path.remote.discard_copy()


def _reader_for(
    path: DataPath, options: ReadOptions
) -> Callable[[DataPath, ReadContext], IndexRows]:
    suffix = path.suffix.lower()
    if suffix == ".tar" and path.url:  # it is read only once
        return webdataset.read
    start = path.read(0, 512)
    if start.startswith(b"PAR1"):
        return parquet.read
    if start.startswith(b"ARROW1") or suffix == ".arrow":
        return arrow.read
    for magic, kind in _PACKED.items():
        if start.startswith(magic):
            raise DataError(
                f"{path} is a {kind} file, which cannot be read in place. Unpack it, or save it "
                "as CSV if it is a spreadsheet."
            )
    if start[257:262] == b"ustar" or suffix == ".tar":
        return webdataset.read
    if is_image(path.name):
        raise DataError(f"{path} is an image. Name its folder, or a manifest that lists it.")
    text = head(path).lstrip()
    if suffix in (".toml", ".yaml", ".yml") and not text.startswith(('{"', "[{")):
        raise _is_a_config(path, text, options)
    if options.prompts_only and suffix not in prompt_lines.TABLES and not text.startswith('{"'):
        return prompt_lines.read
    if json_document.begins(text, suffix):
        return json_document.read
    if journeydb.begins(text):
        return journeydb.read
    return json_lines.read if text.startswith("{") or "json" in suffix else delimited.read


def _is_a_config(path: DataPath, text: str, options: ReadOptions) -> DataError:
    named = [f'"{path.parent / name.strip()}"' for name in _FOLDER_IN_CONFIG.findall(text)]
    example = f", as in {options.split}=[{', '.join(named)}]" if named else ""
    return DataError(
        f"{path} is a trainer's config, not data. Name its image folders{example}. Its other "
        "settings, such as repeats, are not read. A config of this package goes after --data."
    )
