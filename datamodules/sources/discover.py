"""From the value of `train=` or `val=` to a source, with an account of all that was passed over."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from posixpath import dirname

from tqdm import tqdm

from datamodules.errors import DataError
from datamodules.io.cache import cache_folder
from datamodules.io.failures import while_away
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath, versions_of
from datamodules.io.threads import SHARDS_AT_ONCE, map_in_threads
from datamodules.io.urls import is_url
from datamodules.io.versions import readable
from datamodules.sources.account import Account
from datamodules.sources.file_kinds import (
    is_image,
    is_shard,
    leave_out_unread,
    sidecar_stems,
    stem_of,
)
from datamodules.sources.find import Found, find_in
from datamodules.sources.images import ImageSource
from datamodules.sources.index import NoRecords
from datamodules.sources.indexed import IndexedFile
from datamodules.sources.indexing import FileToIndex, index_file, index_folder
from datamodules.sources.layouts import dataset, keyed
from datamodules.sources.layouts.columns import split_column
from datamodules.sources.patterns import expand
from datamodules.sources.records import Folder, ReadOptions
from datamodules.sources.row_splits import leave_out_by_column, leave_out_by_paths
from datamodules.sources.splits import (
    HELD_OUT,
    TRAIN,
    is_only_a_split,
    leave_out_split,
    split_in,
    split_of_folder,
)
from datamodules.sources.table import TableSource


def open_images(data: object, image_root: str | Path | None, options: ReadOptions) -> ImageSource:
    """`data` is a file, a folder, a glob, a map-style data set, or a list of those."""
    root = None if image_root is None else DataPath.of(image_root, options.storage)
    if root is not None and not root.may_be_folder():
        raise DataError(f"image_root {root} is not a folder. Check the path.")
    discovery = _Discovery(options, root)
    return ImageSource(discovery.indexes(data), discovery.account)


def remote_shards(data: object, options: ReadOptions) -> list[FileToIndex]:
    """Those that stay on their server, so that one rank can make their index for all."""
    urls = [given for given in _listed(data) if isinstance(given, str) and is_url(given)]
    items = (item for url in urls for item, _ in _Discovery(options, None).items(url))
    files = (FileToIndex(item, options) for item in items if isinstance(item, DataPath))
    return [file for file in files if file.stays_on_server]


def open_prompts(data: object, options: ReadOptions) -> TableSource:
    """The same, except that a list of strings holds the prompts themselves."""
    if isinstance(data, Sequence) and not isinstance(data, str) and len(data):
        data = [{"prompt": row} if isinstance(row, str) else row for row in data]
    discovery = _Discovery(options, None)
    return TableSource(discovery.indexes(data), discovery.account)


@dataclass
class _Discovery:
    options: ReadOptions
    image_root: DataPath | None
    account: Account = field(default_factory=Account)

    def indexes(self, data: object) -> list[IndexedFile]:
        items = [item for given in _listed(data) for item in self.items(given)]
        empty = DataError(f"{self.options.split}= is an empty list. Name at least one file.")
        indexed: list[tuple[IndexedFile, Found | None]] = []
        self._index_remote_files([item for item, _ in items if isinstance(item, DataPath)])
        for item, found in tqdm(items, "Indexing", unit="file", delay=1, disable=len(items) < 2):
            try:
                indexed.append((self._index(item, found), found))
            except NoRecords as error:
                empty = error
                self.account.add(error.account)
                self.account.leave_out("files with no records", error.name, remedy="Check those.")
        if not indexed:
            raise empty
        if split_column(tuple(self.options.filtered)) is None:  # or the user's filter decides
            leave_out_by_column([own for own, _ in indexed], self.options.split, self.account)
        for found in {id(found): found for _, found in items if found}.values():
            self.account.add(found.account)
            if found.rest:
                self._account_for_rest(found, [own for own, at in indexed if at is found])
        return [own for own, _ in indexed]

    def items(self, given: object) -> Iterator[tuple[object, Found | None]]:
        """What is to be indexed, each with the search of a folder that found it."""
        options = self.options
        if not isinstance(given, str | os.PathLike):
            yield given, None
            return
        if not os.fspath(given):
            raise DataError(f"{options.split}= is an empty path. Name a file, a folder or a glob.")
        paths = expand(given, options.storage)
        held_out = [path.name for path in paths if split_in(path.name) in HELD_OUT]
        if options.split == TRAIN and 0 < len(held_out) < len(paths):
            self.account.note(f"The pattern takes in {held_out[0]}, which seems to be held out.")
        for path in paths:
            if not path.is_folder():
                captioned = keyed.folder_of(path, self.image_root, options)
                yield captioned or path, None
                continue
            found = while_away(
                lambda: find_in(path, options),  # noqa: B023
                options.storage.retry_seconds,
                is_away=lambda: not path.exists(),  # noqa: B023
            )
            yield from ((item, found) for item in found.items)

    def _index_remote_files(self, paths: list[DataPath]) -> None:
        """Several at once, into the cache, where they are then found."""
        paths = [path for path in paths if path.url and is_shard(path.name)]
        if self.options.pairs:  # which tar shards cannot hold
            paths = [path for path in paths if path.suffix != ".tar"]
        versions_of(paths)
        files = [FileToIndex(path, self.options) for path in paths]
        if not (files := [own for own in files if not own.entry.is_dir()]):
            return
        size = sum(max(0, (own.path.version() or [0])[0]) for own in files)
        is_copied = not all(file.stays_on_server for file in files)
        action = f"copied into {cache_folder()}" if is_copied else "read once, for their index"
        notice(
            f"{len(files):,} files of {readable(size)} are {action}.",
            logging.WARNING if is_copied else logging.INFO,
        )
        done = map_in_threads(FileToIndex.index, files, SHARDS_AT_ONCE, waits=True)
        for _ in tqdm(done, "Indexing", len(files), unit="file", delay=1):
            pass

    def _index(self, item: object, found: Found | None) -> IndexedFile:
        options = self.options
        if isinstance(item, Folder) and options.prompts_only:
            raise DataError(f"{item.root} is a folder. Name the file that holds the prompts.")
        if isinstance(item, Folder):
            # Whatever image_root says: the captions are those of the images found here.
            indexed, base = index_folder(item, options), item.root
        elif isinstance(item, DataPath):
            indexed, base = index_file(item, options), self.image_root or item.parent
        else:
            indexed = dataset.open_dataset(item, options)
            base = self.image_root or DataPath.of(".", options.storage)
        if options.prompts_only:
            return indexed
        indexed.find_root(base)
        if found and not found.is_settled and isinstance(item, DataPath):
            leave_out_by_paths(indexed, options.split, self.account)
        return indexed

    def _account_for_rest(self, found: Found, indexes: list[IndexedFile]) -> None:
        """For the files that lie beside manifests or shards."""
        images = list(filter(is_image, found.rest))
        listed = {name for own in indexes for name in own.image_files()} if images else set()
        stems, top = sidecar_stems(images), str(found.top).rstrip("/")
        reason = "images that are in no record"
        remedy = "To train on them, add them to the manifest."
        if self.account.other_splits or any(own.info.account.other_splits for own in indexes):
            reason, remedy = "images that are in no record of this split", ""
        marks = {folder: _plain_split_above(folder) for folder in set(map(dirname, images))}
        for name in dict.fromkeys(found.rest):
            if not is_image(name) and stem_of(name) in stems:
                self.account.leave_out(
                    "files beside images, since the manifest has the captions",
                    name,
                    remedy='To read those instead, pass layout="sidecars".',
                )
            elif not is_image(name):
                leave_out_unread(name, self.account)
            elif f"{top}/{name}" in listed:
                continue
            elif (mark := marks[dirname(name)]) and mark != self.options.split:
                leave_out_split(self.account, mark, name)
            else:
                self.account.leave_out(reason, name, remedy=remedy)


def _plain_split_above(folder: str) -> str:
    return next((split_of_folder(part) for part in folder.split("/") if is_only_a_split(part)), "")


def _listed(data: object) -> Sequence[object]:
    """A plain list names several things, unless it holds dicts: then it is a data set of rows."""
    is_plain_list = isinstance(data, list | tuple) and type(data) in (list, tuple)
    return data if is_plain_list and not (data and isinstance(data[0], dict)) else [data]  # type: ignore[return-value, index]
