"""One manifest, shard, folder or data set: its index, and the way to its images."""

import json
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from datamodules.errors import BadRecord, DataError
from datamodules.io.cache import cached, mark_used, state_of
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath, MissingFile, StorageError, as_bad_record
from datamodules.sources.embedded import IMAGES, INDEX, EmbeddedImages
from datamodules.sources.headers import Picture, size_if_readable
from datamodules.sources.index import IndexRows, write_index
from datamodules.sources.records import UNKNOWN, ImageRef, IndexInfo, ReadContext, ReadOptions

MISSING = -1  # as a scanned size
_WATCH_EACH_FILE_UP_TO = 50_000


@dataclass
class IndexedFile:
    name: str
    index: Path | pa.Buffer  # an Arrow stream, in the cache or in memory
    info: IndexInfo
    digest: str
    limits: Limits
    root: DataPath = field(default=DataPath(""))  # of relative paths
    # What refs with an offset point into: a file, or a function of (path, offset).
    container: DataPath | Callable[[str, int], Picture] | None = field(default=None, repr=False)

    @classmethod
    def cached(
        cls,
        name: str,
        source: DataPath | None,
        state: str,
        read: Callable[[ReadContext], IndexRows],
        options: ReadOptions,
    ) -> "IndexedFile":
        """Indexes a source, unless the cache has it in this state."""

        def build(entry: Path) -> None:
            embedded = EmbeddedImages(entry, state, options.limits)
            context = ReadContext(name, options, embedded.keep)
            with closing(embedded), (entry / INDEX).open("wb") as index:
                digest = write_index(read(context), context, index)
            (entry / "info.json").write_text(json.dumps({**vars(context.info), "digest": digest}))

        entry = cached("index", source, state, options, build)
        info = json.loads((entry / "info.json").read_text())
        digest, info["left_out"] = info.pop("digest"), Counter(info["left_out"])
        images = DataPath.of(entry / IMAGES)
        return cls(name, entry / INDEX, IndexInfo(**info), digest, options.limits, container=images)

    @cached_property
    def table(self) -> pa.Table:
        data = DataPath.of(self.index).map() if isinstance(self.index, Path) else self.index
        return pa.ipc.open_stream(data).read_all()

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker maps the index itself, instead of getting a copy."""
        return {name: value for name, value in vars(self).items() if name != "table"}

    def __len__(self) -> int:
        return self.table.num_rows

    def ref(self, row: int, slot: int) -> ImageRef:
        columns = ("path", "offset", "length")
        return ImageRef(*(self.table[f"{column}{slot}"][row].as_py() for column in columns))

    def file_name(self, ref: ImageRef) -> str:
        return str(self.root / ref.path) if ref.offset < 0 else f"{self.name}#{ref.path}"

    def file_names(self, slot: int) -> pa.ChunkedArray:
        """`file_name` for every row."""
        paths = self.table[f"path{slot}"]
        folder = pc.if_else(pc.starts_with(paths, "/"), "", str(self.root).rstrip("/") + "/")
        start = pc.if_else(pc.less(self.table[f"offset{slot}"], 0), folder, f"{self.name}#")
        return pc.binary_join_element_wise(start, paths, "")

    def fetch(self, ref: ImageRef) -> Picture:
        if isinstance(self.index, Path):
            mark_used(self.index.parent)
        try:
            if ref.offset < 0:
                return (self.root / ref.path).read()
            if isinstance(self.container, DataPath):
                return self.container.read(ref.offset, ref.length)
        except StorageError as error:
            raise as_bad_record(error) from error
        assert self.container is not None
        return self.container(ref.path, ref.offset)

    def find_root(self, base: DataPath) -> None:
        """Chooses, among the layout's usual folders under `base`, the one that holds the images."""
        rows = np.unique(np.linspace(0, len(self) - 1, 1000).astype(int)).tolist()
        first = self.ref(0, 0)
        roots = [(base / folder).normalized() for folder in self.info.folders]
        for root in roots:
            refs = (self.ref(row, 0) for row in rows)
            if any(ref.offset >= 0 or (root / ref.path).is_file() for ref in refs):
                self.root = root
                return
        remedy = "Set image_root to the folder that its paths start from."
        if "://" in first.path:
            remedy = "It lists URLs: download them first, with img2dataset for example."
        elif Path(self.name).name == "train_anno.jsonl":
            remedy = "Use train_anno_realease_repath.jsonl, whose paths match JourneyDB's archives."
        raise DataError(
            f"{self.name}: none of its images was found. The first should be "
            f"{roots[0] / first.path}. {remedy}"
        )

    def sizes(self) -> np.ndarray:
        """(height, width) of each first image: as stated, or else from its header, read once."""
        sizes = np.stack([self.table[side].to_numpy() for side in ("height", "width")], axis=1)
        rows = np.flatnonzero(sizes[:, 0] == 0)
        if len(rows) and isinstance(self.index, Path):
            entry = cached(
                f"sizes in {self.name}",
                self.root,
                state_of(self._watched()) + self.digest,
                (self.index, self.limits),
                lambda folder: np.save(folder / "sizes.npy", self._scan(rows)),
            )
            sizes[rows] = np.load(entry / "sizes.npy")
        elif len(rows):
            sizes[rows] = self._scan(rows)
        return sizes

    def _watched(self) -> list[DataPath]:
        """What to look at to notice a changed image: every file, or in a large set, folder."""
        paths = self.table["path0"].filter(pc.less(self.table["offset0"], 0))
        if len(paths) > _WATCH_EACH_FILE_UP_TO:
            paths = folders_of(paths)
        return [self.root / path for path in paths.to_pylist()]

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

    def _size(self, ref: ImageRef) -> tuple[int, int]:
        try:
            if ref.offset >= 0:
                return size_if_readable(self.fetch(ref), self.limits)
            with (self.root / ref.path).open() as file:
                return size_if_readable(file, self.limits)
        except MissingFile:
            return MISSING, MISSING
        except (BadRecord, StorageError):  # loading will report it
            return UNKNOWN


def folders_of(paths: pa.ChunkedArray) -> pa.Array:
    return pc.unique(pc.replace_substring_regex(paths, "[^/]*$", "", max_replacements=1))
