"""Divides the items that a store lacks into shards, and says what they will take."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from datamodules.errors import DataError
from datamodules.io.versions import readable
from datamodules.pack.database import TEXTS, PackDatabase
from datamodules.pack.encode import ShardMaker
from datamodules.store.writer import StoreWriter

log = logging.getLogger(__name__)

_SHARD_BYTES, _SHARD_ROWS = 1 << 27, 8192


class Job(NamedTuple):
    """One shard's items. Jobs do not depend on the number of ranks, so neither do the shards."""

    is_image: bool
    items: Sequence[Sequence[Any]]  # the fields of each Item
    bytes: int


def make_jobs(maker: ShardMaker, database: PackDatabase, shard_size: int | None) -> Iterator[Job]:
    for bucket in sorted(database.counts(), key=lambda each: each == TEXTS):
        is_image = bucket != TEXTS
        each = maker.row_bytes(database.lacking(bucket), is_image)
        rows = shard_size or min(max(1, _SHARD_BYTES // each), _SHARD_ROWS)
        items = database.lacking(bucket)
        while piece := list(islice(items, rows)):
            yield Job(is_image, piece, each * len(piece))


def announced(
    jobs: Iterator[Job], database: PackDatabase, writer: StoreWriter, quiet: bool
) -> Iterator[Job]:
    """The jobs; and after the last, before any has begun, a refusal if they cannot fit."""
    images = texts = size = 0
    for job in jobs:
        images += len(job.items) * job.is_image
        texts += len(job.items) * (not job.is_image)
        size += job.bytes
        yield job
    counts, free = database.counts(), writer.free_bytes()
    all_texts = counts.pop(TEXTS, 0)
    room = "" if free is None else f" of disk; {readable(free)} is free"
    if not quiet:
        log.info(
            f"To encode: {images} of {sum(counts.values())} images and {texts} of {all_texts} "
            f"prompts. That takes about {readable(size)}{room}."
        )
    if free is not None and size > free:
        raise DataError(f"{writer.root} has too little room. Make some, or use --dtype float16.")
