"""Image sizes that the data does not state, read from the files' headers."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from datamodules.imaging.headers import UNKNOWN, size_if_readable
from datamodules.io.cache.indexes import cached_index, state_of_many
from datamodules.io.failures import MissingFile, UnusableFile
from datamodules.io.storage import DataPath
from datamodules.io.threads import REQUESTS_AT_ONCE, map_in_threads
from datamodules.io.witnesses import Witnesses
from datamodules.sources.index.mapped import ImageColumn, IndexedFile
from datamodules.sources.keys import hash_of, hashes_of
from datamodules.sources.tables.cells import as_mask

MISSING = -1  # as a size
_WATCH_EACH_FILE_UP_TO = 50_000


def sizes_of(
    indexed: IndexedFile, witnesses: Witnesses, column: ImageColumn, wanted: np.ndarray | bool
) -> np.ndarray:
    """Each image's (height, width); MISSING, or 0 if it is unreadable, unwanted or has no file."""
    scanner = _Scanner(indexed, witnesses, column)
    sides = (indexed.images(side, column).fill_null(0).to_numpy() for side in ("height", "width"))
    sizes = np.stack(list(sides), axis=1)
    if sizes[:, 0].all():
        return sizes
    # The header of an image in a container was read with the index.
    rows = np.flatnonzero(
        (sizes[:, 0] == 0) & wanted & as_mask(pc.less(indexed.images("offset", column), 0))
    )
    if len(rows) and not indexed.info.may_vary:
        # Sizes belong to the files, so any options that give the same paths share them.
        entry = cached_index(
            f"sizes in {indexed.name}",
            indexed.root,
            state_of_many(scanner.watched()) + indexed.info.paths_digests[column.name],
            (column, hash_of(rows.tobytes()), indexed.limits),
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
    column: ImageColumn

    def watched(self) -> list[DataPath]:
        """What to look at to notice a changed image: every file, or in a large set, folder."""
        names = self.indexed.files_or_folders(_WATCH_EACH_FILE_UP_TO, self.column)
        if self.indexed.is_remote:  # a remote folder has no version
            names = [name for name in names if name and not name.endswith("/")]
        return [self.indexed.root / name for name in names]

    def in_present_folders(self, rows: np.ndarray) -> np.ndarray:
        """Of a data set that is downloaded in part, millions of files may be in absent ones."""
        folders = pc.replace_substring_regex(self._paths(rows), "[^/]*$", "", max_replacements=1)
        names, root = folders.unique().to_pylist(), self.indexed.root
        present = pa.array([name for name in names if (root / name).may_be_folder()], pa.string())
        return rows[pc.is_in(folders, present).to_numpy()]

    def scan(self, rows: np.ndarray) -> np.ndarray:
        def scan_piece(piece: np.ndarray) -> np.ndarray:
            return np.array([self._size(paths[at].as_py()) for at in piece.tolist()], np.int32)

        # A file that is in several rows, as with a row for each caption, is read once.
        paths = self._paths(rows)
        hashes = np.concatenate(list(map(hashes_of, paths.chunks)))
        _, firsts, files = np.unique(hashes, return_index=True, return_inverse=True)
        order, sizes = np.sort(firsts), np.empty((len(rows), 2), np.int32)
        progress = tqdm(desc="Reading image sizes", total=len(order), unit="image", delay=1)
        threads, at_once = (REQUESTS_AT_ONCE, 1) if self.indexed.is_remote else (8, 256)
        pieces = np.split(order, range(at_once, len(order), at_once))
        with progress:
            found = map_in_threads(scan_piece, pieces, threads, waits=True)
            for piece, sizes_in_piece in zip(pieces, found, strict=True):
                sizes[piece] = sizes_in_piece
                progress.update(len(piece))
        return sizes[firsts[files]]

    def _paths(self, rows: np.ndarray) -> pa.ChunkedArray:
        """Of ascending rows. `take` would copy the whole column first."""
        is_wanted = np.zeros(len(self.indexed), bool)
        is_wanted[rows] = True
        return self.indexed.images("path", self.column).filter(is_wanted)

    def _size(self, name: str) -> tuple[int, int]:
        path = self.indexed.root / name
        try:
            with self.witnesses.reading(path, path.open) as file:
                return size_if_readable(file, self.indexed.limits)
        except MissingFile:
            return MISSING, MISSING
        except UnusableFile:  # loading will report it
            return UNKNOWN
