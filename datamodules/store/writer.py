"""Writes into a store so that a stop at any moment leaves the previous one whole."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from datamodules.errors import DataError
from datamodules.store.manifest import CONTENT, MANIFEST, MARKER, Manifest, is_store


class StoreWriter:
    def __init__(self, root: Path) -> None:
        self.root, self.scratch = root, root / MARKER / "scratch"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the folder a store, or refuses it, and keeps other packs out meanwhile."""
        root = self.root
        if root.exists() and not is_store(root) and (not root.is_dir() or any(root.iterdir())):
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
        """The store's own files in a sub-folder, whether the manifest lists them or not."""
        names = (f"{folder}/{name}" for name in os.listdir(self.root / folder))
        return sorted(filter(CONTENT.fullmatch, names))

    def add_shard(self, data: bytes) -> str:
        return self._add("shards/{}.safetensors", data)

    def add_table(self, table: pa.Table) -> str:
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink)
        return self._add("index/{}.parquet", sink.getvalue().to_pybytes())

    def commit(self, manifest: Manifest) -> None:
        self._write(MANIFEST, manifest.dumps().encode())
        for name in {*self.files("shards"), *self.files("index")} - set(manifest.bytes):
            (self.root / name).unlink()

    def _add(self, pattern: str, data: bytes) -> str:
        name = pattern.format(hashlib.sha256(data).hexdigest())
        self._write(name, data)
        return name

    def _write(self, name: str, data: bytes) -> None:
        partial = self.scratch / uuid.uuid4().hex
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.root / name)
        finally:
            partial.unlink(missing_ok=True)
