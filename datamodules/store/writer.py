"""Writes into a store so that a stop at any moment leaves the previous one whole."""

import os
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
from datamodules.io.files.whole import publish
from datamodules.io.storage import DataPath
from datamodules.store.info import CONTENT, INFO, MARKER, StoreInfo, is_store
from datamodules.store.shards import checksum

_GROUP_ROWS = 8192


class StoreWriter:
    def __init__(self, root: Path) -> None:
        self.root, self.scratch = root, root / MARKER / "scratch"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the folder a store, or refuses it, and keeps other packs out meanwhile."""
        root = self.root
        if (
            root.exists()
            and not is_store(DataPath.of(root))
            and (not root.is_dir() or any(root.iterdir()))
        ):
            raise DataError(
                f"{root} is neither empty nor a store of `t2i pack`, so it is left alone. "
                "Give --out a new folder."
            )
        (root / MARKER).mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(root / MARKER / "lock").acquire(timeout=0)
        except Timeout:
            raise DataError(f"Another `t2i pack` is writing to {root}. Wait for it.") from None
        with lock:
            shutil.rmtree(self.scratch, ignore_errors=True)
            for folder in (self.scratch, root / "shards", root / "index"):
                folder.mkdir(exist_ok=True)
            yield
            shutil.rmtree(self.scratch, ignore_errors=True)

    def files(self, folder: str) -> list[str]:
        """The store's own files in a sub-folder, whether store.json lists them or not."""
        names = (f"{folder}/{name}" for name in os.listdir(self.root / folder))
        return sorted(filter(CONTENT.fullmatch, names))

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
        size = sum((self.root / name).stat().st_size for name in names)
        for name in names if prune else ():
            (self.root / name).unlink()
        return size

    def _write(self, pattern: str, fill: Callable[[IO[bytes]], object]) -> str:
        """The file appears whole or not at all. `{}` in its name becomes its checksum."""
        partial = self.scratch / uuid.uuid4().hex
        try:
            with partial.open("wb") as file:
                fill(file)
            name = pattern.format(checksum(DataPath.of(partial)))
            publish(partial, self.root / name)
        finally:
            partial.unlink(missing_ok=True)
        return name
