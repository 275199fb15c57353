"""Packed features, and JourneyDB's .npy files read in place."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks import peers
from benchmarks.images import write_manifest
from benchmarks.measure import OURS, Contender, by_default, compare, installed, with_workers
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
    flux_sized(folder)
    in_place(photos, folder / "jdb")


def packed(folder: Path) -> None:
    """The peers hand over the moments as stored; ours also samples latents from them."""
    (train := folder / "coco/train").mkdir(parents=True)
    for n in range(RECORDS):
        np.save(train / f"{n}.npy", floats(8, 32, 32))
        np.save(train / f"{n}_0.npy", {"promt": f"caption {n}", **text()})  # type: ignore[arg-type]

    def load(n: int) -> dict[str, Any]:
        caption = np.load(train / f"{n}_0.npy", allow_pickle=True).item()
        return {"moments": np.load(train / f"{n}.npy"), **caption}

    source = MSCOCOFeatureDataModule(train.parent)
    pack(source.open_dataset(), folder / "store", Settings(), torch.device("cpu"), quiet=True)
    files = peers.Mapped(load, range(RECORDS))
    data = PackedDataModule(folder / "store", batch_size=BATCH)

    def with_litdata() -> Contender:
        import litdata

        peers.write_litdata(map(load, range(RECORDS)), folder / "lit")
        streamed = litdata.StreamingDataset(str(folder / "lit"), shuffle=True, batch_decode=0)
        return with_workers(
            lambda n: litdata.StreamingDataLoader(
                streamed, batch_size=BATCH, num_workers=n, persistent_workers=n > 0
            ),
            from_zero=True,
        )

    contenders = {
        OURS: by_default(data, passes=4),
        "np.load for each sample": with_workers(
            lambda n: peers.loader(files, n, BATCH, shuffle=True), from_zero=True
        ),
        **installed({"litdata": with_litdata}),
        "copying alone": copying_alone(folder / "store", BATCH),
    }
    compare("Packed (8,32,32) moments with (77,768) embeddings, shuffled: samples", contenders, 12)
    compare_workers("Packed", data, {"threads": False, "processes": True}, [(0.015, 0.005)])


def flux_store(folder: Path, records: int, text: tuple[int, int] = (512, 4096)) -> Path:
    """In bfloat16, with the moments of 256 px."""
    (train := folder / "flux/train").mkdir(parents=True)
    for n in range(records):
        np.save(train / f"{n}.npy", floats(32, 32, 32))
        np.save(train / f"{n}_0.npy", floats(*text).astype(np.float16))
    source = MSCOCOFeatureDataModule(train.parent).open_dataset()
    pack(source, folder / "flux-store", Settings(dtype="bfloat16"), torch.device("cpu"), quiet=True)
    return folder / "flux-store"


def flux_sized(folder: Path) -> None:
    store = flux_store(folder, 384)
    contenders = {
        "copying alone": copying_alone(store, 8),
        "keep_dtype": by_default(PackedDataModule(store, batch_size=8, keep_dtype=True), passes=4),
        "widened to float32": by_default(PackedDataModule(store, batch_size=8), passes=2),
    }
    title = "Packed bfloat16 (32,32,32) moments with (512,4096) embeddings, shuffled: samples"
    compare(title, contenders, 12, first_is_baseline=True)


def copying_alone(store: Path, batch_size: int) -> Contender:
    """The limit: shuffled rows of the same shards into buffers that exist, on all cores."""
    shards = [tensors_in(DataPath.of(path).map()) for path in (store / "shards").iterdir()]
    keys = ("latent_moments", "text_embeds")
    rows = [[row for shard in shards for row in shard.get(key, ())] for key in keys]
    cores, threads = range(core_count()), ThreadPoolExecutor(core_count())
    buffers = [[np.concatenate(own[:batch_size]) for own in rows] for _ in cores]

    def copy(core: int) -> int:
        order = np.random.default_rng(core).permutation(len(rows[0])).reshape(-1, batch_size)
        for batch in order.tolist():
            for own, out in zip(rows, buffers[core], strict=True):
                np.concatenate([own[n] for n in batch], out=out)
        return order.size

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
