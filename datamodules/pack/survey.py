"""What a source needs stored, and what a store already has."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from datamodules.load.workers import Workers
from datamodules.pack.contents import EXTRAS, Contents
from datamodules.store.shards import KEYS, is_intact, map_shard
from datamodules.store.writer import StoreWriter

_STRINGS = pa.list_(pa.large_string())
RECORDS = pa.schema(
    {
        "split": pa.string(),
        "hash": pa.string(),
        "problem": pa.string(),
        **dict.fromkeys(("index", "height", "width", "label"), pa.int32()),
        **dict.fromkeys(("images", "texts", "prompts"), _STRINGS),
    }
)
# Where each item is stored, or why it could not be.
PLACES = pa.schema(
    {"key": pa.large_string(), "file": pa.large_string(), "row": pa.int32(), "problem": pa.string()}
)

Task = tuple[str, np.ndarray]


def survey_tasks(contents: Contents) -> list[Task]:
    tasks = [(EXTRAS, np.zeros(1, int))]
    for name, split in contents.splits.items():
        records = split.pool.records
        tasks += [(name, records[start : start + 64]) for start in range(0, len(records), 64)]
    return tasks


def survey(contents: Contents, tasks: Any, threads: int, quiet: bool) -> Iterator[list[dict]]:
    """Rows of RECORDS."""

    def run(task: Task) -> list[dict]:
        return [contents.survey(task[0], index) for index in task[1].tolist()]

    total = sum(len(records) for _, records in tasks)
    with tqdm(desc="Hashing", total=total, unit="record", delay=1, disable=quiet) as progress:
        for rows in Workers(run, threads, processes=False).map(tasks):
            progress.update(len(rows))
            yield rows


def stock(writer: StoreWriter, shards: Any, quiet: bool) -> Iterator[list[dict]]:
    """Rows of PLACES for the items in those shards that pass their checksum."""
    for name in tqdm(shards, "Verifying", unit="shard", delay=1, disable=quiet):
        if is_intact(writer.root / name):
            keys = map_shard(writer.root / name)[KEYS]
            yield [{"key": k.tobytes().hex(), "file": name, "row": n} for n, k in enumerate(keys)]


def distinct_items(records: pa.Table, column: str) -> pa.Table:
    """The first use of each key in a list column: its split, record and number, and the key."""
    lists = records[column].combine_chunks()
    keys, parents = lists.flatten(), pc.list_parent_indices(lists).to_numpy()
    first = pc.index_in(pc.unique(keys), keys).to_numpy()
    owners = records.select(["split", "index"]).take(parents[first])
    numbers = first - lists.offsets.to_numpy()[parents[first]]
    columns = {"split": owners["split"], "record": owners["index"], "number": numbers}
    if column == "texts":
        columns["prompt"] = pc.list_flatten(records["prompts"]).take(first)
    return pa.table({**columns, "key": keys.take(first)})
