"""Checkpoints at URLs and in shards, strategies, and configs of other tools."""

import itertools
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from omegaconf import OmegaConf
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import datamodules as dm
from datamodules import DataError, ImageTextDataModule
from datamodules.callbacks import throughput
from datamodules.commands.resuming import find_checkpoint
from helpers import RANDOM, REPO, Recorder, config, epoch, fit, signatures, trainer
from processes import on_ranks, run
from test_cluster import EVERY_STEP, QUIET, TRAIN

pytestmark = pytest.mark.usefixtures("with_demo")
SMALL = RANDOM | {"batch_size": 4, "num_workers": 0}


def test_last_finds_the_checkpoints_at_a_url(t2i, s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)
    flags = [own.replace("=saved", "=s3://data/run") for own in TRAIN]
    assert "starts from the beginning" in t2i(*flags, "--trainer.max_steps", 4)[1]
    s3.client.put_object(Bucket="data", Key="run/last.ckpt", Body=b"PK")
    status, output = t2i(*flags, "--trainer.max_steps", 5)
    assert (status, output.count("passing over")) == (0, 1), output
    assert "from the beginning" not in output
    with fsspec.open("s3://data/run/last.ckpt") as file:
        saved = torch.load(file)
    assert saved["global_step"] == 5
    assert t2i("preview", "--data", "flow", "--ckpt_path", "s3://data/run/last.ckpt")[0] == 0


class Sharded(Recorder):
    def configure_model(self):
        mesh = self.device_mesh["tensor_parallel"]
        self.layer = parallelize_module(torch.nn.Linear(2, 2), mesh, ColwiseParallel())

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.layer(torch.ones(2)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.layer.parameters(), 0.05)


class Rates(CSVLogger):
    rates = ()

    def log_metrics(self, metrics, step=None):
        self.rates += (metrics["data/samples_per_second"],)


def in_tensor_parallel(manifest, steps, checkpoint=None):
    throughput.time = SimpleNamespace(perf_counter=itertools.count().__next__)
    own = trainer(
        strategy=ModelParallelStrategy(1, 2),
        devices=2,
        max_steps=steps,
        callbacks=[dm.ThroughputCallback(every_n_steps=1)],
        logger=Rates("logs"),
    )
    checkpoint = find_checkpoint(checkpoint, own)
    own.fit(model := Sharded(), ImageTextDataModule(manifest, **SMALL), ckpt_path=checkpoint)
    own.save_checkpoint(f"logs/checkpoints/step={steps}.ckpt")
    return model.seen, own.logger.rates, checkpoint


def test_model_parallel_ranks_share_batches_and_resume_from_a_whole_folder(t2i, manifest):
    alone = fit(ImageTextDataModule(manifest, **SMALL), max_steps=5).seen
    (first, rates, _), (second, _, _) = on_ranks(2, in_tensor_parallel, manifest, 3)
    assert first == second == alone[:3]
    assert rates == tuple(map(len, alone[1:3]))  # by a clock that gives each step one second

    whole = Path("logs/checkpoints/step=3.ckpt")
    shutil.copytree(whole, whole.with_stem("step=4"), ignore=lambda *_: ["meta.pt"])
    overwritten = shutil.copytree(whole, whole.with_stem("last"))
    os.utime(next(overwritten.glob("*.distcp")))
    seen, _, found = on_ranks(2, in_tensor_parallel, manifest, 5, "last")[0]
    assert (seen, Path(found).name) == (alone, whole.name)
    assert t2i("preview", "--data", config(train=manifest, **SMALL), "--ckpt_path", whole)[0] == 0


def own_loop(manifest, replication):
    return signatures(epoch(ImageTextDataModule(manifest, replication=replication, **SMALL)))


def test_replication_gives_neighbours_the_same_batches(manifest):
    first, second = on_ranks(2, own_loop, manifest, 1)
    assert on_ranks(4, own_loop, manifest, 2) == [first, first, second, second]
    with pytest.raises(DataError, match="a divisor of the number of ranks"):
        own_loop(manifest, 2)


def test_deepspeeds_strategy_finds_the_batch_size(manifest):
    data = ImageTextDataModule(manifest, **SMALL)
    source = SimpleNamespace(is_defined=lambda: True, dataloader=data.train_dataloader)
    model = SimpleNamespace(trainer=SimpleNamespace(fit_loop=SimpleNamespace(_data_source=source)))
    assert DeepSpeedStrategy._auto_select_batch_size(SimpleNamespace(lightning_module=model)) == 4


def test_checkpoints_in_the_background_are_written_whole(t2i, monkeypatch):
    renamed, replace = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda own, to: renamed.append(to) or replace(own, to))
    plugin = "--trainer.plugins=lightning.pytorch.plugins.io.AsyncCheckpointIO"
    assert t2i("train", *QUIET, *EVERY_STEP, plugin, "--trainer.max_steps", 2)[0] == 0
    assert {"step=2.ckpt", "last.ckpt"} <= {Path(path).name for path in renamed}


def test_every_option_takes_omegaconfs_containers(manifest):
    options = SMALL | {
        "train": [str(manifest)],
        "background": [1, 2, 3],
        "columns": {"prompt": "prompt"},
        "extra_columns": ["width"],
        "extra_images": {"hint": {"pattern": "{name}"}},
        "references": ["{name}"],
        "filters": [["width", "in", [20, 30]]],
        "exclude": ["0.png"],
        "limits": {"pixels": 10_000},
        "storage_options": {},
    }
    data = ImageTextDataModule(**OmegaConf.create(options))
    assert signatures(epoch(data)) == signatures(epoch(ImageTextDataModule(**options)))
    data.train = OmegaConf.create([str(manifest)] * 2)
    assert data.open_dataset() is data.open_dataset()
    assert type(data.hparams.train) is list


def test_the_hydra_example_trains():
    flags = ("trainer.max_steps=2", "data.batch_size=2", "+trainer.accelerator=cpu")
    assert "`max_steps=2` reached" in run(REPO / "examples/with_hydra/train.py", *flags)
