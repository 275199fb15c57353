"""Large data sets: start-up, the plan, and memory."""

import json
import multiprocessing
import os
import shutil
import tracemalloc
import warnings
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.measure import Contender, compare
from datamodules import ImageTextDataModule
from datamodules.plan.batching import Batching
from datamodules.plan.buckets import Buckets
from datamodules.plan.dealing import BucketedRecords
from datamodules.plan.schedules import SingleSchedule

WORDS = "a an old red quiet harbour forest portrait of with at dawn dusk oil photo light"


def write_rows(path: Path, count: int, images: list[tuple[str, int, int]]) -> Path:
    draw = np.random.default_rng(0)
    prompts = [" ".join(draw.choice(WORDS.split(), 24)) for _ in range(1000)]
    with path.open("w") as file:
        for n in range(count):
            name, width, height = images[n % len(images)]
            row = {
                "img_path": name,
                "prompt": f"{prompts[n % 1000]} {n}",
                "width": width,
                "height": height,
            }
            file.write(json.dumps(row) + "\n")
    return path


def run(photos: list[Path], folder: Path) -> None:
    (folder / "images").mkdir()
    for path in photos:
        (folder / "images" / path.name).symlink_to(path)
    images = [(f"images/{path.name}", *Image.open(path).size) for path in photos]
    start_up(write_rows(folder / "million.jsonl", 1_000_000, images))
    plans()
    memory(folder)


def start_up(manifest: Path) -> None:
    def ours(cached: bool) -> Contender:
        def work() -> int:
            if not cached:
                os.utime(manifest)
            (data := ImageTextDataModule(manifest)).setup("fit")
            batches = iter(data.train_dataloader())
            next(batches)
            alive.append(batches)  # shutting down is no part of starting up
            return 1

        return {"defaults": lambda: work}

    def lines() -> int:
        with manifest.open() as file:
            return int(len([json.loads(line) for line in file]) > 0)

    alive: list[Any] = []
    contenders = {
        "json.loads for each line": {"": lambda: lines},
        "ours, the first time": ours(cached=False),
        "ours, later": ours(cached=True),
    }
    title = "Start-up to the first batch of 1M rows: starts"
    compare(title, contenders, tidy=alive.clear, first_is_baseline=True)
    shutil.rmtree(os.environ["T2I_CACHE_DIR"])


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


def memory(folder: Path) -> None:
    print("\nMemory of all processes (PSS) at each quarter of an epoch, in MB above 5,000 rows")
    Image.new("RGB", (8, 8)).save(folder / "images/0123456789abcdef.ppm")
    images, base = [("images/0123456789abcdef.ppm", 8, 8)], {}
    for count, workers in ((5000, 2), (5000, 4), (100_000, 2), (1_000_000, 2), (1_000_000, 4)):
        if not (manifest := folder / f"{count}.jsonl").exists():
            write_rows(manifest, count, images)
        results = (context := multiprocessing.get_context("spawn")).SimpleQueue()
        (process := context.Process(target=watch_epoch, args=(manifest, workers, results))).start()
        process.join()
        marks, mapped = results.get() if process.exitcode == 0 else ([np.nan], np.nan)
        base.setdefault(workers, marks[-1])
        if count > 5000:
            figures = ", ".join(f"{mark - base[workers]:.0f}" for mark in marks)
            print(f"  {count:>9,} rows, {workers} workers: {figures}", flush=True)
            print(f"{'':29}of which the memory-mapped index: {mapped:.0f}")


def watch_epoch(manifest: Path, workers: int, results: Any) -> None:
    warnings.simplefilter("ignore")
    (data := ImageTextDataModule(manifest, buckets=8, batch_size=250, num_workers=workers)).setup(
        "fit"
    )
    batches, marks = iter(loader := data.train_dataloader()), []
    # More workers are tried only on the epoch's first 100 batches.
    for length in [len(loader) // 4] * 4 if workers == 2 else [100]:
        for _ in islice(batches, length):
            pass
        family = [psutil.Process(), *psutil.Process().children()]
        marks.append(sum(process.memory_full_info().pss for process in family) / 1e6)
    maps = (each for process in family for each in process.memory_maps())
    results.put((marks, sum(each.pss for each in maps if each.path.endswith("/index")) / 1e6))
