"""Writes a layout's records as an index, with digests of their content."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128

from datamodules.errors import DataError
from datamodules.sources.account import Account
from datamodules.sources.fields import REFERENCE
from datamodules.sources.paths import contains, leads_outside, split_at_last, without_secrets
from datamodules.sources.reading import IndexInfo, ReadContext, ReadOptions
from datamodules.sources.tables.images import IMAGE_TYPE
from datamodules.sources.tables.records import CELLS, WEIGHTS, records_of
from datamodules.sources.tables.rows import Rows

_ROWS_IN_A_PIECE = 1 << 13  # at least, since finding a row takes longer with each piece


def write_index(
    rows: Iterable[Rows], context: ReadContext, sink: IO[bytes], *, is_kept: bool
) -> None:
    """Writes an Arrow stream to `sink`, a piece at a time, and completes `context.info`."""
    info, digests, writer = context.info, _Digests(context.options), None
    for batch in _in_pieces(records_of(rows, context)):
        images = image_columns(batch)
        paths = [column.field("path") for column in images.values()]
        info.has_outside_paths |= any(map(leads_outside, paths))
        if is_kept and any(without_secrets(own) != own for own in paths):
            raise HoldsSecrets
        writer = writer or pa.ipc.new_stream(sink, batch.schema)
        digests.update(batch, images)
        writer.write_batch(batch)
        info.records += len(batch)
        info.has_splits |= batch["split"].null_count < len(batch)
        if len(images.get("references", ())):
            most = pc.max(batch["references"].value_lengths()).as_py()
            info.most_references = max(info.most_references, most)
    if writer is None:
        raise NoRecords(context.name, info.account)
    writer.close()
    digests.write_into(info)
    pa.default_memory_pool().release_unused()


def image_columns(batch: pa.RecordBatch) -> dict[str, pa.StructArray]:
    """By name, with the references of all rows end to end."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    images = {name: column for name, column in columns.items() if column.type == IMAGE_TYPE}
    return images | ({"references": columns["references"].flatten()} if images else {})


class HoldsSecrets(Exception):
    """Its paths are signed URLs, which must not be written to a disk."""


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


def _in_pieces(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    waiting: list[pa.RecordBatch] = []
    for batch in filter(len, batches):
        waiting.append(batch)
        if sum(map(len, waiting)) >= _ROWS_IN_A_PIECE:
            yield from pa.Table.from_batches(waiting).combine_chunks().to_batches()
            waiting = []
    if waiting:
        yield from pa.Table.from_batches(waiting).combine_chunks().to_batches()


class _Digests:
    def __init__(self, options: ReadOptions) -> None:
        # Checkpoints hold the first, so what goes into it, and in which order, must stay as it is.
        self._of_records = _Digest(hashlib.sha256)
        self._of_others = defaultdict[str, _Digest](lambda: _Digest(xxh3_128))
        self._of_paths = defaultdict[str, _Digest](lambda: _Digest(xxh3_128))
        self._counts_references = options.pairs and not any(
            image.name == REFERENCE for image in options.wanted.all_images
        )

    def update(self, batch: pa.RecordBatch, images: dict[str, pa.StructArray]) -> None:
        records = self._of_records
        records.add("captions", batch["captions"].value_lengths().to_numpy())
        records.add_text("text", batch["captions"].flatten())
        records.add("label", batch["label"].to_numpy())
        for name in sorted(images, key=lambda name: (name[:5] != "image", name)):
            paths, is_target = images[name].field("path"), name.startswith("image")
            if len(paths):
                is_counted = is_target or (name == "references" and self._counts_references)
                digest = records if is_counted else self._of_others[name]
                digest.add_text(name, _portable(paths))
                digest.add(f"{name} bytes", images[name].field("length").to_numpy())
                self._of_paths[name].add_text("paths", paths)
                self._of_paths[name].add("stated", images[name].field("height").to_numpy())
        if "references" in images:
            counts = batch["references"].value_lengths().to_numpy()
            self._of_others["references"].add("counts", counts)
        for name in (name for name in batch.schema.names if name.startswith(CELLS)):
            self._of_others[name].add_text(name, batch[name].field("text").fill_null(""))
        if WEIGHTS in batch.schema.names:
            records.add(WEIGHTS, batch[WEIGHTS].flatten().to_numpy())

    def write_into(self, info: IndexInfo) -> None:
        info.digest = self._of_records.text()
        info.digests = {name: digest.text() for name, digest in self._of_others.items()}
        info.paths_digests = {name: digest.text() for name, digest in self._of_paths.items()}


class _Digest:
    """One running hash for each column, so that it does not matter where batches end."""

    def __init__(self, new_hash: Callable[[], Any]) -> None:
        self._hashes = defaultdict[str, Any](new_hash)

    def add(self, name: str, data: np.ndarray | memoryview) -> None:
        self._hashes[name].update(data)

    def add_text(self, name: str, texts: pa.StringArray) -> None:
        _, offsets, data = texts.buffers()
        ends = np.frombuffer(offsets, np.int32)[texts.offset : texts.offset + len(texts) + 1]
        self.add(name + " lengths", np.diff(ends))
        self.add(name, memoryview(data or b"")[ends[0] : ends[-1]])

    def text(self) -> str:
        return hashlib.sha256(b"".join(own.digest() for own in self._hashes.values())).hexdigest()


def _portable(paths: pa.StringArray) -> pa.StringArray:
    """Absolute paths change when a data set moves, so only their last part counts."""
    absolute = pc.or_(pc.starts_with(paths, "/"), pc.equal(pc.find_substring(paths, ":/"), 1))
    if contains(paths, b"://"):
        absolute, paths = pc.or_(absolute, pc.match_substring(paths, "://")), without_secrets(paths)
    return (
        pc.if_else(absolute, split_at_last(paths, "/")[1], paths)
        if pc.any(absolute).as_py()
        else paths
    )
