"""prompt_transform and image_transform."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import datamodules as dm
import lab
from datamodules import CaptionAugmenter, DataError, ImageTextDataModule
from helpers import BUCKETS, config, epoch, fit, records, signatures, solid
from test_pack import save_clip
from test_resume import assert_same, images, stopped

BOTH = {"prompt_transform": lab.every_generator, "image_transform": lab.Jitter()}


def test_results_are_the_same_for_any_workers_and_at_a_resume(manifest):
    whole = fit(images(manifest, **BOTH), max_steps=14)
    stopped(images(manifest, num_workers=2, **BOTH), "a.ckpt", 4)
    assert_same(fit(images(manifest, num_workers=1, **BOTH), "a.ckpt", max_steps=14), whole)
    paths = {
        "prompt_transform": "lab.every_generator",
        "image_transform": {"class_path": "lab.Jitter", "init_args": {"strength": 0.5}},
    }
    assert_same(fit(images(manifest, **paths), max_steps=14), whole)


def test_each_record_and_epoch_has_its_own_draws(manifest):
    data = images(manifest, null_text_ratio=0, **BOTH)
    plain = epoch(images(manifest, null_text_ratio=0))
    batches = epoch(data) + epoch(data)
    draws = [prompt.split()[-4:] for batch in batches for prompt in batch["prompts"]]
    assert min(len(set(column)) for column in zip(*draws, strict=True)) > 50
    assert not torch.equal(batches[0]["images"], plain[0]["images"])
    for index, row in records(data).items():
        assert row["prompts"].startswith(f"image {index} caption 0 False {index} ")


def test_the_models_random_streams_are_left_alone(manifest):
    def next_draws(**options):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(1)
        epoch(images(manifest, **options))
        return torch.rand(()), np.random.rand(), random.random()

    assert next_draws(**BOTH) == next_draws()


def test_a_prompt_is_changed_before_dropout_and_tokenizing_and_sees_its_columns(manifest):
    data = images(
        manifest,
        tokenizer="byt5",
        extra_columns={"side": "width"},
        prompt_transform=lambda prompt, context: f"{context.columns['side']} px",
    )
    for batch in epoch(data):
        rows = zip(batch["side"], batch["text_dropped"], strict=True)
        assert batch["prompts"] == ["" if dropped else f"{side} px" for side, dropped in rows]
        assert torch.equal(batch["input_ids"], data.prompt_tokenizer(batch["prompts"])[0])


@pytest.mark.parametrize("option", BOTH)
@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_names_the_record_and_is_not_retried(manifest, option, workers):
    data = images(manifest, num_workers=workers, batch_size=5, **{option: lab.fails_at_7})
    with pytest.raises(RuntimeError, match=rf"line 8: .*7\.png: {option}: OSError.*as if from"):
        epoch(data)
    assert Path("calls").read_text().split().count("7") == 1


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda own, _: own["images"], "must return a dict"),
        (lambda own, _: {"images": own["images"] / 255}, "must be a uint8 tensor"),
        (lambda own, _: {"images": own["images"][:, :4]}, "must be a uint8 tensor of"),
        (lambda own, _: own | {"hint": own["images"]}, "must be images_NAME"),
        (lambda own, at: own | {f"images_{at.index}": own["images"]}, "the same keys"),
    ],
)
def test_a_wrong_result_is_explained(manifest, transform, message):
    with pytest.raises(RuntimeError, match=message):
        epoch(images(manifest, image_transform=transform))


def test_a_path_that_leads_nowhere_is_explained(manifest):
    with pytest.raises(DataError, match=r'prompt_transform: cannot make "lab\.nothing"'):
        epoch(images(manifest, prompt_transform="lab.nothing"))


def augmented(count, training=True, **options):
    contexts = (
        dm.TransformContext(np.random.default_rng(n), training, n, {}) for n in range(count)
    )
    return [CaptionAugmenter(**options)("a, b,c,  d", context) for context in contexts]


def test_the_caption_augmenter():
    assert augmented(1, prefix="sks ", suffix="!") == ["sks a, b,c,  d!"]
    options = {"shuffle_tags": True, "tag_dropout": 0.25, "keep_tags": 1, "prefix": "x, "}
    assert augmented(1, training=False, **options) == ["x, a, b,c,  d"]
    found = augmented(2000, **options)
    assert all(text.startswith("x, a") for text in found)
    assert len(set(found)) == 1 + 3 + 6 + 6
    assert 1400 < sum("d" in text for text in found) < 1600


def test_an_augmenter_comes_back_from_a_checkpoint(manifest):
    stopped(images(manifest, prompt_transform=CaptionAugmenter("sks ")), "a.ckpt", 1)
    data = ImageTextDataModule.load_from_checkpoint("a.ckpt", weights_only=True)
    assert records(data)[0]["prompts"].startswith("sks image")


AUGMENTER = {"class_path": "datamodules.CaptionAugmenter", "init_args": {"prefix": "sks "}}


def test_a_pack_runs_the_transforms_and_says_how(manifest, t2i):
    options = {"buckets": BUCKETS, "hflip": 0.5, "batch_size": 1}
    options |= {"image_transform": "lab.edges", "prompt_transform": AUGMENTER}
    data = config(train=manifest, **options)
    status, output = t2i("pack", "--data", data, "--out", "store")
    assert (status, output.count("training=False")) == (0, 2), output
    stored = epoch(dm.PackedDataModule("store", batch_size=1))
    assert signatures(stored) == signatures(epoch(ImageTextDataModule(manifest, **options)))
    assert {"images_edges"} < stored[0].keys()
    assert t2i("preview", "--data", data)[0] == t2i("check", "store", "--data", data)[0] == 0
    changed = config(train=manifest, **options | {"image_transform": "lab.Jitter"})
    assert "stale" in t2i("check", "store", "--data", changed)[1]
    t2i(
        "pack",
        "--data",
        config(train=manifest, buckets=8, image_transform="lab.edges"),
        "--out",
        "b",
    )
    assert "packed with a transform" in t2i("check", "b")[1]  # a store's word is never run


def test_caption_variants_are_the_captions_of_so_many_epochs(manifest, t2i):
    save_clip("clip")
    options = {"buckets": 8, "batch_size": 10, "prompt_transform": "lab.every_generator"}
    data, flags = config(train=manifest, **options), ("--caption-variants", 3)
    assert t2i("pack", "--data", data, "--out", "store", "--text-encoder", "clip", *flags)[0] == 0
    live = ImageTextDataModule(manifest, **options)
    expected = {text for _ in range(3) for batch in epoch(live) for text in batch["prompts"]}
    rows = records(dm.PackedDataModule("store")).values()
    assert {text for row in rows for text in row["captions"]} == expected
    with pytest.raises(DataError, match="holds text embeddings"):
        epoch(dm.PackedDataModule("store", prompt_transform=AUGMENTER))
    assert "needs data with" in t2i("pack", "--data", manifest, "--out", "other", *flags)[1]


def test_a_store_without_embeddings_takes_a_prompt_transform(manifest, t2i):
    options = {"buckets": 8, "tokenizer": "byt5", "max_length": 60}
    t2i("pack", "--data", config(train=manifest, **options), "--out", "store")
    own = {"prompt_transform": lab.every_generator, "null_text_ratio": 0.2}
    live = epoch(ImageTextDataModule(manifest, **options, **own))
    assert signatures(epoch(dm.PackedDataModule("store", **own))) == signatures(live)


def test_a_pack_refuses_a_hook_that_it_cannot_run_and_runs_a_setup(manifest, t2i, with_demo):
    def pack(kind):
        section = {"class_path": f"lab.{kind}", "init_args": {"train": str(manifest), "buckets": 8}}
        Path("own.yaml").write_text(json.dumps(section))
        return t2i("pack", "--data", "own.yaml", "--out", "store")

    status, output = pack("Inverting")
    assert (status, "has its own on_after_batch_transfer" in output) == (1, True)
    assert "96 of 96 images" in pack("Fetching")[1]


def test_check_lists_the_records_that_a_transform_fails_on(manifest, t2i):
    data = config(train=manifest, buckets=16, image_transform="lab.fails_at_7")
    assert "error: transform (1)" in t2i("check", "--data", data)[1]


def test_random_captions_of_a_data_set_object_are_named_as_the_cause():
    def data():
        rows = lab.RandomCaptions([{"image": solid("red")}] * 8)
        return ImageTextDataModule(rows, buckets=8, batch_size=2, num_workers=0)

    with pytest.warns(UserWarning, match="row 0 has another caption at each reading"):
        stopped(data(), "a.ckpt", 1)
        with pytest.raises(DataError, match=r"stay frozen.*prompt_transform"):
            fit(data(), "a.ckpt", max_steps=2)
