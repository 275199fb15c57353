"""What grows with the rows: the first indexing, a later set-up, memory, and stand-ins."""

import json
import logging
import multiprocessing
import os
import shutil
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from PIL import Image

from benchmarks.measure import Contender, compare, watching_memory
from datamodules import ImageTextDataModule, PackedDataModule
from datamodules.io.storage import DataPath
from datamodules.pack.encoders import Settings
from datamodules.pack.packer import pack
from datamodules.plan.batching import Batching
from datamodules.plan.buckets import Buckets
from datamodules.plan.dealing import BucketedRecords
from datamodules.plan.schedules import SingleSchedule
from datamodules.store.info import StoreInfo
from datamodules.store.shards import checksum
from datamodules.store.writer import StoreWriter

FEW, MILLION = 5000, 1_000_000
WORDS = "a an old red quiet harbour forest portrait of with at dawn, dusk oil photo light"
OPTIONS = {
    "val_fraction": {"val_fraction": 0.01},
    "exclude": {"exclude": [f"{n:09}.ppm" for n in range(1, 4000, 4)]},
    "filters": {"filters": [["aesthetic", ">", 1], ["width", ">=", 410]]},
}
OPTIONS["all three"] = {name: value for own in OPTIONS.values() for name, value in own.items()}


def rows(count: int) -> Iterator[pa.Table]:
    """Each has a file of its own, and a prompt of about 130 bytes."""
    draw = np.random.default_rng(0)
    prompts = pa.array([" ".join(draw.choice(WORDS.split(), 24)) for _ in range(1000)])
    for start in range(0, count, MILLION):
        numbers = np.arange(start, min(count, start + MILLION))
        names = pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 9, "0")
        yield pa.table(
            {
                "img_path": pc.binary_join_element_wise("images/", names, ".ppm", ""),
                "prompt": pc.binary_join_element_wise(prompts.take(numbers % 1000), names, " "),
                "width": draw.integers(400, 1200, len(numbers)),
                "height": draw.integers(400, 1200, len(numbers)),
                "aesthetic": draw.uniform(0, 10, len(numbers)).round(3),
            }
        )


def write_parquet(folder: Path, count: int) -> Path:
    with pq.ParquetWriter(path := folder / f"{count}.parquet", next(rows(1)).schema) as writer:
        for table in rows(count):
            writer.write_table(table)
    return path


def run(photos: list[Path], folder: Path) -> None:
    (folder / "images").mkdir()
    Image.new("RGB", (8, 8)).save(folder / "images/000000000.ppm")
    manifests = {count: write_parquet(folder, count) for count in (FEW, MILLION, 10 * MILLION)}
    first_indexing(manifests[MILLION])
    selections(manifests)
    plans()
    stand_ins(manifests)
    stores(folder)


def first_indexing(parquet: Path) -> None:
    (table,) = rows(MILLION)
    pyarrow.csv.write_csv(table, parquet.with_suffix(".csv"))
    with parquet.with_suffix(".jsonl").open("w") as file:
        for batch in table.to_batches(10_000):
            file.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())

    def indexing(suffix: str) -> Contender:
        def work() -> int:
            ImageTextDataModule(parquet.with_suffix(suffix), buckets=8).setup("fit")
            return MILLION

        return {"": lambda: work}

    def parsing() -> int:
        with parquet.with_suffix(".jsonl").open() as file:
            return len([json.loads(line) for line in file])

    contenders = {suffix: indexing(suffix) for suffix in (".jsonl", ".parquet", ".csv")}
    compare(
        "First indexing of 1M rows: rows",
        contenders | {"json.loads for each line": {"": lambda: parsing}},
        tidy=lambda: shutil.rmtree(os.environ["T2I_CACHE_DIR"], ignore_errors=True),
        first_is_baseline=True,
    )


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as fresh:
        return fresh.submit(function, *arguments).result()


def start(kind: type, path: Path, options: dict[str, Any]) -> tuple[float, float, float]:
    """(seconds of set-up, its peak of memory in bytes, private bytes while training)."""
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    began = time.perf_counter()
    with watching_memory() as marks:
        (data := kind(path, num_workers=2, **options)).setup("fit")
    seconds, peak = time.perf_counter() - began, max(marks) - marks[0]
    if kind is ImageTextDataModule:  # to spare ten million files, all records get the one image
        source = data.open_dataset().first_split.source
        picture = source.picture(0, 0)
        source.picture = lambda index, slot: picture
    batches = iter(data.train_dataloader())
    for _ in islice(batches, 50):
        pass
    family = [psutil.Process(), *psutil.Process().children()]
    private = sum(anonymous_bytes(process.pid) for process in family)
    batches.close()
    data.teardown()
    return seconds, peak, private


def anonymous_bytes(process: int) -> int:
    """Its share of the memory that no file backs."""
    words = Path(f"/proc/{process}/smaps_rollup").read_text().split()
    return int(words[words.index("Pss_Anon:") + 1]) * 1024


def report(title: str, kind: type, paths: dict[int, Path], options: dict[str, Any]) -> None:
    *_, base = in_new_process(start, kind, paths[FEW], options)
    for count in list(paths)[1:]:
        first, first_peak, first_private = in_new_process(start, kind, paths[count], options)
        later, peak, private = in_new_process(start, kind, paths[count], options)
        print(
            f"  {title:13}{count // MILLION:3}M  first {first:5.1f} s, {first_peak / 1e6:5.0f} MB, "
            f"{(first_private - base) / count:4.1f} B   later {later:4.2f} s, "
            f"{peak / 1e6:4.0f} MB, {(private - base) / count:4.1f} B",
            flush=True,
        )


def selections(manifests: dict[int, Path]) -> None:
    print("\nSet-up; its private peak; private bytes a row of a rank with 2 workers")
    for title, options in OPTIONS.items():
        report(title, ImageTextDataModule, manifests, options)


def plans() -> None:
    def schedule(count: int) -> SingleSchedule:
        sizes = np.random.default_rng(0).integers(400, 1200, (count, 2), np.int32)
        records = BucketedRecords(np.arange(count, dtype=np.int32), buckets, buckets.assign(sizes))
        return SingleSchedule([records], 0)

    def planning(own: SingleSchedule) -> Contender:
        return {"": lambda: lambda: bool(own.epoch(0, Batching(4, 64)))}

    buckets = Buckets.parse("mar_256")
    small, large = schedule(1_000_000), schedule(10_000_000)
    contenders = {"1M records": planning(small), "10M records": planning(large)}
    compare("An epoch's plan for 64 ranks x 4: plans", contenders, seconds=5)
    tracemalloc.start()
    large.epoch(0, Batching(4, 64))
    print(f"  {tracemalloc.get_traced_memory()[1] / 1e7:.0f} bytes a record at the peak")
    tracemalloc.stop()


def stand_ins(manifests: dict[int, Path]) -> None:
    def search(manifest: Path) -> Contender:
        split = ImageTextDataModule(manifest).open_dataset().first_split
        step = split.alone(1)  # whose file is absent
        split.source.picture = lambda index, slot, read=split.source.picture: read(index == 1, 0)

        def work() -> int:
            return sum(len(split.load(step, 0, training=True).problems) for _ in range(100))

        return {"": lambda: work}

    contenders = {f"{count:,} rows": search(path) for count, path in manifests.items()}
    compare("A missing record and its stand-in: records", contenders, first_is_baseline=True)


def stores(folder: Path) -> None:
    (source := folder / "one.jsonl").write_text(
        '{"img_path": "images/000000000.ppm", "prompt": ""}'
    )
    paths = {count: folder / f"store-{count}" for count in (FEW, MILLION, 10 * MILLION)}
    for count, root in paths.items():
        data = ImageTextDataModule(source, buckets=8)
        pack(data.open_dataset(), root, Settings(), torch.device("cpu"), quiet=True)
        lengthen(root, count)
    print("\nThe same for a store")
    report("store", PackedDataModule, paths, {})


def lengthen(root: Path, count: int) -> None:
    """Gives a store of one image so many records, each with its own prompt."""
    info, writer = StoreInfo.read(DataPath.of(root)), StoreWriter(DataPath.of(root))
    record, text = (
        pq.read_table(root / name)[:1] for name in (info.splits["train"]["index"], info.prompts)
    )

    def changed(first: pa.Table, length: int, **columns: Any) -> pa.Table:
        table = first.take(np.zeros(length, int))
        return pa.table(dict(zip(table.column_names, table, strict=True)) | columns, first.schema)

    with writer.claim():
        paths = [writer.scratch / name for name in ("records", "prompts")]
        with (
            pq.ParquetWriter(paths[0], record.schema) as records,
            pq.ParquetWriter(paths[1], text.schema) as texts,
        ):
            for at, table in enumerate(rows(count)):
                own, starts = np.arange(len(table)) + at * MILLION, np.arange(len(table) + 1)
                lists = {"prompts": own, "files": table["img_path"].combine_chunks()}
                lists = {name: pa.ListArray.from_arrays(starts, x) for name, x in lists.items()}
                records.write_table(changed(record, len(own), index=own, group=own, **lists))
                texts.write_table(changed(text, len(own), prompt=table["prompt"]))
        index, prompts = (f"index/{checksum(DataPath.of(path))}.parquet" for path in paths)
        for path, name in zip(paths, (index, prompts), strict=True):
            path.rename(root / name)
        sizes = {name: (root / name).stat().st_size for name in (index, prompts, *info.shards)}
        train = info.splits["train"] | {"index": index, "records": count}
        writer.commit(replace(info, splits={"train": train}, prompts=prompts, bytes=sizes))
