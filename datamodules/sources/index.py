"""Turns a reader's records into a columnar index, with a digest of their content."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.sources.account import Account
from datamodules.sources.records import WEIGHTS, IndexRow, ReadContext, to_columns

IndexRows = Iterable[IndexRow | pa.RecordBatch]  # a reader may give whole columns where it can


def write_index(records: IndexRows, context: ReadContext, sink: IO[bytes], *, is_kept: bool) -> str:
    """Writes an Arrow stream to `sink`, a piece at a time, and returns the digest."""
    digest, writer = _Digest(), None
    for batch in _batches(records, context):
        paths = (batch[name] for name in batch.schema.names if name.startswith("path"))
        if is_kept and any(without_secrets(own) != own for own in paths):
            raise HoldsSecrets
        if writer is None:
            writer = pa.ipc.new_stream(sink, batch.schema)
        digest.update(batch, len(context.info.images))
        writer.write_batch(batch)
        context.info.records += len(batch)
        context.info.has_splits |= batch["split"].null_count < len(batch)
    if writer is None:
        raise NoRecords(context.name, context.info.account)
    writer.close()
    pa.default_memory_pool().release_unused()
    return digest.hexdigest()


class HoldsSecrets(Exception):
    """Its paths are signed URLs, which must not be written to a disk."""


def without_secrets(paths: pa.StringArray) -> pa.StringArray:
    if not _has_urls(paths):
        return paths
    paths = pc.replace_substring_regex(paths, r"^(\w+://[^?]*)\?.*", r"\1")
    login = r"^(https?://)[^/]*@|^(\w+://)[^/\[]*:(?:[^/]*|\d*[^\d/][^@]*)@"
    return pc.replace_substring_regex(paths, login, r"\1\2")


def _has_urls(paths: pa.StringArray) -> bool:
    return b"://" in (paths.buffers()[2] or pa.py_buffer(b"")).to_pybytes()


class NoRecords(DataError):
    """A file is sound but empty, which is no fault in one shard among many."""

    def __init__(self, name: str, account: Account | None = None) -> None:
        super().__init__(name, account)
        self.name, self.account = name, account or Account()

    def __str__(self) -> str:
        left_out = self.account.left_out
        reasons = "".join(f" ({own.count} {why})" for why, own in left_out.items())
        remedies = " ".join(own.remedy for own in left_out.values() if own.remedy)
        remedies = remedies or "Check that it is the right file, and not empty."
        return f"{self.name} holds no records{reasons}. {remedies}"


def _batches(records: IndexRows, context: ReadContext) -> Iterator[pa.RecordBatch]:
    for are_rows, run in groupby(records, lambda each: isinstance(each, IndexRow)):
        if are_rows:
            while piece := list(islice(run, 20_000)):
                yield to_columns(piece, context.options.wanted)
        else:
            yield from run


class _Digest:
    """One running hash per column, so that it does not matter where batches end.

    Checkpoints hold it, so what goes into it, and in which order, must stay as it is.
    """

    def __init__(self) -> None:
        self._hashes = defaultdict(hashlib.sha256)  # type: ignore[var-annotated]

    def update(self, batch: pa.RecordBatch, images: int) -> None:
        self._add("captions", pc.list_value_length(batch["captions"]).to_numpy())
        self._add_text("text", batch["captions"].flatten())
        self._add("label", batch["label"].to_numpy())
        for slot in range(images):
            self._add_text(f"path{slot}", _portable(batch[f"path{slot}"]))
            self._add(f"length{slot}", batch[f"length{slot}"].to_numpy())
        if WEIGHTS in batch.schema.names:
            self._add(WEIGHTS, batch[WEIGHTS].flatten().to_numpy())

    def hexdigest(self) -> str:
        return hashlib.sha256(b"".join(h.digest() for h in self._hashes.values())).hexdigest()

    def _add_text(self, name: str, texts: pa.StringArray) -> None:
        _, offsets, data = texts.buffers()
        ends = np.frombuffer(offsets, np.int32)[texts.offset : texts.offset + len(texts) + 1]
        self._add(name + " lengths", np.diff(ends))
        self._add(name, memoryview(data or b"")[ends[0] : ends[-1]])

    def _add(self, name: str, data: np.ndarray | memoryview) -> None:
        self._hashes[name].update(data)


def _portable(paths: pa.StringArray) -> pa.StringArray:
    """Absolute paths change when a data set moves, so only their last part counts."""
    absolute = pc.or_(pc.starts_with(paths, "/"), pc.equal(pc.find_substring(paths, ":/"), 1))
    if _has_urls(paths):
        absolute, paths = pc.or_(absolute, pc.match_substring(paths, "://")), without_secrets(paths)
    if not pc.any(absolute).as_py():
        return paths
    names = pc.list_element(
        pc.split_pattern(
            pc.binary_join_element_wise("", paths, "/"), "/", max_splits=1, reverse=True
        ),
        1,
    )
    return pc.if_else(absolute, names, paths)
