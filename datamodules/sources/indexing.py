"""Indexes one file or one folder of images, with the reader for its layout."""

import re
from collections.abc import Callable
from functools import partial

from datamodules.errors import DataError
from datamodules.io.cache import state_of
from datamodules.io.failures import while_away
from datamodules.io.storage import DataPath
from datamodules.io.text import head
from datamodules.sources.containers import FileContainer
from datamodules.sources.file_kinds import is_image
from datamodules.sources.index import IndexRows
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


def index_file(path: DataPath, options: ReadOptions) -> IndexedFile:
    version = path.version()
    indexed = IndexedFile.cached(str(path), path, state_of([path]), partial(_read, path), options)
    if indexed.info.is_read_in_place:
        indexed.container = FileContainer(path, path, version)
    indexed.index_again = partial(index_file, path, options)
    return indexed


def index_folder(folder: Folder, options: ReadOptions) -> IndexedFile:
    root = folder.root

    def index() -> IndexedFile:
        state = state_of(folder.path(name) for name in ["", *folder.files]) + folder.keyed
        return IndexedFile.cached(str(root), root, state, partial(folders.read, folder), options)

    indexed = while_away(index, options.storage.retry_seconds, lambda: not root.exists())
    indexed.index_again = partial(index_folder, folder, options)
    return indexed


def _read(path: DataPath, context: ReadContext) -> IndexRows:
    return _reader_for(path, context.options)(path, context)


def _reader_for(
    path: DataPath, options: ReadOptions
) -> Callable[[DataPath, ReadContext], IndexRows]:
    start = path.read(0, 512)
    suffix = path.suffix.lower()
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
