"""The keys of the items that a dataset needs, and of those that a store already has."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from datamodules.io.threads import map_in_threads
from datamodules.pack.database import Place
from datamodules.pack.items import EXTRAS, DatasetItems
from datamodules.store.shards import is_intact, keys_in
from datamodules.store.writer import StoreWriter

Task = tuple[str, np.ndarray]


def hashing_tasks(items: DatasetItems) -> list[Task]:
    tasks = [(EXTRAS, np.zeros(1, int))]
    for name, split in items.splits.items():
        records = split.records.indices
        tasks += [(name, records[start : start + 64]) for start in range(0, len(records), 64)]
    return tasks


def hash_records(
    items: DatasetItems, tasks: Sequence[Task], threads: int, quiet: bool
) -> Iterator[dict[str, Any]]:
    """`DatasetItems.hash_record` of each record."""

    def run(task: Task) -> list[dict[str, Any]]:
        return [items.hash_record(task[0], index) for index in task[1].tolist()]

    total = sum(len(records) for _, records in tasks)
    with tqdm(desc="Hashing", total=total, unit="record", delay=1, disable=quiet) as progress:
        for rows in map_in_threads(run, tasks, threads):
            progress.update(len(rows))
            yield from rows


def stored_items(writer: StoreWriter, shards: Sequence[str], quiet: bool) -> Iterator[Place]:
    """The items in those shards that pass their checksum."""
    for name in tqdm(shards, "Verifying", unit="shard", delay=1, disable=quiet):
        if is_intact(path := writer.root / name):
            for row, key in enumerate(keys_in(path)):
                yield Place(key.tobytes().hex(), name, row)
