"""One manifest, shard, folder or data set: its index, and the way to its images."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.imaging.headers import Picture
from datamodules.io.cache.arrays import MANY_RECORDS, kept
from datamodules.io.cache.entries import mark_used
from datamodules.io.failures import MissingFile, UnusableFile, as_bad_record
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath
from datamodules.io.versions import TooLarge
from datamodules.io.witnesses import Witnesses
from datamodules.sources.index.containers import Container
from datamodules.sources.keys import hashes_of, hashes_of_files, portable_names
from datamodules.sources.paths import contains, split_at_last, with_normal_folders, without_secrets
from datamodules.sources.reading import ImageRef, IndexInfo
from datamodules.sources.tables.cells import as_mask
from datamodules.sources.tables.records import EXTRA_IMAGE

_MAPPED_AT_ONCE = 8192  # Linux allows a process 65,530 mappings, and a source may have more shards
_MAPPED = deque["weakref.ref[IndexedFile]"]()  # the oldest first


class ImageColumn(NamedTuple):
    """Where the index has one of each record's images."""

    name: str = "image0"
    item: int | None = None  # in a column of lists


FIRST_IMAGE = ImageColumn()


@dataclass
class IndexedFile:
    name: str
    index: Path | pa.Buffer  # an Arrow stream, in the cache or in memory
    info: IndexInfo
    limits: Limits
    root: DataPath = field(default=DataPath(""))  # of relative paths
    place: str = ""  # of a folder of images, in the folder that the user has named
    container: Container | None = field(default=None, repr=False)  # of refs with an offset
    index_again: Callable[[], "IndexedFile"] | None = field(default=None, repr=False)
    other_rows: np.ndarray | None = field(default=None, repr=False)  # True if of another split
    # In place of the index's columns whose images had to be sought.
    found_images: dict[str, pa.Array] = field(default_factory=dict, repr=False)
    has_several_splits: bool = False  # by its split column, with the other files'
    is_remote: bool = False  # its images are fetched from a server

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
        """Indexes its records anew, after their file or the cache has changed in mid-run."""
        if self.index_again is None:
            raise DataError(
                f"The cache's {self.index} was deleted while it was in use. Start again or resume, "
                "which rebuilds it."
            )
        again = DataPath(self.name, self.root.storage).expecting(self.index_again)
        if again.info.digest != self.info.digest:
            raise DataError(
                f"{self.name} has changed since this run began, and its images no longer go with "
                "the captions that were read. Put the earlier file back and resume, or resume with "
                'on_data_change="restart".'
            )
        return replace(self, index=again.index, container=again.container)

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker maps the index itself, instead of getting a copy."""
        return {name: value for name, value in vars(self).items() if name != "table"}

    def __len__(self) -> int:
        return self.info.records

    @property
    def state(self) -> str | None:
        """Changes whenever its records or their files' names may. None outside the cache."""
        if not isinstance(self.index, Path):
            return None
        return repr((self.index.parts[-3:-1], self.info.paths_digests, str(self.root), self.place))

    @property
    def image_columns(self) -> list[ImageColumn]:
        """The targets', the references' and the extra images'."""
        info = self.info
        columns = [ImageColumn(f"image{number}") for number in range(len(info.targets))]
        columns += [ImageColumn("references", item) for item in range(info.most_references)]
        return columns + [ImageColumn(EXTRA_IMAGE + name) for name in info.extra_images]

    def column(self, name: str) -> pa.ChunkedArray:
        return (
            pa.chunked_array([self.found_images[name]])
            if name in self.found_images
            else self.table[name]
        )

    def refs(self, column: ImageColumn = FIRST_IMAGE) -> pa.ChunkedArray:
        """An ImageRef for each record, or a null where it lacks that reference."""
        images = self.column(column.name)
        if column.item is None:
            return images
        return pa.chunked_array([_items_at(chunk, column.item) for chunk in images.chunks])

    def images(self, part: str, column: ImageColumn = FIRST_IMAGE) -> pa.ChunkedArray:
        """One field of `refs`, such as "path"."""
        return pc.struct_field(self.refs(column), part)

    def ref(self, row: int, column: ImageColumn = FIRST_IMAGE) -> ImageRef | None:
        cell = self.column(column.name)[row]
        if column.item is None:
            return ImageRef(**cell.as_py())
        return ImageRef(**cell[column.item].as_py()) if column.item < len(cell) else None

    def short_name(self, row: int) -> str:
        """Of a record, for the account."""
        return self.images("path")[row].as_py() if self.info.targets else f"row {row}"

    def file_name(self, ref: ImageRef) -> str:
        return str(self.root / ref.path) if ref.offset < 0 else f"{self.name}#{ref.path}"

    def file_names(self, column: ImageColumn = FIRST_IMAGE) -> Iterator[pa.StringArray]:
        """`file_name` for every record, in pieces."""
        for refs in self.refs(column).chunks:
            paths = without_secrets(pc.struct_field(refs, "path"))
            is_absolute = pc.starts_with(paths, "/")
            if contains(paths, b"://"):
                is_absolute = pc.or_(is_absolute, pc.match_substring(paths, "://"))
            folder = pc.if_else(is_absolute, "", str(self.root).rstrip("/") + "/")
            start = pc.if_else(pc.less(refs.field("offset"), 0), folder, f"{self.name}#")
            yield pc.binary_join_element_wise(start, paths, "")

    def target_files(self) -> list[str]:
        return self._loose_files(FIRST_IMAGE)

    def image_files(self) -> Iterator[str]:
        return (name for column in self.image_columns for name in self._loose_files(column))

    def first_captions(self) -> list[str]:
        return pc.list_element(self.table["captions"], 0).to_pylist()

    def keys(self, column: ImageColumn = FIRST_IMAGE) -> Iterator[np.ndarray]:
        """Each image's, in pieces. It is 0 where a record lacks that image."""
        for refs in self.refs(column).chunks:
            is_file = as_mask(pc.less(pc.struct_field(refs, "offset"), 0))
            keys = np.array(pc.struct_field(refs, "key").fill_null(0))
            if is_file.any():
                keys = np.where(is_file, hashes_of(self.portable_names(refs)), keys)
            yield keys

    def file_hashes(self, column: ImageColumn = FIRST_IMAGE) -> Iterator[np.ndarray]:
        """A hash of each image's full name, which two share only if they are the same file."""
        for refs, names in zip(self.refs(column).chunks, self.file_names(column), strict=True):
            is_named = as_mask(pc.less(pc.struct_field(refs, "offset"), 0))
            is_named = is_named | (as_mask(refs.is_valid()) & self.info.is_read_in_place)
            keys = np.asarray(pc.struct_field(refs, "key").fill_null(0))
            yield np.where(is_named, hashes_of_files(names), keys) if is_named.any() else keys

    def portable_names(self, refs: pa.StructArray) -> pa.StringArray:
        start = str(self.root) if self.index_again else ""  # an object has no place of its own
        return portable_names(refs.field("path").fill_null(""), start, self.place)

    def files_or_folders(self, most_files: int = 0, column: ImageColumn = FIRST_IMAGE) -> list[str]:
        """The files of one column of images; or if there are more than that, their folders."""

        def find() -> np.ndarray:
            files, folders = dict[str, None](), dict[str, None]()
            for refs in self.refs(column).chunks:
                paths = refs.field("path").filter(pc.less(pc.struct_field(refs, "offset"), 0))
                if len(files) <= most_files:
                    files |= dict.fromkeys(paths.unique().to_pylist())
                folders |= dict.fromkeys(split_at_last(paths, "/")[0].unique().to_pylist())
            return np.array(list(files if len(files) <= most_files else folders), str)

        state = self.state if len(self) >= MANY_RECORDS else None
        return kept("files or folders", state, (most_files, column), find).tolist()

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

    def _loose_files(self, column: ImageColumn) -> list[str]:
        """Their full names."""
        if not self.info.targets or (pc.min(self.images("offset", column)).as_py() or 0) >= 0:
            return []
        names = (with_normal_folders(own.drop_null()) for own in self.file_names(column))
        return [name for piece in names for name in piece.to_pylist()]


def _items_at(lists: pa.ListArray, item: int) -> pa.StructArray:
    starts = lists.offsets.to_numpy()
    return lists.values.take(pa.array(starts[:-1] + item, mask=np.diff(starts) <= item))
