"""Splits inside one manifest: by a column, or by the folders that its images lie in."""

import posixpath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.sources.account import Account
from datamodules.sources.indexed import IndexedFile
from datamodules.sources.records import CELLS
from datamodules.sources.splits import (
    HELD_OUT,
    TRAIN,
    UNMARKED,
    chosen_splits,
    leave_out_split,
    split_folders,
    split_in,
    splits_of_images,
)


def rows_of_other_splits(
    indexed: IndexedFile, wanted: str, account: Account, *, by_paths: bool
) -> np.ndarray | None:
    """True for each. Paths count only in a manifest that was found, not named."""
    column = indexed.info.split_column
    marks = _marks_in_column(indexed, column) if column else None
    if marks is None and by_paths:
        marks = _marks_in_paths(indexed)
    if marks is None or len(found := pc.unique(marks).to_pylist()) < 2:
        return None
    chosen = chosen_splits({mark: mark for mark in found}, wanted, indexed.name)
    if wanted == TRAIN:
        account.corrected("it also read the rows of other splits")
    for mark in sorted(set(found) - chosen):
        rows = np.flatnonzero(pc.equal(marks, mark)).tolist()
        examples = (indexed.ref(row, 0).path for row in rows[:3])
        leave_out_split(account, mark, *examples, count=len(rows))
        if mark:
            account.found_split(mark)
    return ~np.asarray(pc.is_in(marks, pa.array(sorted(chosen))))


def _marks_in_column(indexed: IndexedFile, column: str) -> pa.ChunkedArray | None:
    """Whatever is not held out is for training, such as Karpathy's "restval"."""
    cells = indexed.table[CELLS + column].fill_null("")
    values = pc.unique(cells)
    marks = [split_in(value) or TRAIN for value in values.to_pylist()]
    return pa.array(marks).take(pc.index_in(cells, values)) if HELD_OUT & set(marks) else None


def _marks_in_paths(indexed: IndexedFile) -> pa.Array | None:
    if pc.max(indexed.table["offset0"]).as_py() >= 0:
        return None
    paths = indexed.table["path0"].to_pylist()
    folders = [path.rpartition("/")[0] for path in paths]
    shared = posixpath.dirname(posixpath.commonprefix([f"{own}/" for own in set(folders)]))
    relative = {folder: folder.removeprefix(shared).strip("/") for folder in set(folders)}
    top_of = split_folders(set(relative.values()))
    by_folder = {own: split_in(posixpath.basename(top_of[relative[own]])) for own in relative}
    if set(by_folder.values()) != {UNMARKED}:
        return pa.array([by_folder[folder] for folder in folders])
    by_name = splits_of_images(paths)
    return pa.array([by_name[path] for path in paths]) if by_name else None
