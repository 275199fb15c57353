"""Large data sets: start-up, the plan, and memory."""

import json
import multiprocessing
import os
import shutil
import time
import tracemalloc
import warnings
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.measure import OURS, Contender, compare
from datamodules import ImageTextDataModule
from datamodules.plan.buckets import Buckets
from datamodules.plan.pool import Batching, Pool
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
    for title, cached in (("the first time", False), ("later", True)):
        contenders = {OURS: ours(cached), "json.loads for each line": {"": lambda: lines}}
        compare(
            f"Start-up to the first batch of 1M rows, {title}: starts",
            contenders,
            3,
            tidy=alive.clear,
        )
    shutil.rmtree(os.environ["T2I_CACHE_DIR"])


def plans() -> None:
    print("\nAn epoch's plan for 64 ranks x 4")
    buckets, seconds = Buckets.parse("mar_256"), {}
    for count in (1_000_000, 10_000_000):
        sizes = np.random.default_rng(0).integers(400, 1200, (count, 2), np.int32)
        schedule = SingleSchedule(
            [Pool(np.arange(count, dtype=np.int32), buckets.assign(sizes), buckets)], 0
        )
        times = []
        for epoch in range(5):
            began = time.perf_counter()
            schedule.epoch(epoch, Batching(4, 64))
            times.append(time.perf_counter() - began)
        tracemalloc.start()
        schedule.epoch(0, Batching(4, 64))
        peak, seconds[count] = tracemalloc.get_traced_memory()[1], median(times)
        tracemalloc.stop()
        spread = f"({min(times):.3f} to {max(times):.3f})"
        print(
            f"  {count:>10,} records {seconds[count]:7.3f} s {spread}, "
            f"{peak / count:.0f} bytes a record at the peak"
        )
    print(f"  ten times the records take {seconds[10_000_000] / seconds[1_000_000]:.1f}x the time")


def memory(folder: Path) -> None:
    print(
        "\nMemory of the main process and its workers (PSS) over an epoch, in MB above 1,000 rows"
    )
    Image.new("RGB", (8, 8)).save(folder / "images/0123456789abcdef.jpg")
    images, base = [("images/0123456789abcdef.jpg", 8, 8)], {}
    for count, workers in ((1000, 2), (1000, 4), (100_000, 2), (1_000_000, 2), (1_000_000, 4)):
        manifest = write_rows(folder / f"{count}.jsonl", count, images)
        results = (context := multiprocessing.get_context("spawn")).SimpleQueue()
        (process := context.Process(target=watch_epoch, args=(manifest, workers, results))).start()
        process.join()
        marks, mapped = results.get() if process.exitcode == 0 else ([np.nan], np.nan)
        base.setdefault(workers, marks[-1])
        if count > 1000:
            figures = ", ".join(f"{mark - base[workers]:.0f}" for mark in marks)
            print(f"  {count:>9,} rows, {workers} workers: {figures} (at each quarter)", flush=True)
            print(f"{'':29}of which the memory-mapped index: {mapped:.0f}")


def watch_epoch(manifest: Path, workers: int, results: Any) -> None:
    warnings.simplefilter("ignore")
    (data := ImageTextDataModule(manifest, buckets=8, batch_size=250, num_workers=workers)).setup(
        "fit"
    )
    batches, marks = iter(loader := data.train_dataloader()), []
    for _ in range(4 if workers == 2 else 1):
        for _ in islice(batches, len(loader) // 4):
            pass
        family = [psutil.Process(), *psutil.Process().children()]
        marks.append(sum(process.memory_full_info().pss for process in family) / 1e6)
    maps = (each for process in family for each in process.memory_maps())
    results.put((marks, sum(each.pss for each in maps if each.path.endswith("/index")) / 1e6))
