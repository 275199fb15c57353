"""One manifest, shard, folder or data set: its index, and the way to its images."""

import io
import json
import posixpath
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.io.arrays import MANY_RECORDS, kept
from datamodules.io.cache import mark_used
from datamodules.io.failures import MissingFile, UnusableFile, as_bad_record
from datamodules.io.indexes import cached_index
from datamodules.io.limits import Limits
from datamodules.io.remote import WEB_LINKS
from datamodules.io.storage import DataPath
from datamodules.io.threads import REQUESTS_AT_ONCE, map_in_threads
from datamodules.io.urls import is_url
from datamodules.io.versions import TooLarge
from datamodules.io.witnesses import Witnesses
from datamodules.sources.account import Account
from datamodules.sources.containers import Container, FileContainer
from datamodules.sources.embedded import IMAGES, INDEX, EmbeddedImages
from datamodules.sources.fields import REFERENCE
from datamodules.sources.headers import Picture
from datamodules.sources.index import (
    HoldsSecrets,
    IndexRows,
    NoRecords,
    without_secrets,
    write_index,
)
from datamodules.sources.records import ImageRef, IndexInfo, ReadContext, ReadOptions

_MAPPED_AT_ONCE = 8192  # Linux allows a process 65,530 mappings, and a source may have more shards
_MAPPED = deque["weakref.ref[IndexedFile]"]()  # the oldest first


@dataclass
class IndexedFile:
    name: str
    index: Path | pa.Buffer  # an Arrow stream, in the cache or in memory
    info: IndexInfo
    digest: str
    limits: Limits
    root: DataPath = field(default=DataPath(""))  # of relative paths
    container: Container | None = field(default=None, repr=False)  # of refs with an offset
    index_again: Callable[[], "IndexedFile"] | None = field(default=None, repr=False)
    other_rows: np.ndarray | None = field(default=None, repr=False)  # True if of another split
    is_remote: bool = False  # its images are fetched from a server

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
            embedded, digest = EmbeddedImages(entry, options.limits), None
            context = ReadContext(name, options, embedded.keep)
            # That a shard is empty is kept too, or it would be read at every start.
            with closing(embedded), (entry / INDEX).open("wb") as index, suppress(NoRecords):
                digest = write_index(read(context), context, index, is_kept=True)
            (entry / "info.json").write_text(json.dumps({**asdict(context.info), "digest": digest}))

        try:
            entry = cached_index(INDEX, source, state, options, build)
        except HoldsSecrets:
            return cls.in_memory(ReadContext(name, options, partial(_refuse_to_embed, name)), read)
        info = json.loads((entry / "info.json").read_text())
        digest, info["account"] = info.pop("digest"), Account.from_json(info["account"])
        if digest is None:
            raise NoRecords(name, info["account"])
        images, index = (DataPath.of(entry / file, options.storage) for file in (IMAGES, INDEX))
        copy = FileContainer(images, index, index.version())
        return cls(name, entry / INDEX, IndexInfo(**info), digest, options.limits, container=copy)

    @classmethod
    def in_memory(
        cls, context: ReadContext, read: Callable[[ReadContext], IndexRows]
    ) -> "IndexedFile":
        digest = write_index(read(context), context, index := io.BytesIO(), is_kept=False)
        return cls(
            context.name, pa.py_buffer(index.getvalue()), context.info, digest, context.limits
        )

    @cached_property
    def table(self) -> pa.Table:
        try:
            data = DataPath.of(self.index).map() if isinstance(self.index, Path) else self.index
        except MissingFile:
            return self.renewed().table
        _MAPPED.append(weakref.ref(self))
        if len(_MAPPED) > _MAPPED_AT_ONCE and (oldest := _MAPPED.popleft()()) is not None:
            vars(oldest).pop("table", None)
        return pa.ipc.open_stream(data).read_all()

    def renewed(self) -> "IndexedFile":
        """The same records, indexed anew, after their file or the cache has changed in mid-run."""
        if self.index_again is None:
            raise DataError(
                f"The cache's {self.index} was deleted while it was in use. Start again or resume, "
                "which rebuilds it."
            )
        indexed = DataPath(self.name, self.root.storage).expecting(self.index_again)
        if indexed.digest != self.digest:
            raise DataError(
                f"{self.name} has changed since this run began, and its images no longer go with "
                "the captions that were read. Put the earlier file back and resume, or resume with "
                'on_data_change="restart".'
            )
        indexed.root, indexed.is_remote = self.root, self.is_remote
        indexed.other_rows = self.other_rows
        return indexed

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker maps the index itself, instead of getting a copy."""
        return {name: value for name, value in vars(self).items() if name != "table"}

    def __len__(self) -> int:
        return self.info.records

    @property
    def state(self) -> str | None:
        """As a source's."""
        if not isinstance(self.index, Path):
            return None
        return repr((self.index.parts[-3:-1], self.digest, str(self.root)))

    def ref(self, row: int, slot: int) -> ImageRef:
        columns = ("path", "offset", "length")
        return ImageRef(*(self.table[f"{column}{slot}"][row].as_py() for column in columns))

    def file_name(self, ref: ImageRef) -> str:
        return str(self.root / ref.path) if ref.offset < 0 else f"{self.name}#{ref.path}"

    def file_names(self, slot: int) -> pa.ChunkedArray:
        """`file_name` for every row."""
        paths = self.table[f"path{slot}"]
        is_absolute = pc.starts_with(paths, "/")
        if self.is_remote or not isinstance(self.index, Path):
            paths = pa.chunked_array(map(without_secrets, paths.chunks), paths.type)
            is_absolute = pc.or_(is_absolute, pc.match_substring(paths, "://"))
        folder = pc.if_else(is_absolute, "", str(self.root).rstrip("/") + "/")
        start = pc.if_else(pc.less(self.table[f"offset{slot}"], 0), folder, f"{self.name}#")
        return pc.binary_join_element_wise(start, paths, "")

    def image_files(self) -> Iterator[str]:
        """The full names of all loose images that it lists."""
        for slot in range(len(self.info.images) + len(self.info.extra_images)):
            if pc.min(self.table[f"offset{slot}"]).as_py() < 0:
                names = self.file_names(slot).to_pylist()
                yield from (posixpath.normpath(name) if "./" in name else name for name in names)

    def files_or_folders(self, most_files: int = 0) -> list[str]:
        """The files of the records' first images; or if there are more than that, their folders."""

        def find() -> np.ndarray:
            paths = self.table["path0"].filter(pc.less(self.table["offset0"], 0))
            samples = (paths[: 2 * most_files + 1], paths)  # the first settles it for a large set
            is_many = any(pc.count_distinct(own).as_py() > most_files for own in samples)
            return np.array((folders_of(paths) if is_many else paths).unique().to_pylist(), str)

        state = self.state if len(self) >= MANY_RECORDS else None
        return kept("files or folders", state, most_files, find).tolist()

    def fetch(self, ref: ImageRef, witnesses: Witnesses) -> Picture:
        """Raises BadRecord, or Outdated if this index should be `renewed`."""
        if isinstance(self.index, Path):
            mark_used(self.index.parent)
        most = self.limits.image_bytes
        if ref.length > most:
            raise self.limits.too_large(ref.length, "image_bytes")
        if ref.offset >= 0:
            assert self.container is not None
            return self.container.read(ref)
        path = self.root / ref.path
        try:
            return witnesses.reading(path, partial(path.read, most=most))
        except TooLarge as error:
            raise self.limits.too_large(error.size, "image_bytes") from None
        except UnusableFile as error:
            raise as_bad_record(error) from error

    def find_root(self, base: DataPath) -> None:
        """Chooses, among the layout's usual folders under `base`, the one that holds the images."""
        is_shard = self.info.is_read_in_place
        if is_shard:
            self.is_remote = is_url(self.name)
        if is_shard and not self.info.extra_images:  # there is nothing to look for
            self.root = base
            return
        rows = np.unique(np.linspace(0, len(self) - 1, 1000).astype(int)).tolist()
        first, roots = self.ref(0, 0), [(base / own).normalized() for own in self.info.folders]
        if not is_shard:
            paths = self.table["path0"]  # whose `take` would copy all of it
            has_urls = any(is_url(paths[row].as_py()) for row in rows)
            self.is_remote = has_urls or (bool(base.url) and first.offset < 0)
        # Where each look is a request, one image is sought in all folders before any more are.
        for sample in [rows[:1], rows[::10], rows] if self.is_remote else [rows]:
            for root in roots:
                if self._has_any(root, sample, 0):
                    self.root = root
                    self._check_extra_images(rows)
                    return
        expected = roots[0] / first.path
        remedy = "Set image_root to the folder that its paths start from."
        if expected.is_link and not base.storage.web_links:
            remedy = f"It lists URLs. {WEB_LINKS}"
        elif Path(self.name).name == "train_anno.jsonl":
            remedy = "Use train_anno_realease_repath.jsonl, whose paths match JourneyDB's archives."
        elif not self.is_remote and (found := self._likely_root(base, first.path)):
            remedy = f'If its paths start there, pass image_root="{found}".'
        raise DataError(
            f"{self.name}: none of its images was found. The first should be {expected}. {remedy}"
        )

    def _has_any(self, root: DataPath, rows: list[int], slot: int) -> bool:
        def is_there(row: int) -> bool:
            ref = self.ref(row, slot)
            return ref.offset >= 0 or (root / ref.path).is_file()

        threads = REQUESTS_AT_ONCE if self.is_remote else 0
        return is_there(rows[0]) or any(map_in_threads(is_there, rows[1:], threads, waits=True))

    def _likely_root(self, base: DataPath, path: str) -> DataPath | None:
        """A folder near the manifest in which this path leads to a file."""
        for near in (base, base.parent):
            with suppress(UnusableFile):
                for root in (near, *(near / name for name in near.listing().folders[:100])):
                    if (root / path).is_file():
                        return root
        return None

    def _check_extra_images(self, rows: list[int]) -> None:
        for slot, name in enumerate(self.info.extra_images, len(self.info.images)):
            if not self._has_any(self.root, rows, slot):
                remedy = "Correct extra_images"
                if name == REFERENCE:
                    remedy = 'Correct the paths, or ignore them with columns={"ref_img_path": ""}'
                raise DataError(
                    f'{self.name}: none of its "{name}" images was found. The first should be '
                    f"{self.file_name(self.ref(0, slot))}. {remedy}."
                )


def _refuse_to_embed(name: str, *cell: object) -> ImageRef:
    raise DataError(f"{name} has both embedded images and signed URLs. Give it only one kind.")


def folders_of(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(paths, "[^/]*$", "", max_replacements=1)
