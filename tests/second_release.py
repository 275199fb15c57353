"""The data, stores, checkpoints and batches in fixtures/second_release, and how they were made.

Commit 3252769 ran `python second_release.py FOLDER`. The result is never made again.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

from PIL import ImageCms

import datamodules as dm
from datamodules.commands import main
from helpers import (
    BUCKETS,
    RANDOM,
    Recorder,
    config,
    make_images,
    noise,
    signatures,
    trainer,
    write_jsonl,
)
from processes import on_ranks

STOP, END = 2, 12  # the step of each checkpoint, and the last that is recorded
ON_TWO_RANKS = ("max_crop", "pooled")
PACKED = {"train": "set/train.jsonl", "buckets": BUCKETS, "extra_images": {"hint": "hint"}}


def every_kind():
    common = {"batch_size": 3, "seed": 5, "num_workers": 0}
    pixels = common | RANDOM

    def images(name="train", **options):
        return dm.ImageTextDataModule(f"set/{name}.jsonl", **pixels | options)

    sources = [images(max_crop=0.1), images("few")]
    return {
        "val_fraction": images(val_fraction=0.2),
        "max_crop": images(max_crop=0.1, batch_size=2),
        "pooled": images(batch_size=2),
        "srgb": images(color_profile="srgb"),
        "val_in_train": images(val="set/few.jsonl"),
        "hints": images(extra_images={"hint": "hint"}, extra_columns=["width"]),
        "aligned_references": images("aligned", val_fraction=0.2),
        "other_references": images("other"),
        "pairs": dm.DPOPairDataModule("set/pairs.jsonl", val_fraction=0.2, **pixels),
        "kohya": dm.ImageTextDataModule("kohya", val_fraction=0.2, **pixels),
        "mix": dm.MixedDataModule(sources, [2, 1], seed=5, num_workers=0, val_fraction=0.2),
        "store": dm.PackedDataModule("store", val_fraction=0.2, **common),
        "limited_store": dm.PackedDataModule("store", max_crop=0.3, **common),
    }


def with_released_keys(batch):
    """Training batches had no `valid`, and no list of references."""
    return {key: value for key, value in batch.items() if key not in ("valid", "references")}


class ReleasedRecorder(Recorder):
    def training_step(self, batch, batch_idx):
        return super().training_step(with_released_keys(batch), batch_idx)


def own_trainer(name, steps):
    ranks = {"strategy": "ddp", "devices": 2} if name in ON_TWO_RANKS else {}
    return trainer(max_steps=steps, limit_val_batches=0, **ranks)


def run_on(name, checkpoint):
    """The training batches from the checkpoint on, and the first two of prediction."""
    data, model = every_kind()[name], ReleasedRecorder()
    own_trainer(name, END).fit(model, datamodule=data, ckpt_path=checkpoint)
    loaders = data.predict_dataloader()
    predicted = list(loaders[0] if isinstance(loaders, list) else loaders)[:2]
    return {"trained": model.seen, "predicted": signatures(map(with_released_keys, predicted))}


def write_checkpoint(name):
    (own := own_trainer(name, STOP)).fit(ReleasedRecorder(), datamodule=every_kind()[name])
    own.save_checkpoint(f"checkpoints/{name}.ckpt")


def on_its_ranks(function, name, *args):
    return on_ranks(2, function, name, *args) if name in ON_TWO_RANKS else [function(name, *args)]


def swapped_profile():
    """sRGB, with its red and its blue exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")


def write_sources():
    rows = list(map(json.loads, make_images(Path("set"), 23).read_text().splitlines()))
    for n in (0, 7):
        noise(n, (rows[n]["height"], rows[n]["width"])).save(
            f"set/{n}.png", icc_profile=swapped_profile()
        )
    write_jsonl(Path("set/train.jsonl"), (row | {"hint": "3.png"} for row in rows))
    write_jsonl(Path("set/few.jsonl"), rows[:10])
    for name, shift in (("aligned", 5), ("other", 1)):
        references = ({"ref_img_path": f"{(n + shift) % 20}.png"} for n in range(20))
        write_jsonl(Path(f"set/{name}.jsonl"), map(dict.__or__, rows, references))
    for n in range(8):
        (folder := Path("kohya", ("3_sks dog", "1_dog")[n % 2])).mkdir(parents=True, exist_ok=True)
        shutil.copy(f"set/{n + 10}.png", folder)


def write_all():
    write_sources()
    main(["pack", "--data", config(**PACKED), "--out", "store", "--accelerator", "cpu"])
    shutil.rmtree("store/.t2i-store")
    Path("checkpoints").mkdir()
    found = {}
    for name in every_kind():
        on_its_ranks(write_checkpoint, name)
        found[name] = on_its_ranks(run_on, name, f"checkpoints/{name}.ckpt")
    Path("batches.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    from second_release import write_all  # under a name that the ranks can import

    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        write_all()
