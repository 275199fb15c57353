"""train.py, the bundled configs and the reference models."""

import csv
import gc
import sys
from pathlib import Path

import pytest
import torch

from datamodules.reference import FlowMatching
from helpers import REPO
from processes import run

pytestmark = pytest.mark.usefixtures("with_demo")
SOURCES = sorted(path.name for path in (REPO / "configs/data").glob("*.yaml"))


@pytest.fixture
def train(t2i):
    def call(steps, *args):
        status, output = t2i(
            "train", *args, "--trainer.max_steps", steps, "--trainer.accelerator", "cpu"
        )
        assert status == 0, output
        return output

    return call


def logged(run_name, metric):
    with open(f"runs/{run_name}/version_0/metrics.csv") as file:
        return [float(row[metric]) for row in csv.DictReader(file) if row[metric]]


@pytest.mark.parametrize("source", SOURCES)
def test_every_bundled_source_trains_without_warnings(train, source, recwarn):
    gc.collect()  # or the garbage of earlier tests could warn
    recwarn.clear()
    model = "dpo" if "dpo" in source else "flow"
    train(3, "--config", REPO / f"configs/{model}.yaml", "--data", REPO / "configs/data" / source)
    assert torch.load(f"runs/{model}/version_0/checkpoints/last.ckpt")["global_step"] == 3
    assert Path(f"runs/{model}/version_0/samples.png").exists()
    assert not [str(w.message) for w in recwarn if not issubclass(w.category, DeprecationWarning)]


@pytest.mark.parametrize(("model", "steps", "fall"), [("flow", 100, 0.4), ("vq_ar", 400, 0.7)])
def test_generative_models_learn(train, model, steps, fall):
    train(steps, "--config", model)
    assert logged(model, "val/loss")[-1] < fall * logged(model, "train/loss")[0]


def test_dpo_prefers_the_winners_of_unseen_pairs(train):
    train(
        200,
        "--config",
        "dpo",
        "--model.width",
        16,
        "--model.lr",
        1e-3,
        "--data.buckets",
        16,
        "--data.val_fraction",
        0.2,
    )
    assert logged("dpo", "val/accuracy")[-1] > 0.75


def test_dpo_starts_from_a_flow_model_and_leaves_its_reference_frozen(train):
    train(2, "--config", "flow")
    train(
        2,
        "--config",
        "dpo",
        "--model.pretrained",
        path := "runs/flow/version_0/checkpoints/last.ckpt",
    )
    weights = torch.load("runs/dpo/version_0/checkpoints/last.ckpt")["state_dict"]
    start = FlowMatching.load_from_checkpoint(path).denoiser.state_dict()
    assert all(torch.equal(weights[f"reference.{name}"], value) for name, value in start.items())
    assert not torch.equal(weights["denoiser.head.weight"], start["head.weight"])


@pytest.mark.parametrize(
    ("model", "source"), [("flow", "image_text"), ("dpo", "dpo_pairs"), ("vq_ar", "image_text")]
)
def test_each_model_trains_from_a_store(t2i, train, model, source):
    from test_pack import save_clip, save_vae

    save_vae("vae"), save_clip("clip")
    encoders = ("--vae", "vae", "--vqgan", "t2i-demo/vqgan", "--text-encoder", "clip")
    assert t2i("pack", "--data", source, "--data.hflip", 0, "--out", "store", *encoders)[0] == 0
    train(5, "--config", model, "--data", "packed", "--data.root", "store")
    assert all(0 < loss < 10 for loss in logged(model, "train/loss"))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("model", ["flow", "dpo", "vq_ar"])
def test_reduced_precision(train, model, precision):
    train(5, "--config", model, "--trainer.precision", precision, "--model.width", 16)
    assert 0 < logged(model, "train/loss")[0] < 10


@pytest.mark.parametrize(
    ("args", "key", "remedy"),
    [
        ("--config dpo --data image_text", "images_win", "DPOPairDataModule"),
        ("--config flow --data dpo_pairs", '"images"', "ImageTextDataModule"),
        ("--config vq_ar --vqgan.checkpoint null", "image_tokens", "--vqgan.checkpoint"),
    ],
)
def test_a_model_and_source_that_do_not_fit_name_the_key_and_the_remedy(t2i, args, key, remedy):
    status, output = t2i("train", *args.split())
    assert status == 1
    assert key in output
    assert remedy in output


def test_resuming_from_last_gives_the_same_weights(train):
    train(7, "--trainer.default_root_dir", "whole")
    for steps in (3, 5, 7):
        train(steps, "--ckpt_path", "last", "--trainer.default_root_dir", "parts")
    whole, parts = (
        torch.load(f"{p}/checkpoints/last.ckpt")["state_dict"]
        for p in ("whole/version_0", "parts/version_2")
    )
    assert all(torch.equal(whole[name], parts[name]) for name in whole)


def test_a_users_own_model_plugs_in_and_a_new_source_inherits_nothing(train):
    Path("mine.yaml").write_text(
        "class_path: datamodules.ImageTextDataModule\n"
        "init_args: {train: t2i-demo/classes, buckets: 8}"
    )
    train(2, "--config", "flow", "--model", "helpers.Recorder", "--data", "mine.yaml")
    assert len(torch.load("runs/flow/version_0/checkpoints/last.ckpt")["history"][0]) == 2
    assert "tokenizer: null" in Path("runs/flow/version_0/config.yaml").read_text()


def test_a_model_in_the_working_folder_trains_on_a_bare_path(train, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_model.py").write_text("from helpers import Recorder\nclass Mine(Recorder): pass\n")
    train(1, "--model", "my_model.Mine", "--data.train", "t2i-demo/sidecars")
    train(1, "--model", "my_model.Mine", "--data", "t2i-demo/pairs.jsonl", "--data.buckets", 8)
    assert "DPOPairDataModule" in torch.load("runs/default/version_1/checkpoints/last.ckpt")


def test_any_run_is_checkpointed_every_hundred_steps(train):
    train(101, "--model", "helpers.Recorder", "--data", "t2i-demo/classes", "--data.buckets", 8)
    assert list(Path("runs/default/version_0/checkpoints").glob("*step=100.ckpt"))


def test_data_options_may_come_first_and_a_folder_may_be_called_like_a_config(train):
    Path("dpo").mkdir()
    train(1, "--data.batch_size", 3, "--config", "dpo")
    assert "batch_size: 3" in Path("runs/dpo/version_0/config.yaml").read_text()


def test_ordinary_mistakes_get_a_message(train, t2i, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("needy.py").write_text(
        "from helpers import Recorder\nclass Needy(Recorder):\n"
        "    def training_step(self, batch): return batch['input_ids']\n"
    )
    Path("bare.yaml").write_text("train: photos")
    train(1)
    last = "runs/flow/version_0/checkpoints/last.ckpt"
    for args, message in [
        ("train --model needy.Needy --data t2i-demo/classes", 'line 3 needs the batch key "input'),
        ("train --model needy.py", "as in needy.MyModel"),
        ("train --ckpt_path runs/flow", f"such as {last}"),
        (f"train --model.width 16 --ckpt_path {last}", "is of another model"),
        ("train --trainer.devices 0", "Check the --trainer options"),
        ("train --config configs/data/coco.yaml", "Give it to --data"),
        ("train --data packed --data.buckets 8", "belongs to another class"),
        ("train --data.tokenizer ./absent", "no such folder"),
        ("plan --data bare.yaml", "names no DataModule"),
        ("check t2i-demo/classes --image_root x", "--data.NAME"),
    ]:
        status, output = t2i(*args.split())
        assert (status, message in output) == (1, True), output


def test_train_py_runs_under_ddp_with_the_overlay():
    args = (
        "--config",
        "configs/vq_ar.yaml",
        "--config",
        "configs/ddp.yaml",
        "--trainer.accelerator",
        "cpu",
    )
    output = run(
        REPO / "train.py", *args, "--trainer.max_steps", 10, "--trainer.val_check_interval", 5
    )
    assert "Starting with 2 processes" in output
    assert "Warning" not in output
    assert ".py:" not in output
    assert len(logged("vq_ar", "val/loss")) == 2


@pytest.mark.parametrize("path", ["phtos", "my-set.jsonl", "./stoer"])
def test_a_mistyped_path_is_called_that(t2i, path):
    status, output = t2i("train", "--data", path, "--data.keep_dtype", "true")
    assert status == 1 and "no such file or folder" in output
