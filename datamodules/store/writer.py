"""Writes into a store so that a stop at any moment leaves the previous one whole."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from datamodules.errors import DataError
from datamodules.io.cache.entries import cache_folder
from datamodules.io.storage import DataPath, versions_of
from datamodules.sources.keys import hash_of
from datamodules.store.info import CONTENT, INFO, MARKER, StoreInfo, is_store
from datamodules.store.shards import checksum

_GROUP_ROWS = 8192


class StoreWriter:
    """Files are finished in a scratch folder on a disk, and then moved or uploaded."""

    def __init__(self, root: DataPath) -> None:
        self.root, self._own_folder = root, Path(root.text) / MARKER
        if root.url:
            self._own_folder = cache_folder() / "packs" / f"{hash_of(root.text):x}"
        self.scratch = self._own_folder / "scratch"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the folder a store, or refuses it, and keeps other packs out meanwhile.

        At a URL the lock holds only for this machine. Another's pack does no harm there: no file
        but store.json is ever changed, and that is written last, whole.
        """
        root = self.root
        is_empty = not root.exists() or (root.is_folder() and not any(root.listing(hidden=True)))
        if not is_empty and not is_store(root):
            raise DataError(
                f"{root} is neither empty nor a store of `t2i pack`, so it is left alone. "
                "Give --out a new folder."
            )
        self._own_folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._own_folder / "lock").acquire(timeout=0)
        except Timeout:
            raise DataError(f"Another `t2i pack` is writing to {root}. Wait for it.") from None
        with lock:
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir()
            if root.url:  # where there are no empty folders
                self._write(f"{MARKER}/begun", lambda file: file.write(b"t2i pack\n"))
            yield
            shutil.rmtree(self.scratch, ignore_errors=True)

    def files(self, folder: str) -> list[str]:
        """The store's own files in a sub-folder, whether store.json lists them or not."""
        self.root.storage.servers.forget()
        names = (self.root / folder).listing().files if (self.root / folder).is_folder() else []
        return list(filter(CONTENT.fullmatch, (f"{folder}/{name}" for name in names)))

    def sizes(self, names: list[str]) -> dict[str, int]:
        self.root.storage.servers.forget()
        sizes = {}
        for name, version in zip(
            names, versions_of([self.root / own for own in names]), strict=True
        ):
            if version is None:
                raise DataError(
                    f"{self.root / name} was deleted during this pack, perhaps by another one with "
                    "--prune. Run this command again, alone."
                )
            sizes[name] = version.size
        return sizes

    def free_bytes(self) -> int | None:
        return None if self.root.url else shutil.disk_usage(self.root.text).free

    def add_shard(self, data: bytes) -> str:
        return self._write("shards/{}.safetensors", lambda file: file.write(data))

    def add_table(self, schema: pa.Schema, rows: Iterator[dict[str, Any]]) -> str:
        def fill(file: IO[bytes]) -> None:
            with pq.ParquetWriter(file, schema) as table:
                while piece := list(islice(rows, _GROUP_ROWS)):
                    table.write_batch(pa.RecordBatch.from_pylist(piece, schema))

        return self._write("index/{}.parquet", fill)

    def commit(self, info: StoreInfo) -> None:
        self._write(INFO, lambda file: file.write(info.dumps().encode()))

    def unused_bytes(self, info: StoreInfo, prune: bool) -> int:
        """Of the files that earlier packs left. With `prune`, they are deleted."""
        names = {*self.files("shards"), *self.files("index")} - set(info.bytes)
        size = sum(self.sizes(sorted(names)).values())
        for name in names if prune else ():
            (self.root / name).remove()
        return size

    def _write(self, pattern: str, fill: Callable[[IO[bytes]], object]) -> str:
        """The file appears whole or not at all. `{}` in its name becomes its checksum."""
        partial = self.scratch / uuid.uuid4().hex
        try:
            with partial.open("wb") as file:
                fill(file)
            name = pattern.format(checksum(DataPath.of(partial)))
            (self.root / name).receive(partial)
        finally:
            partial.unlink(missing_ok=True)
        return name
