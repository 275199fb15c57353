"""JPEG photos to the three bucket presets, beside the other loaders."""

import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from benchmarks import native, peers
from benchmarks.measure import OURS, by_default, compare, installed, with_workers
from datamodules import ImageTextDataModule


def write_manifest(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    return path


def ours(photos: list[Path], count: int, folder: Path, **options: Any) -> tuple[Any, peers.Samples]:
    """Our DataModule over `count` records, and its first epoch for the peers to load."""
    paths = [photos[n % len(photos)] for n in range(count)]
    rows = [{"img_path": path, "prompt": "a photo"} for path in paths]
    data = ImageTextDataModule(
        write_manifest(folder / "photos.jsonl", rows), batch_size=peers.BATCH, **options
    )
    data.setup("fit")
    return data, [(paths[index], step.size) for step in data.plan() for index in step.indices[0]]  # type: ignore[misc]


def psnrs(data: Any, samples: peers.Samples) -> str:
    """Of the first 64 images, against the plain recipe's."""
    images = (image for batch in data.train_dataloader() for image in batch["images"])
    errors = [
        ((peers.plain_recipe(Image.open(path), size) + 1) * 127.5 - image).square().mean()
        for image, (path, size) in zip(images, samples[:64], strict=False)
    ]
    scores = 10 * torch.log10(255**2 / torch.stack(errors))
    return f"median {scores.median():.1f} dB, worst {scores.min():.1f}"


def resized_copies(photos: list[Path], side: int, folder: Path, suffix: str = "jpg") -> list[Path]:
    paths = [folder / f"{side}-{n}.{suffix}" for n in range(len(photos))]
    for path, photo in zip(paths, photos, strict=True):
        image = Image.open(photo).convert("RGB")
        size = tuple(length * side // max(image.size) for length in image.size)
        image.resize(size).save(path, quality=92)  # type: ignore[arg-type]
    return paths


def against_peers(title: str, photos: list[Path], side: int, count: int, folder: Path) -> None:
    folder.mkdir()
    data, samples = ours(photos, count, folder, buckets=f"mar_{side}")
    others = {
        "the plain recipe": lambda: with_workers(peers.plain(samples)),
        "Hugging Face datasets": lambda: with_workers(peers.hugging_face(samples, folder / "hf")),
        "webdataset": lambda: with_workers(peers.webdataset(samples, folder / "wds")),
        "litdata, our decoder": lambda: with_workers(peers.litdata(samples, folder / "lit")),
        "SPDL": lambda: native.spdl(samples),
        "DALI": lambda: native.dali(samples),
        "datago": lambda: native.datago(samples, folder / "datago", side),
    }
    title = f"{title} to mar_{side}: images ({psnrs(data, samples)})"
    compare(title, {OURS: by_default(data, passes=2), **installed(others)})


def run(photos: list[Path], folder: Path) -> None:
    torch.set_num_threads(1)  # as in any DataLoader's workers
    for side, count in ((256, 256), (512, 192), (1024, 96)):
        against_peers("1024 px JPEG", photos, side, count, folder / str(side))
    small = resized_copies(photos, 640, folder)
    against_peers("COCO-sized JPEG, 640 px,", small, 256, 384, folder / "coco")
