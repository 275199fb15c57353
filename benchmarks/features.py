"""Packed features, and JourneyDB's .npy files read in place."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks import peers
from benchmarks.images import write_manifest
from benchmarks.measure import OURS, Contender, by_default, compare, with_workers
from benchmarks.trainer import compare_workers
from datamodules import JDBFeatureDataModule, MSCOCOFeatureDataModule, PackedDataModule
from datamodules.io.storage import DataPath
from datamodules.pack.encoders import Settings
from datamodules.pack.packer import pack
from datamodules.runtime.cores import core_count
from datamodules.store.shards import tensors_in

RECORDS, BATCH = 3072, 64
draw = np.random.default_rng(0)


def floats(*shape: int) -> np.ndarray:
    return draw.random(shape, np.float32)


def text(suffix: str = "") -> dict[str, np.ndarray]:
    tokens = {
        f"token{suffix}": draw.integers(49408, size=77),
        f"token_mask{suffix}": np.ones(77, int),
    }
    return {f"token_embedding{suffix}": floats(77, 768), **tokens}


def run(photos: list[Path], folder: Path) -> None:
    packed(folder)
    in_place(photos, folder / "jdb")


def packed(folder: Path) -> None:
    """The peers hand over the moments as stored; ours also samples latents from them."""
    import litdata

    (train := folder / "coco/train").mkdir(parents=True)
    for n in range(RECORDS):
        np.save(train / f"{n}.npy", floats(8, 32, 32))
        np.save(train / f"{n}_0.npy", {"promt": f"caption {n}", **text()})  # type: ignore[arg-type]

    def load(n: int) -> dict[str, Any]:
        caption = np.load(train / f"{n}_0.npy", allow_pickle=True).item()
        return {"moments": np.load(train / f"{n}.npy"), **caption}

    source = MSCOCOFeatureDataModule(train.parent)
    pack(source.open_dataset(), folder / "store", Settings(), torch.device("cpu"), quiet=True)
    peers.write_litdata(map(load, range(RECORDS)), folder / "lit")
    streamed = litdata.StreamingDataset(str(folder / "lit"), shuffle=True, batch_decode=0)
    files, data = (
        peers.Mapped(load, range(RECORDS)),
        PackedDataModule(folder / "store", batch_size=BATCH),
    )
    contenders = {
        OURS: by_default(data, passes=4),
        "np.load for each sample": with_workers(
            lambda n: peers.loader(files, n, BATCH, shuffle=True), from_zero=True
        ),
        "litdata": with_workers(
            lambda n: litdata.StreamingDataLoader(
                streamed, batch_size=BATCH, num_workers=n, persistent_workers=n > 0
            ),
            from_zero=True,
        ),
        "copying alone": copying_alone(folder / "store"),
    }
    compare("Packed (8,32,32) moments with (77,768) embeddings, shuffled: samples", contenders, 12)
    compare_workers("Packed", data, {"threads": False, "processes": True}, [(0.015, 0.005)])


def copying_alone(store: Path) -> Contender:
    """The limit: shuffled rows of the same shards into buffers that exist, on all cores."""
    shards = [tensors_in(DataPath.of(path).map()) for path in (store / "shards").iterdir()]
    keys = ("latent_moments", "text_embeds")
    rows = [[row for shard in shards for row in shard.get(key, ())] for key in keys]
    cores, threads = range(core_count()), ThreadPoolExecutor(core_count())
    buffers = [[np.concatenate(own[:BATCH]) for own in rows] for _ in cores]

    def copy(core: int) -> int:
        order = np.random.default_rng(core).permutation(RECORDS).reshape(-1, BATCH)
        for batch in order.tolist():
            for own, out in zip(rows, buffers[core], strict=True):
                np.concatenate([own[n] for n in batch], out=out)
        return RECORDS

    return {"all cores": lambda: lambda: sum(sum(threads.map(copy, cores)) for _ in range(2))}


def in_place(photos: list[Path], root: Path) -> None:
    for name in ("imgs", "features"):
        (root / name).mkdir(parents=True)
    rows = [{"img_path": f"{n}.jpg", "prompt": f"caption {n}"} for n in range(256)]
    for n, row in enumerate(rows):
        (root / "imgs" / row["img_path"]).symlink_to(photos[n % len(photos)])
        latents = {"image_latent_256": floats(8, 32, 32), "image_latent_512": floats(8, 64, 64)}
        t5 = text("_t5") | {"token_embedding_t5": floats(77, 4096)}
        np.save(
            root / f"features/{n}.npy",
            {**latents, **text("_clip"), **t5, "batch_caption": row["prompt"]},
        )  # type: ignore[arg-type]
    write_manifest(root / "img_text_pair.jsonl", rows)

    def load(n: int) -> dict[str, torch.Tensor]:
        content = np.load(root / f"features/{n}.npy", allow_pickle=True).item()
        keys = (
            "image_latent_256",
            "token_embedding_clip",
            "token_mask_clip",
            "token_clip",
            "batch_caption",
        )
        images = peers.plain_recipe(Image.open(root / f"imgs/{n}.jpg"), (256, 256))
        return {"images": images, **{key: content[key] for key in keys}}

    files = peers.Mapped(load, range(len(rows)))
    contenders = {
        OURS: by_default(JDBFeatureDataModule(root, batch_size=peers.BATCH)),
        "np.load and Pillow": with_workers(lambda n: peers.loader(files, n, shuffle=True)),
    }
    compare("JourneyDB .npy with images, in place: samples", contenders)
