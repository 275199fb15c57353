"""1024 px JPEG photos to the three bucket presets."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import simplejpeg
import torch
from PIL import Image

from benchmarks import peers
from benchmarks.measure import OURS, Contender, by_default, compare, with_workers
from datamodules import ImageTextDataModule
from datamodules.load.geometry import View, cover
from datamodules.runtime.cores import core_count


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


def bare(samples: peers.Samples, resize: bool) -> Contender:
    """A limit: bytes that are in memory already go to pixels on all cores, and into no batch."""
    contents = [(path.read_bytes(), size) for path, size in samples]
    threads = ThreadPoolExecutor(core_count())

    def one(content: tuple[bytes, peers.Size]) -> int:
        pixels = simplejpeg.decode_jpeg(content[0])
        if resize:
            cover(pixels, content[1], View())
        return 1

    return {"all cores": lambda: lambda: sum(threads.map(one, contents))}


def worst_psnr(data: Any, samples: peers.Samples) -> float:
    images = (image for batch in data.train_dataloader() for image in batch["images"])
    errors = (
        ((peers.plain_recipe(Image.open(path), size) + 1) * 127.5 - image).square().mean()
        for image, (path, size) in zip(images, samples[:64], strict=False)
    )
    return float(10 * torch.log10(255**2 / max(errors)))


def run(photos: list[Path], folder: Path) -> None:
    torch.set_num_threads(1)  # as in any DataLoader's workers
    for buckets, count in (("mar_256", 256), ("mar_512", 192), ("mar_1024", 96)):
        data, samples = ours(photos, count, folder, buckets=buckets)
        psnr = worst_psnr(data, samples)
        contenders = {
            OURS: by_default(data, passes=2),
            "the plain recipe": with_workers(peers.plain(samples)),
            "Hugging Face datasets": with_workers(
                peers.hugging_face(samples, folder / f"hf-{buckets}")
            ),
            "webdataset": with_workers(peers.webdataset(samples, folder / f"wds-{buckets}")),
            "litdata, our decoder": with_workers(peers.litdata(samples, folder / f"lit-{buckets}")),
            "decoding alone": bare(samples, resize=False),
            "decoding and resizing alone": bare(samples, resize=True),
        }
        compare(
            f"JPEG to {buckets}: images (worst PSNR against the plain recipe {psnr:.0f} dB)",
            contenders,
            seconds=30,
        )
