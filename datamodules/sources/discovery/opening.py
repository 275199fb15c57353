"""From the value of `train=` or `val=` to a source, with an account of all that was passed over."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tqdm import tqdm

from datamodules.errors import DataError
from datamodules.io.failures import while_away
from datamodules.io.limits import check_record_count
from datamodules.io.storage import DataPath, versions_of
from datamodules.io.threads import SHARDS_AT_ONCE, map_in_threads
from datamodules.io.urls import is_url
from datamodules.sources.account import Account
from datamodules.sources.discovery.file_kinds import (
    MANIFEST_SUFFIXES,
    SHARD_SUFFIXES,
    is_shard,
)
from datamodules.sources.discovery.folder_search import Found, find_in
from datamodules.sources.discovery.leftovers import account_for_leftovers, refuse_mirrored_targets
from datamodules.sources.discovery.patterns import expand
from datamodules.sources.discovery.split_names import (
    HELD_OUT,
    TRAIN,
    split_in,
)
from datamodules.sources.discovery.split_rules import leave_out_other_rows
from datamodules.sources.images import ImageSource
from datamodules.sources.index.building import FileToIndex, index_file, index_folder
from datamodules.sources.index.first_reading import announce
from datamodules.sources.index.locating import locate_images
from datamodules.sources.index.mapped import IndexedFile
from datamodules.sources.index.writing import NoRecords
from datamodules.sources.layouts import dataset
from datamodules.sources.layouts.folders import keyed
from datamodules.sources.reading import Folder, ReadOptions
from datamodules.sources.table import TableSource


def open_images(data: object, image_root: str | Path | None, options: ReadOptions) -> ImageSource:
    """`data` is a file, a folder, a glob, a map-style data set, or a list of those."""
    root = None if image_root is None else DataPath.of(image_root, options.storage)
    if root is not None and not root.may_be_folder():
        raise DataError(f"image_root {root} is not a folder. Check the path.")
    discovery = _Discovery(options, root)
    return ImageSource(discovery.indexes(data), discovery.account)


def shards_to_share(data: object, options: ReadOptions) -> list[FileToIndex]:
    """The shards whose index one rank can make for all."""
    paths = [os.fspath(own) for own in _listed(data) if isinstance(own, str | os.PathLike)]
    paths = [own for own in paths if is_url(own) or options.storage.index_dir is not None]
    searches = (found for path in paths for found in _Discovery(options, None).search(path))
    items = (item for found in searches for item in found.items)
    files = (FileToIndex(item, options) for item in items if isinstance(item, DataPath))
    return [file for file in files if file.can_be_passed_on]


def open_prompts(data: object, options: ReadOptions) -> TableSource:
    """A list of strings holds the prompts themselves, unless all of them name files."""
    if isinstance(data, Sequence) and not isinstance(data, str) and len(data):
        files = [row for row in data if _names_a_file(row, options)]
        if 0 < len(files) < len(data):
            raise DataError(
                f'prompts holds both prompts and files, such as "{files[0]}". Give one kind.'
            )
        data = files or [{"prompt": row} if isinstance(row, str) else row for row in data]
    discovery = _Discovery(options, None)
    return TableSource(discovery.indexes(data), discovery.account)


def _names_a_file(row: object, options: ReadOptions) -> bool:
    if isinstance(row, str) and row.lower().endswith((*MANIFEST_SUFFIXES, *SHARD_SUFFIXES)):
        return " " not in row or DataPath.of(row, options.storage).is_file()
    return isinstance(row, os.PathLike)


@dataclass
class _Discovery:
    options: ReadOptions
    image_root: DataPath | None
    account: Account = field(default_factory=Account)

    def indexes(self, data: object) -> list[IndexedFile]:
        items: list[tuple[object, Found | None]] = []
        for given in _listed(data):
            if isinstance(given, str | os.PathLike):
                items += [(item, found) for found in self.search(given) for item in found.items]
            else:
                items.append((given, None))
        self._index_remote_files([item for item, _ in items if isinstance(item, DataPath)])

        empty = DataError(f"{self.options.split}= is an empty list. Name at least one file.")
        indexes: list[IndexedFile] = []
        by_search: dict[Found, list[IndexedFile]] = {found: [] for _, found in items if found}
        unsettled, records = [], 0
        for item, found in tqdm(items, "Indexing", unit="file", delay=1, disable=len(items) < 2):
            try:
                indexes.append(indexed := self._index(item))
            except NoRecords as error:
                empty = error
                self.account.add(error.account)
                self.account.leave_out("files with no records", error.name, remedy="Check those.")
                continue
            check_record_count(f"{self.options.split}=", records := records + len(indexed))
            if found:
                by_search[found].append(indexed)
                unsettled += [indexed] * (isinstance(item, DataPath) and not found.is_settled)
        if not indexes:
            raise empty

        leave_out_other_rows(
            indexes, unsettled * (not self.options.prompts_only), self.options, self.account
        )
        for found, inside in by_search.items():
            self.account.add(found.account)
            if self.options.layout is None:
                folders = [indexed for indexed in inside if indexed.info.why_unused]
                refuse_mirrored_targets(folders, self.options, self.account)
            account_for_leftovers(found, inside, self.options.split, self.account)
        return indexes

    def search(self, given: str | os.PathLike[str]) -> Iterator[Found]:
        """What is to be indexed of each file or folder that the user has named."""
        options = self.options
        if not os.fspath(given):
            raise DataError(f"{options.split}= is an empty path. Name a file, a folder or a glob.")
        paths = expand(given, options.storage)
        held_out = [path.name for path in paths if split_in(path.name) in HELD_OUT]
        if options.split == TRAIN and 0 < len(held_out) < len(paths):
            self.account.note(f"The pattern takes in {held_out[0]}, which seems to be held out.")
        for path in paths:
            if path.is_folder():
                search, seconds = partial(find_in, path, options), options.storage.retry_seconds
                yield while_away(search, seconds, is_away=partial(_is_gone, path))
            elif folder := keyed.folder_of(path, self.image_root, options):
                yield Found(folder.root, [folder], is_settled=True)
            else:
                yield Found(path, [path], is_settled=True)

    def _index_remote_files(self, paths: list[DataPath]) -> None:
        """Several at once, into the cache, where they are then found."""
        paths = [path for path in paths if is_shard(path.name)]
        if self.options.pairs:  # which tar shards cannot hold
            paths = [path for path in paths if path.suffix != ".tar"]
        versions_of(paths)
        announce(files := [FileToIndex(path, self.options) for path in paths])
        files = [own for own in files if own.path.threads and not own.entry.is_dir()]
        done = map_in_threads(FileToIndex.index, files, SHARDS_AT_ONCE, waits=True)
        for _ in tqdm(done, "Indexing", len(files), unit="file", delay=1):
            pass

    def _index(self, item: object) -> IndexedFile:
        options = self.options
        if isinstance(item, Folder) and options.prompts_only:
            raise DataError(f"{item.root} is a folder. Name the file that holds the prompts.")
        if isinstance(item, Folder):
            # Whatever image_root says: the captions are those of the images found here.
            indexed, base = index_folder(item, options), item.root
            indexed.place = item.place
        elif isinstance(item, DataPath):
            indexed, base = index_file(item, options), self.image_root or item.parent
        else:
            indexed = dataset.open_dataset(item, options)
            base = self.image_root or DataPath.of(".", options.storage)
        if not options.prompts_only:
            locate_images(indexed, base)
        return indexed


def _is_gone(path: DataPath) -> bool:
    return not path.exists()


def _listed(data: object) -> Sequence[object]:
    """A plain list names several things, unless it holds dicts: then it is a data set of rows."""
    is_plain_list = isinstance(data, list | tuple) and type(data) in (list, tuple)
    return data if is_plain_list and not (data and isinstance(data[0], dict)) else [data]  # type: ignore[return-value, index]
