"""What a source needs stored, and what a store already has."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from datamodules.load.workers import Workers
from datamodules.pack.contents import EXTRAS, Contents
from datamodules.pack.ledger import Place
from datamodules.store.shards import KEYS, is_intact, map_shard
from datamodules.store.writer import StoreWriter

Task = tuple[str, np.ndarray]


def survey_tasks(contents: Contents) -> list[Task]:
    tasks = [(EXTRAS, np.zeros(1, int))]
    for name, split in contents.splits.items():
        records = split.pool.records
        tasks += [(name, records[start : start + 64]) for start in range(0, len(records), 64)]
    return tasks


def survey(
    contents: Contents, tasks: Sequence[Task], threads: int, quiet: bool
) -> Iterator[dict[str, Any]]:
    """`Contents.survey` of each record."""

    def run(task: Task) -> list[dict[str, Any]]:
        return [contents.survey(task[0], index) for index in task[1].tolist()]

    total = sum(len(records) for _, records in tasks)
    with tqdm(desc="Hashing", total=total, unit="record", delay=1, disable=quiet) as progress:
        for rows in Workers(run, threads, processes=False).map(tasks):
            progress.update(len(rows))
            yield from rows


def stock(writer: StoreWriter, shards: Sequence[str], quiet: bool) -> Iterator[Place]:
    """The items in those shards that pass their checksum."""
    for name in tqdm(shards, "Verifying", unit="shard", delay=1, disable=quiet):
        if is_intact(writer.root / name):
            for row, key in enumerate(map_shard(writer.root / name)[KEYS]):
                yield Place(key.tobytes().hex(), name, row)
