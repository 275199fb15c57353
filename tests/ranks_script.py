"""What the tests of several processes run: `python ranks_script.py SCENARIO`, in their folder."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
from lightning.fabric import Fabric
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

import datamodules as dm
import lab
from helpers import RANDOM, Recorder, fit, signature, trainer

DDP = {"strategy": "ddp", "devices": 2}


def images(**options):
    options = {"batch_size": 4, "num_workers": 1, "max_crop": None} | RANDOM | options
    return dm.ImageTextDataModule(*["set/train.jsonl"] * 2, test="set/train.jsonl", **options)


def every_kind(**options):
    pixels = {"val_fraction": 0.1, "buckets": [(16, 16), (8, 24), (24, 8)]}
    return {
        "images": dm.ImageTextDataModule("t2i-demo/coco", **pixels, **options),
        "pairs": dm.DPOPairDataModule("t2i-demo/pick_a_pic.parquet", **pixels, **options),
        "mscoco": dm.MSCOCOFeatureDataModule(
            "t2i-demo/mscoco_features", val_fraction=0.09, **options
        ),
        "jdb": dm.JDBFeatureDataModule(
            "t2i-demo/jdb_features", val_root="t2i-demo/mscoco_features", **options
        ),
        "packed": dm.PackedDataModule("t2i-demo/packed", **options),
        "mix": dm.MixedDataModule(
            [
                dm.ImageTextDataModule(f"t2i-demo/{n}", **pixels)
                for n in ("sidecars", "webdataset.tar")
            ],
            [1, 3],
            **options,
        ),
    }


class Report(Callback):
    def __init__(self, name):
        self.name = name

    def teardown(self, trainer, module, stage):
        report = {
            "seen": module.seen,
            "evaluated": module.evaluated,
            "weight": module.weight.item(),
        }
        Path(f"{self.name}-{trainer.global_rank}.json").write_text(json.dumps(report))


class At(Callback):
    def __init__(self, step, rank, action):
        self.when, self.action = (step, rank), action

    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step, trainer.global_rank) == self.when:
            self.action()


def shards():
    for name, data in every_kind(batch_size=3, num_workers=2).items():
        fit(data, max_epochs=1, callbacks=[Report(name)], **DDP)
    fit(
        images(),
        max_epochs=1,
        callbacks=[Report("unsampled")],
        use_distributed_sampler=False,
        **DDP,
    )
    for stage in ("validate", "test", "predict"):
        getattr(trainer(callbacks=[Report(stage)], **DDP), stage)(Recorder(), datamodule=images())


def customised(**options):
    return images(
        extra_columns=["width"],
        extra_images={"again": {"pattern": "{name}", "kind": "mask"}},
        filters=[["source_row", "!=", 3]],
        prompt_transform="lab.every_generator",
        image_transform="lab.Jitter",
        **options,
    )


def custom():
    fit(customised(), max_epochs=1, callbacks=[Report("custom")], **DDP)
    fit(customised(max_crop=0.1), max_epochs=2, callbacks=[Report("short")], **DDP)
    prompts = dm.PromptDataModule([str(n) for n in range(11)], batch_size=2)
    trainer(callbacks=[Report("prompts")], **DDP).predict(Recorder(), datamodule=prompts)
    rows = lab.RandomCaptions([{"image": "set/0.png"}] * 8)
    try:
        fit(dm.ImageTextDataModule(rows, batch_size=2), **DDP)
    except dm.DataError as error:
        print(error)


def killed():
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=4)
    fit(images(), max_epochs=3, callbacks=[Report("whole")], **DDP)
    callbacks = [saver, At(10, 0, lambda: os.killpg(0, signal.SIGKILL))]
    fit(images(), max_epochs=3, enable_checkpointing=True, callbacks=callbacks, **DDP)


def resumed():
    fit(images(num_workers=2), "step=8.ckpt", max_epochs=3, callbacks=[Report("resumed")], **DDP)
    fit(images(), "single.ckpt", max_epochs=1, callbacks=[Report("elastic")], **DDP)


def rank_raises():
    fit(images(), max_epochs=99, callbacks=[At(2, 1, lambda: 1 / 0)], **DDP)


def worker_dies():
    def kill():
        multiprocessing.active_children()[0].kill()

    fit(images(), max_epochs=99, limit_val_batches=0, callbacks=[At(2, 0, kill)], **DDP)


def made_too_early():
    (data := images()).setup("fit")
    trainer(max_epochs=1, **DDP).fit(Recorder(), data.train_dataloader())


def too_many_bad():
    fit(images(max_bad_fraction=0.06), max_epochs=1, limit_val_batches=0, **DDP)


def spawned():
    multiprocessing.set_start_method("spawn", force=True)
    (data := images()).setup("fit")  # the DataModule is pickled with its indexes open
    fit(
        data,
        max_epochs=1,
        limit_val_batches=0,
        callbacks=[Report("spawn")],
        strategy="ddp_spawn",
        devices=2,
    )


def nodes():
    os.chdir(f"node{os.environ['GROUP_RANK']}")
    options = {"max_epochs": 1, "strategy": "ddp", "devices": 1, "num_nodes": 2}
    fit(images(), callbacks=[Report("../nodes")], **options)
    for path in ("set/stale.jsonl", "set/only_on_node_0.jsonl"):
        try:
            fit(dm.ImageTextDataModule(path, **RANDOM), **options)
        except dm.DataError as error:
            print(error)


def fabric():
    (own := Fabric(accelerator="cpu", **DDP)).launch()
    loaders = []
    for data in (images(), images()):
        data.setup("fit")
        loaders.append(data.train_dataloader())
    seen = [signature(batch) for _, batch in zip(range(2), loaders[0], strict=False)]
    own.save("fabric.ckpt", {"loader": loaders[0]})
    own.load("fabric.ckpt", {"loader": loaders[1]})
    seen.append(signature(next(iter(loaders[1]))))
    own.save("fabric.ckpt", {"data": data})
    own.load("fabric.ckpt", {"data": (third := images())})
    seen += map(signature, third.train_dataloader())
    Path(f"fabric-{own.global_rank}.json").write_text(json.dumps({"seen": seen}))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
