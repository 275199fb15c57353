"""The memory that `t2i pack` takes beyond its source, as the data set grows."""

import json
import multiprocessing
from pathlib import Path

import torch

from benchmarks.measure import watching_memory
from datamodules import ImageTextDataModule
from datamodules.pack.encoders import Settings
from datamodules.pack.packer import pack


def run(photos: list[Path], folder: Path) -> None:
    print("\nPeak private memory of a pack of distinct 2x2 images, with prompts of 130 bytes")
    rows, context = [], multiprocessing.get_context("spawn")
    for count in (100_000, 400_000):
        for n in range(len(rows), count):
            (folder / f"{n:016}.ppm").write_bytes(b"P6 2 2 255 " + n.to_bytes(12))
            rows.append(json.dumps({"img_path": f"{n:016}.ppm", "prompt": f"{n:x<130}"}))
        (manifest := folder / f"{count}.jsonl").write_text("\n".join(rows))
        with context.Pool(1) as fresh:
            print(f"  {count:>9,} records: {fresh.apply(peak, (manifest,)):.0f} MB", flush=True)


def peak(manifest: Path) -> float:
    (data := ImageTextDataModule(manifest, buckets=2, batch_size=256, num_workers=0)).setup("fit")
    with watching_memory() as marks:
        store = manifest.with_suffix("")
        pack(data.open_dataset(), store, Settings(), torch.device("cpu"), quiet=True)
    return (max(marks) - marks[0]) / 1e6
