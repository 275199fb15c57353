"""The data, stores, checkpoints and batches in fixtures/v1_every_kind, and how they were made.

Release 0.1.0 (commit 7b894be) ran `python released.py FOLDER`. The result is never made again.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch

import datamodules as dm
from datamodules.commands import main
from helpers import (
    BUCKETS,
    RANDOM,
    Recorder,
    make_features,
    make_images,
    noise,
    trainer,
    write_jsonl,
)

STOP, END = 2, 7  # the step of each checkpoint, and the last that is recorded

PACKS = {
    "encoded": (
        "ImageTextDataModule",
        {"train": "set/train.jsonl", "buckets": BUCKETS, "hflip": 0.5, "val_fraction": 0.2},
        "--vae vae --vqgan vqgan --text-encoder clip --text-scale 2 --dtype bfloat16",
    ),
    "pixels": (
        "DPOPairDataModule",
        {"train": "set/edits.jsonl", "buckets": 8, "tokenizer": "byt5", "max_length": 6},
        "",
    ),
    "copied": ("MSCOCOFeatureDataModule", {"root": "uvit"}, "--dtype float16"),
    "tokenized": ("JDBFeatureDataModule", {"root": "jdb", "resolution": 8}, "--vqgan vqgan"),
}


def pack_arguments(name):
    options = PACKS[name][2].split()
    return ["pack", "--data", f"{name}.yaml", "--out", name, "--accelerator", "cpu", *options]


def every_kind():
    common = {"batch_size": 3, "seed": 5, "num_workers": 0}
    dropping = common | {"null_text_ratio": 0.3}
    pixels = common | RANDOM | {"tokenizer": "byt5", "max_length": 6}
    sources = [dm.ImageTextDataModule(f"set/{name}.jsonl", **pixels) for name in ("train", "few")]
    return {
        "images": dm.ImageTextDataModule("set/train.jsonl", val_fraction=0.2, **pixels),
        "classes": dm.ImageTextDataModule("classes", buckets=8, **common),
        "pairs": dm.DPOPairDataModule("set/edits.jsonl", val_fraction=0.2, **pixels),
        "mscoco": dm.MSCOCOFeatureDataModule("uvit", val_fraction=0.2, **dropping),
        "jdb": dm.JDBFeatureDataModule("jdb", resolution=8, **dropping),
        "mix": dm.MixedDataModule(sources, [2, 1], seed=5, num_workers=0),
        **{name: dm.PackedDataModule(name, **dropping) for name in PACKS},
    }


class Keeper(Recorder):
    """Keeps the batches that it is trained on."""

    def __init__(self):
        super().__init__()
        self.batches = []

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        return super().training_step(batch, batch_idx)


def batches_after(checkpoint, data):
    """Those of the resumed run, then the first two of prediction."""
    own = trainer(max_steps=END, limit_val_batches=0)
    own.fit(model := Keeper(), datamodule=data, ckpt_path=checkpoint)
    loaders = data.predict_dataloader()
    return model.batches + list(loaders[-1] if isinstance(loaders, list) else loaders)[:2]


def write_sources():
    rows = list(map(json.loads, make_images(Path("set"), 13).read_text().splitlines()))
    write_jsonl(Path("set/few.jsonl"), rows[:5])
    pairs = map(json.loads, Path("set/pairs.jsonl").read_text().splitlines())
    write_jsonl(Path("set/edits.jsonl"), (pair | {"ref_img_path": "0.png"} for pair in pairs))
    for n in range(6):
        Path("classes", "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        noise(n, (8, 9)).save(f"classes/{'ab'[n % 2]}/{n}.png")
    make_features(Path("uvit"), 8)

    def text(n, suffix=""):
        return {
            f"token_embedding{suffix}": np.full((3, 4), n, np.float32),
            f"token_mask{suffix}": np.array([1, 1, 0]),
            f"token{suffix}": np.array([n + 1, 2, 0]),
        }

    for folder in ("jdb/imgs", "jdb/features"):
        Path(folder).mkdir(parents=True)
    for n in range(7):
        noise(n, (9, 12)).save(f"jdb/imgs/{n}.png")
        moments = {"image_latent_8": np.full((8, 2, 2), n / 4, np.float32)}
        np.save(f"jdb/features/{n}.npy", text(n, "_clip") | moments)
    np.save("jdb/empty_context.npy", text(-1))
    rows = ({"img_path": f"{n}.png", "prompt": f"journey {n}"} for n in range(7))
    write_jsonl(Path("jdb/img_text_pair.jsonl"), rows)


def write_encoders():
    from diffusers import VQModel

    from test_pack import save_clip, save_vae

    save_vae("vae"), save_clip("clip")
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    sizes = {"block_out_channels": [4, 4], "norm_num_groups": 2, "num_vq_embeddings": 300}
    VQModel(**sizes, **blocks).save_pretrained("vqgan")


def write_all():
    write_sources()
    write_encoders()
    for name, (kind, arguments, _) in PACKS.items():
        arguments = arguments | ({"max_length": 4} if name == "encoded" else {})
        config = {"class_path": f"datamodules.{kind}", "init_args": arguments}
        Path(f"{name}.yaml").write_text(json.dumps(config) + "\n")
        main(pack_arguments(name))
        shutil.rmtree(Path(name, ".t2i-store"))
    Path("checkpoints").mkdir()
    for name, data in every_kind().items():
        (own := trainer(max_steps=STOP, limit_val_batches=0)).fit(Recorder(), datamodule=data)
        own.save_checkpoint(f"checkpoints/{name}.ckpt")
    found = {n: batches_after(f"checkpoints/{n}.ckpt", data) for n, data in every_kind().items()}
    torch.save(found, "batches.pt")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        write_all()
