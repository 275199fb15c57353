"""Splits inside one manifest: by a column, or by the folders that its images lie in."""

import posixpath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.io.arrays import shared
from datamodules.sources.account import EXAMPLES, Account
from datamodules.sources.indexed import IndexedFile
from datamodules.sources.splits import (
    TRAIN,
    UNMARKED,
    chosen_splits,
    leave_out_split,
    split_folders,
    split_in,
    split_of_folder,
    splits_of_images,
)


def leave_out_by_column(indexes: list[IndexedFile], wanted: str, account: Account) -> None:
    """Over all files together, since one may hold a single split."""
    marks = [(own, _marks_in_column(own)) for own in indexes if own.info.has_splits]
    found = {mark for _, own in marks for mark in own.dictionary.to_pylist()}
    if len(found) > 1:
        chosen = chosen_splits({mark: mark for mark in found}, wanted, indexes[0].name)
        for indexed, own in marks:
            _leave_out(indexed, own, chosen, account)


def leave_out_by_paths(indexed: IndexedFile, wanted: str, account: Account) -> None:
    """For a manifest that was found in a folder. One that is named is taken whole."""
    if indexed.info.has_splits or (marks := _marks_in_paths(indexed)) is None:
        return
    marks = marks.dictionary_encode()
    found = marks.dictionary.to_pylist()
    folder, _, name = indexed.name.rpartition("/")
    chosen = chosen_splits({mark: mark for mark in found}, wanted, folder, instead=name)
    _leave_out(indexed, marks, chosen, account)


def _leave_out(
    indexed: IndexedFile, marks: pa.DictionaryArray, chosen: set[str], account: Account
) -> None:
    names, numbers = np.array(marks.dictionary.to_pylist()), marks.indices.to_numpy()
    for mark in sorted(set(names.tolist()) - chosen):
        rows = np.flatnonzero((names == mark)[numbers])
        examples = (indexed.ref(row, 0).path for row in rows[:EXAMPLES].tolist())
        remedy = "To read every row, name the manifest itself."
        leave_out_split(account, mark, *examples, count=len(rows), remedy=remedy)
        account.corrected("it also read the rows of other splits")
        if mark:
            account.found_split(mark)
    indexed.other_rows = shared(~np.isin(names, list(chosen))[numbers])


def _marks_in_column(indexed: IndexedFile) -> pa.DictionaryArray:
    """Whatever is not held out is for training, such as Karpathy's "restval"."""
    cells = indexed.table["split"].fill_null("")
    values = pc.unique(cells)
    marks = [split_in(value) or TRAIN for value in values.to_pylist()]
    return pa.DictionaryArray.from_arrays(pc.index_in(cells, values).combine_chunks(), marks)


def _marks_in_paths(indexed: IndexedFile) -> pa.Array | None:
    if pc.max(indexed.table["offset0"]).as_py() >= 0:
        return None
    paths = indexed.table["path0"].to_pylist()
    folders = [path.rpartition("/")[0] for path in paths]
    common = ""
    if paths[0].startswith("/") or ":/" in paths[0]:  # what lies above the data set tells nothing
        common = posixpath.dirname(posixpath.commonprefix([f"{own}/" for own in set(folders)]))
    relative = {folder: folder.removeprefix(common).strip("/") for folder in set(folders)}
    top_of = split_folders(set(relative.values()))
    by_folder = {own: split_of_folder(top_of[relative[own]]) for own in relative}
    if set(by_folder.values()) != {UNMARKED}:
        return pa.array([by_folder[folder] for folder in folders])
    by_name = splits_of_images(paths)
    return pa.array([by_name[path] for path in paths]) if by_name else None
