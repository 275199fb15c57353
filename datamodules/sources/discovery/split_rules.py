"""The rules that say which split a file or a record is of. Each only gives marks.

`folder_search.py` tries the rules for files, and `leave_out_other_rows` those for records. Both
then ask `chosen_splits` which marks to read.
"""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from posixpath import basename, dirname
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.io.cache.arrays import shared
from datamodules.io.storage import DataPath
from datamodules.sources.account import EXAMPLES, Account
from datamodules.sources.discovery.data_cards import declared_splits
from datamodules.sources.discovery.file_kinds import (
    CAPTION_SUFFIXES,
    MANIFEST_SUFFIXES,
    SHARD_SUFFIXES,
    is_harmless,
    is_image,
    is_shard,
    stem_of,
)
from datamodules.sources.discovery.split_names import (
    TRAIN,
    UNMARKED,
    chosen_splits,
    is_only_a_split,
    leave_out_split,
    split_folders,
    split_in,
    split_of_folder,
    splits_of_images,
    splits_of_tables,
)
from datamodules.sources.discovery.tables import (
    METADATA,
    ending_in,
    is_data,
    tables_below,
    tables_in,
    top_folders,
)
from datamodules.sources.index.mapped import IndexedFile
from datamodules.sources.reading import ReadOptions
from datamodules.sources.tables.rows import find_name


@dataclass
class Place:
    """A folder that is searched, with the files below it that are still in question."""

    folder: DataPath
    files: list[str]
    options: ReadOptions

    @cached_property
    def tables(self) -> list[str]:
        """The tables that lie in the folder itself, and in no sub-folder."""
        return tables_in(self.folder, self.files, self.options)


class Marks(NamedTuple):
    of_files: dict[str, str]  # a file with no entry is of every split
    names: dict[str, str]  # the marks again, by what a user would name to read that data
    tables: Sequence[str] = ()  # that hold the records, if the rule knows
    folders: Sequence[str] = ()  # one for each split, to go on searching in


def by_declaration(place: Place) -> Marks | None:
    """A data set card, or a saved DatasetDict."""
    declared = declared_splits(place.folder, set(place.files), place.options.limits)
    if not any(map(is_data, declared)):
        return None
    data = [name for name in place.files if is_data(name) and basename(name) not in METADATA]
    marks = dict.fromkeys(data, UNMARKED) | declared
    named = sorted(name for name in data if name in declared)
    are_shards = all(name.endswith((".tar", ".parquet")) for name in named)
    return Marks(marks, marks, named if are_shards else ())


def by_names_of_tables(place: Place) -> Marks | None:
    """Splits by names such as train-0.parquet. 0.tar beside test/0.tar is left to the folders."""
    tables = place.tables
    are_shards = all(is_shard(name) and name not in METADATA for name in tables)
    if not tables or (
        are_shards and any(map(is_only_a_split, top_folders(filter(is_shard, place.files))))
    ):
        return None
    return Marks(marks := splits_of_tables(tables), marks, tables)


def by_names_of_folders(place: Place) -> Marks | None:
    data = list(filter(is_data, place.files))
    folders = set(map(dirname, data))
    texts = ending_in(place.files, *MANIFEST_SUFFIXES, *CAPTION_SUFFIXES, *SHARD_SUFFIXES)
    has_text = any("/" in name and not is_harmless(name) for name in texts)
    classes = [name for name in folders if "/" not in name and place.options.layout == "classes"]
    top_of = split_folders(folders, may_be_classes=not has_text, classes=classes)
    tops = {top: split_of_folder(top) for top in sorted(set(top_of.values()))}
    if not any(tops.values()):
        return None
    marks, stems = {}, set(map(stem_of, data))
    for name in place.files:
        top = top_of.get(dirname(name))
        if top is None:
            top = next((top for top in tops if top and name.startswith(f"{top}/")), "")
        if top in tops and (top or is_data(name) or stem_of(name) in stems):
            marks[name] = tops[top]
    return Marks(marks, tops, folders=list(tops))


def by_names_of_tables_below(place: Place) -> Marks | None:
    tables = place.tables or tables_below(place.files, place.options)
    return Marks(marks := splits_of_tables(tables), marks, tables) if tables else None


def by_names_of_images(place: Place) -> Marks | None:
    """Splits by names such as train_0.png. An image's other files go with it."""
    if not (images := splits_of_images(list(filter(is_image, place.files)))):
        return None
    by_stem = {stem_of(name): mark for name, mark in images.items()}
    return Marks({n: by_stem[stem_of(n)] for n in place.files if stem_of(n) in by_stem}, images)


RULES_FOR_FILES: list[Callable[[Place], Marks | None]] = [
    by_declaration,
    by_names_of_tables,
    by_names_of_folders,
    by_names_of_tables_below,
    by_names_of_images,
]


def leave_out_other_rows(
    indexes: list[IndexedFile], unsettled: list[IndexedFile], options: ReadOptions, account: Account
) -> None:
    """By a split column, or else by the paths in `unsettled` manifests, which nobody named."""
    by_column = [(indexed, _by_column(indexed)) for indexed in indexes if indexed.info.has_splits]
    found = {mark for _, marks in by_column for mark in marks.dictionary.to_pylist()}
    for indexed, _ in by_column:
        indexed.has_several_splits = len(found) > 1
    # Over all files together, since one may hold a single split. A filter on the column decides.
    if len(found) > 1 and (options.obeys_split_column or not find_name(options.filtered, "split")):
        chosen = chosen_splits({mark: mark for mark in found}, options.split, indexes[0].name)
        for indexed, marks in by_column:
            _leave_out(indexed, marks, chosen, account)
    for indexed in unsettled:
        if not indexed.info.has_splits and (marks := _by_paths(indexed)) is not None:
            folder, _, name = indexed.name.rpartition("/")
            names = {mark: mark for mark in marks.dictionary.to_pylist()}
            _leave_out(indexed, marks, chosen_splits(names, options.split, folder, name), account)


def _leave_out(
    indexed: IndexedFile, marks: pa.DictionaryArray, chosen: set[str], account: Account
) -> None:
    names, numbers = np.array(marks.dictionary.to_pylist()), marks.indices.to_numpy()
    for mark in sorted(set(names.tolist()) - chosen):
        rows = np.flatnonzero((names == mark)[numbers])
        examples = (indexed.short_name(row) for row in rows[:EXAMPLES].tolist())
        remedy = "To read every row, name the manifest itself."
        leave_out_split(account, mark, *examples, count=len(rows), remedy=remedy)
    indexed.other_rows = shared(~np.isin(names, list(chosen))[numbers])


def _by_column(indexed: IndexedFile) -> pa.DictionaryArray:
    """Whatever is not held out is for training, such as Karpathy's "restval"."""
    cells = indexed.table["split"].fill_null("")
    values = pc.unique(cells)
    marks = [split_in(value) or TRAIN for value in values.to_pylist()]
    return pa.DictionaryArray.from_arrays(pc.index_in(cells, values).combine_chunks(), marks)


def _by_paths(indexed: IndexedFile) -> pa.DictionaryArray | None:
    if pc.max(indexed.images("offset")).as_py() >= 0:
        return None
    paths = indexed.images("path").to_pylist()
    folders = [path.rpartition("/")[0] for path in paths]
    common = ""
    if paths[0].startswith("/") or ":/" in paths[0]:  # what lies above the data set tells nothing
        common = posixpath.dirname(posixpath.commonprefix([f"{name}/" for name in set(folders)]))
    relative = {folder: folder.removeprefix(common).strip("/") for folder in set(folders)}
    top_of = split_folders(set(relative.values()))
    by_folder = {folder: split_of_folder(top_of[name]) for folder, name in relative.items()}
    if set(by_folder.values()) != {UNMARKED}:
        return pa.array([by_folder[folder] for folder in folders]).dictionary_encode()
    by_name = splits_of_images(paths)
    return pa.array([by_name[path] for path in paths]).dictionary_encode() if by_name else None
