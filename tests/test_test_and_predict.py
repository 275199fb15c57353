"""Test data, lists of prompts, and the commands that evaluate."""

import json
from pathlib import Path

import pandas as pd
import pytest

import datamodules as dm
from datamodules import DataError, ImageTextDataModule, PromptDataModule
from helpers import Recorder, config, epoch, fit, make_images, records, trainer, write_jsonl

PROMPTS = ["a cat, sitting", "007", 'a sign that says "OPEN"', "猫"]


def scored(stage, data):
    getattr(trainer(), stage)(model := Recorder(), datamodule=data)
    return len(model.evaluated)


def test_each_stage_has_its_own_data_also_in_a_mix_and_a_store(tmp_path, t2i):
    paths = {
        name: make_images(tmp_path / name, n) for name, n in (("train", 9), ("val", 5), ("test", 7))
    }
    t2i("pack", "--data", config(**paths, buckets=8), "--out", "store")
    live = ImageTextDataModule(**paths, buckets=8, num_workers=0)
    for data in (live, dm.PackedDataModule("store"), dm.MixedDataModule([live], [1])):
        assert [scored(stage, data) for stage in ("validate", "test", "predict")] == [5, 7, 5]

    only = ImageTextDataModule(test=paths["test"], buckets=8, num_workers=0)
    assert [scored(stage, only) for stage in ("test", "predict")] == [7, 7]
    with pytest.raises(DataError, match="is test data, and there is no training data"):
        fit(only)
    with pytest.raises(DataError, match="pass it as test="):
        scored("test", ImageTextDataModule(val=paths["val"], buckets=8))
    with pytest.raises(DataError, match="Give train, val or test"):
        ImageTextDataModule().setup()


def test_a_folder_of_splits_gives_each_its_own(tmp_path):
    (tmp_path / "set").mkdir()
    for name, count in (("train", 9), ("validation", 5), ("test", 7)):
        make_images(tmp_path / "set" / name, count).with_name("pairs.jsonl").unlink()
    data = ImageTextDataModule("set", "set", test="set", buckets=8, num_workers=0)
    assert [scored(stage, data) for stage in ("validate", "test")] == [5, 7]


def written(name, text, encoding="utf-8"):
    Path(name).write_text(text, encoding)
    return name


FRAME = pd.DataFrame({"Prompt": PROMPTS, "seed": range(4)})


@pytest.mark.parametrize(
    "make",
    [
        lambda: PROMPTS,
        lambda: tuple(PROMPTS),
        lambda: FRAME,
        lambda: written("p.txt", "\n".join(PROMPTS)),
        lambda: written("prompts", "\n" + " \r\n\r\n".join(PROMPTS) + "\r\n", "utf-16"),
        lambda: written("p.json", json.dumps(PROMPTS)),
        lambda: written("p.csv", FRAME.to_csv(index=False)),
        lambda: written("p.csv", FRAME[["Prompt"]].to_csv(index=False)),
        lambda: written("p.tsv", FRAME.to_csv(index=False, sep="\t")),
        lambda: write_jsonl(Path("p.jsonl"), [{"text": text} for text in PROMPTS]),
        lambda: FRAME.to_parquet("p.parquet") or "p.parquet",
    ],
)
def test_prompts_in_any_form(make):
    assert [row["prompts"] for row in records(PromptDataModule(make())).values()] == PROMPTS


def test_prompts_take_columns_filters_a_transform_and_a_tokenizer():
    data = PromptDataModule(
        FRAME,
        extra_columns=["seed"],
        filters=[["seed", ">", 0]],
        prompt_transform=dm.CaptionAugmenter("sks "),
        tokenizer="byt5",
        batch_size=3,
    )
    (batch,) = epoch(data)
    assert batch["prompts"] == ["sks " + PROMPTS[seed] for seed in batch["seed"]]
    assert batch["input_ids"].shape == (3, 77)
    assert [scored(stage, data) for stage in ("validate", "test", "predict")] == [3, 3, 3]


@pytest.mark.parametrize("model", ["flow", "vq_ar"])
def test_the_commands_take_trains_config(t2i, with_demo, model):
    common = ("--config", model, "--trainer.accelerator", "cpu", "--ckpt_path", "last")
    assert "has no checkpoint" in t2i("validate", *common)[1]
    assert t2i("train", *common, "--trainer.max_steps", 2)[0] == 0
    assert "val/loss" in t2i("validate", *common)[1]
    assert "test/loss" in t2i("test", *common, "--data.test", "t2i-demo/sidecars")[1]
    prompts = config("PromptDataModule", prompts=PROMPTS, batch_size=3, tokenizer="byt5")
    status, output = t2i("predict", *common, "--data", prompts)
    assert status == 0, output
    assert sorted(path.stem for path in Path().glob("runs/*/*/predictions/*")) == list("0123")
    for command in ("check", "plan", "preview"):
        assert t2i(command, "--data", prompts)[0] == 0
