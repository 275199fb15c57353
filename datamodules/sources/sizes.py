"""Image sizes that the data does not state, read from the files' headers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from datamodules.io.failures import MissingFile, UnusableFile
from datamodules.io.indexes import cached_index, state_of_many
from datamodules.io.storage import DataPath
from datamodules.io.threads import REQUESTS_AT_ONCE, map_in_threads
from datamodules.io.witnesses import Witnesses
from datamodules.sources.headers import size_if_readable
from datamodules.sources.indexed import IndexedFile, folders_of
from datamodules.sources.records import UNKNOWN
from datamodules.sources.table import number_values

MISSING = -1  # as a size
_WATCH_EACH_FILE_UP_TO = 50_000


def sizes_of(indexed: IndexedFile, witnesses: Witnesses) -> np.ndarray:
    """(height, width) of each record's first image; MISSING, or 0 if its header is unreadable."""
    table, scanner = indexed.table, _Scanner(indexed, witnesses)
    sizes = np.stack([table[side].to_numpy() for side in ("height", "width")], axis=1)
    # The header of an image in a container was read with the index.
    rows = np.flatnonzero((sizes[:, 0] == 0) & pc.less(table["offset0"], 0).to_numpy())
    if len(rows) and not indexed.info.may_vary:
        index = indexed.index.parent.name if isinstance(indexed.index, Path) else ""
        entry = cached_index(
            f"sizes in {indexed.name}",
            indexed.root,
            state_of_many(scanner.watched()) + indexed.digest,
            (index, indexed.limits),
            lambda folder: np.save(folder / "sizes.npy", scanner.scan(rows)),
        )
        sizes[rows] = np.load(entry / "sizes.npy", mmap_mode="r")
        rows = scanner.in_present_folders(rows[sizes[rows, 0] <= 0])  # a failure is never final
    if len(rows):
        sizes[rows] = scanner.scan(rows)
    return sizes


@dataclass
class _Scanner:
    indexed: IndexedFile
    witnesses: Witnesses

    def watched(self) -> list[DataPath]:
        """What to look at to notice a changed image: every file, or in a large set, folder."""
        names = self.indexed.files_or_folders(_WATCH_EACH_FILE_UP_TO)
        if self.indexed.is_remote:  # a remote folder has no version
            names = [name for name in names if name and not name.endswith("/")]
        return [self.indexed.root / name for name in names]

    def in_present_folders(self, rows: np.ndarray) -> np.ndarray:
        """Of a data set that is downloaded in part, millions of files may be in absent ones."""
        folders, root = folders_of(self._paths(rows)), self.indexed.root
        present = [name for name in folders.unique().to_pylist() if (root / name).may_be_folder()]
        return rows[pc.is_in(folders, pa.array(present, pa.string())).to_numpy()]

    def scan(self, rows: np.ndarray) -> np.ndarray:
        def scan_piece(piece: np.ndarray) -> np.ndarray:
            return np.array(list(map(self._size, piece.tolist())), np.int32)

        # A file that is in several rows, as with a row for each caption, is read once.
        _, firsts, files = np.unique(
            number_values(self._paths(rows)), return_index=True, return_inverse=True
        )
        rows, found = rows[firsts], []
        progress = tqdm(desc="Reading image sizes", total=len(rows), unit="image", delay=1)
        threads, at_once = (REQUESTS_AT_ONCE, 1) if self.indexed.is_remote else (8, 256)
        pieces = (rows[start : start + at_once] for start in range(0, len(rows), at_once))
        with progress:
            for piece in map_in_threads(scan_piece, pieces, threads, waits=True):
                found.append(piece)
                progress.update(len(piece))
        return np.concatenate(found)[files]

    def _paths(self, rows: np.ndarray) -> pa.ChunkedArray:
        """Of ascending rows. `take` would copy the whole column first."""
        is_wanted = np.zeros(len(self.indexed), bool)
        is_wanted[rows] = True
        return self.indexed.table["path0"].filter(is_wanted)

    def _size(self, row: int) -> tuple[int, int]:
        path, limits = self.indexed.root / self.indexed.ref(row, 0).path, self.indexed.limits
        try:
            with self.witnesses.reading(path, path.open) as file:
                return size_if_readable(file, limits)
        except MissingFile:
            return MISSING, MISSING
        except UnusableFile:  # loading will report it
            return UNKNOWN
