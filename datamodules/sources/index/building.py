"""Indexes one file or one folder of images, unless the cache has it already."""

import io
import json
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from datamodules.errors import DataError
from datamodules.io.cache.entries import cached, entry_of
from datamodules.io.cache.indexes import (
    cached_index,
    state_by_content,
    state_of,
    state_of_many,
    unbundle,
)
from datamodules.io.failures import while_away
from datamodules.io.storage import DataPath
from datamodules.sources.account import Account
from datamodules.sources.discovery.file_kinds import is_image
from datamodules.sources.index.containers import FileContainer
from datamodules.sources.index.embedded import IMAGES, INDEX, EmbeddedImages
from datamodules.sources.index.mapped import IndexedFile
from datamodules.sources.index.shared_images import are_shared, share
from datamodules.sources.index.writing import HoldsSecrets, NoRecords, write_index
from datamodules.sources.layouts.folders import images
from datamodules.sources.layouts.registry import read_file
from datamodules.sources.reading import Folder, ImageRef, IndexInfo, ReadContext, ReadOptions
from datamodules.sources.tables.rows import Rows

Read = Callable[[ReadContext], Iterable[Rows]]


@dataclass(frozen=True)
class FileToIndex:
    path: DataPath
    options: ReadOptions

    @property
    def entry(self) -> Path:
        """In the cache, once it is indexed."""
        return entry_of(
            INDEX, str(self.path), state_of([self.path]), _variant(self.path, self.options)
        )

    @property
    def stays_on_server(self) -> bool:
        """Whether it is read by ranges, so that its index is all that a node needs of it."""
        return self.path.suffix == ".tar" and self.path.is_read_by_range

    @property
    def can_be_passed_on(self) -> bool:
        """Whether another node can take over its index, and need not read the file."""
        return self.stays_on_server or are_shared(self.path)

    def index(self) -> None:
        with suppress(NoRecords):
            index_file(self.path, self.options)

    def adopt(self, bundle: bytes) -> None:
        """Takes over the entry that another rank has made."""
        fill = partial(unbundle, io.BytesIO(bundle))
        cached(
            INDEX, str(self.path), state_of([self.path]), _variant(self.path, self.options), fill
        )


def index_file(path: DataPath, options: ReadOptions) -> IndexedFile:
    version = path.version()
    indexed = cached_index_of(str(path), path, state_of([path]), partial(read_file, path), options)
    if indexed.info.is_read_in_place:
        indexed.container = FileContainer(path, path, version)
    indexed.index_again = partial(index_file, path, options)
    return indexed


def index_folder(folder: Folder, options: ReadOptions) -> IndexedFile:
    root = folder.root

    def index() -> IndexedFile:
        names = folder.files if root.threads else ["", *folder.files]  # for an empty class folder
        state = state_of_many(list(map(folder.path, names))) + folder.keyed
        if not root.lists_versions:
            state += state_by_content([folder.path(n) for n in folder.files if not is_image(n)])
        return cached_index_of(str(root), root, state, partial(images.read, folder), options)

    indexed = while_away(index, options.storage.retry_seconds, lambda: not root.exists())
    indexed.index_again = partial(index_folder, folder, options)
    return indexed


def cached_index_of(
    name: str, source: DataPath | None, state: str, read: Read, options: ReadOptions
) -> IndexedFile:
    def build(entry: Path) -> None:
        embedded = EmbeddedImages(
            entry, options.limits, may_link=not (source and are_shared(source))
        )
        context = ReadContext(name, options, embedded.keep)
        # That a shard is empty is kept too, or it would be read at every start.
        with closing(embedded), (entry / INDEX).open("wb") as index, suppress(NoRecords):
            write_index(read(context), context, index, is_kept=True)
        if source and are_shared(source) and (entry / IMAGES).exists():
            context.info.shared_images = share(entry / IMAGES, options.storage)
        (entry / "info.json").write_text(json.dumps(asdict(context.info)))

    try:
        entry = cached_index(INDEX, source, state, _variant(source, options), build)
    except HoldsSecrets:
        return index_in_memory(ReadContext(name, options, partial(_refuse_to_embed, name)), read)
    content = json.loads((entry / "info.json").read_text())
    info = IndexInfo(**content | {"account": Account.from_json(content["account"])})
    if not info.records:
        raise NoRecords(name, info.account)
    copy, index = (DataPath.of(entry / file, options.storage) for file in (IMAGES, INDEX))
    if info.shared_images:
        copy = index = options.storage.index_folder / info.shared_images
        if not copy.is_file():  # it is named by its content, so the same one is made again
            with TemporaryDirectory(dir=entry.parent) as folder:
                build(Path(folder))
    container = FileContainer(copy, index, index.version())
    return IndexedFile(name, entry / INDEX, info, options.limits, container=container)


def _variant(source: DataPath | None, options: ReadOptions) -> object:
    """What tells the cache's entries for one file apart."""
    return (options, "images in index_dir") if source and are_shared(source) else options


def index_in_memory(context: ReadContext, read: Read) -> IndexedFile:
    write_index(read(context), context, index := io.BytesIO(), is_kept=False)
    return IndexedFile(context.name, pa.py_buffer(index.getvalue()), context.info, context.limits)


def _refuse_to_embed(name: str, *cell: object) -> ImageRef:
    raise DataError(f"{name} has both embedded images and signed URLs. Give it only one kind.")
