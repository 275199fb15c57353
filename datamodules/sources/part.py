"""One manifest, shard, folder or data set: its index, and the way to its images."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from datamodules.errors import BadRecord, DataError
from datamodules.limits import Limits
from datamodules.sources.cache import cached, map_file, mark_used, stamp
from datamodules.sources.headers import Picture, upright_size
from datamodules.sources.index import Records, write_index
from datamodules.sources.records import UNKNOWN, Facts, Options, Reading, Ref

MISSING = -1  # as a scanned size
_WATCH_EACH_FILE_UP_TO = 50_000


@contextmanager
def open_file(path: str | Path) -> Iterator[IO[bytes]]:
    """Opens a record's file. Failing to open or read it makes a bad record."""
    try:
        if "\0" in os.fspath(path):
            raise FileNotFoundError
        with open(path, "rb") as file:
            yield file
    except (FileNotFoundError, NotADirectoryError) as error:
        raise BadRecord("no such file. Restore it, or exclude it.", "missing") from error
    except OSError as error:
        raise BadRecord(f"cannot be read ({error.strerror}). Mend that, or exclude it.") from error


@dataclass
class Part:
    name: str
    index: Path | pa.Buffer  # an Arrow stream, in the cache or in memory
    facts: Facts
    digest: str
    limits: Limits
    root: str = ""  # of relative paths
    # What refs with an offset point into: a file, or a function of (path, offset).
    container: Path | Callable[[str, int], Picture] | None = field(default=None, repr=False)

    @classmethod
    def cached(
        cls, name: str, state: str, read: Callable[[Reading], Records], options: Options
    ) -> "Part":
        """Indexes `name` unless the cache has it in this state. Embedded images are copied out."""

        def build(folder: Path) -> None:
            with open(folder / "images", "wb") as images, open(folder / "index", "wb") as index:

                def embed(value: Any, column: str, row: int) -> Ref:
                    size, offset = size_if_readable(value, options.limits), images.tell()
                    return Ref(f"{row}/{column}", offset, images.write(value), size)

                reading = Reading(name, options, embed)
                digest = write_index(read(reading), reading, index)
            (folder / "facts.json").write_text(
                json.dumps({**vars(reading.facts), "digest": digest})
            )

        entry = cached((name, options), state, build)
        facts = json.loads((entry / "facts.json").read_text())
        digest, facts["left_out"] = facts.pop("digest"), Counter(facts["left_out"])
        return cls(
            name, entry / "index", Facts(**facts), digest, options.limits, "", entry / "images"
        )

    @cached_property
    def table(self) -> pa.Table:
        data = map_file(self.index) if isinstance(self.index, Path) else self.index
        return pa.ipc.open_stream(data).read_all()

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the index itself, instead of getting a copy."""
        return {name: value for name, value in vars(self).items() if name != "table"}

    def __len__(self) -> int:
        return self.table.num_rows

    def ref(self, row: int, slot: int) -> Ref:
        return Ref(*(self.table[f"{c}{slot}"][row].as_py() for c in ("path", "offset", "length")))

    def file_name(self, ref: Ref) -> str:
        return os.path.join(self.root, ref.path) if ref.offset < 0 else f"{self.name}#{ref.path}"

    def file_names(self, slot: int) -> pa.ChunkedArray:
        """`file_name` for every row."""
        paths = self.table[f"path{slot}"]
        folder = pc.if_else(pc.starts_with(paths, "/"), "", os.path.join(self.root, ""))
        start = pc.if_else(pc.less(self.table[f"offset{slot}"], 0), folder, f"{self.name}#")
        return pc.binary_join_element_wise(start, paths, "")

    def fetch(self, ref: Ref) -> Picture:
        if isinstance(self.index, Path):
            mark_used(self.index.parent)
        if ref.offset < 0:
            with open_file(self.file_name(ref)) as file:
                return file.read()
        if not isinstance(self.container, Path):
            assert self.container is not None
            return self.container(ref.path, ref.offset)
        with open_file(self.container) as file:
            file.seek(ref.offset)
            return file.read(ref.length)

    def find_root(self, base: Path) -> None:
        """Chooses, among the layout's usual folders under `base`, the one that holds the images."""
        rows = np.unique(np.linspace(0, len(self) - 1, 1000).astype(int)).tolist()
        first = self.ref(0, 0)
        roots = [os.path.normpath(base / folder) for folder in self.facts.folders]
        for self.root in roots:
            refs = (self.ref(row, 0) for row in rows)
            if any(ref.offset >= 0 or os.path.isfile(self.file_name(ref)) for ref in refs):
                return
        remedy = "Set image_root to the folder that its paths start from."
        if "://" in first.path:
            remedy = "It lists URLs: download them first, with img2dataset for example."
        elif Path(self.name).name == "train_anno.jsonl":
            remedy = "Use train_anno_realease_repath.jsonl, whose paths match JourneyDB's archives."
        raise DataError(
            f"{self.name}: none of its images was found. The first should be "
            f"{os.path.join(roots[0], first.path)}. {remedy}"
        )

    def watched(self, root: str) -> list[str]:
        """What to stat to notice a change under `root`: every file, or in a large set, folder."""
        paths = self.table["path0"].filter(pc.less(self.table["offset0"], 0))
        if len(paths) > _WATCH_EACH_FILE_UP_TO:
            paths = folders_of(paths)
        return [os.path.join(root, path) for path in paths.to_pylist()]

    def sizes(self) -> np.ndarray:
        """(height, width) of each first image: as stated, or else from its header, read once."""
        sizes = np.stack([self.table[side].to_numpy() for side in ("height", "width")], axis=1)
        rows = np.flatnonzero(sizes[:, 0] == 0)
        if len(rows) and isinstance(self.index, Path):
            entry = cached(
                ("sizes", self.name, self.root, self.limits),
                str(self.index) + stamp(self.watched(self.root)),
                lambda folder: np.save(folder / "sizes.npy", self._scan(rows)),
            )
            sizes[rows] = np.load(entry / "sizes.npy")
        elif len(rows):
            sizes[rows] = self._scan(rows)
        return sizes

    def _scan(self, rows: np.ndarray) -> np.ndarray:
        def scan(piece: np.ndarray) -> np.ndarray:
            return np.array([self._size(self.ref(row, 0)) for row in piece.tolist()], np.int32)

        found = []
        progress = tqdm(desc="Reading image sizes", total=len(rows), unit="image", delay=1)
        # Threads, since the wait is for the file system. A user's data set may not be thread-safe.
        with progress, ThreadPoolExecutor(1 if callable(self.container) else 8) as threads:
            for piece in threads.map(scan, np.array_split(rows, -(-len(rows) // 256))):
                found.append(piece)
                progress.update(len(piece))
        return np.concatenate(found)

    def _size(self, ref: Ref) -> tuple[int, int]:
        try:
            if ref.offset >= 0:
                return upright_size(self.fetch(ref), self.limits)
            with open_file(self.file_name(ref)) as file:
                return upright_size(file, self.limits)
        except BadRecord as error:  # loading will report it
            return (MISSING, MISSING) if error.kind == "missing" else UNKNOWN


def folders_of(paths: pa.ChunkedArray) -> pa.Array:
    return pc.unique(pc.replace_substring_regex(paths, "[^/]*$", "", max_replacements=1))


def size_if_readable(picture: Picture | IO[bytes], limits: Limits) -> tuple[int, int]:
    with suppress(BadRecord):  # loading will report it
        return upright_size(picture, limits)
    return UNKNOWN
