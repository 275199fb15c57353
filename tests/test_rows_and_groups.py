"""Mixes with fixed rows or batch sizes of their own, and `group_size`."""

import json
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import datamodules as dm
from datamodules import DataError, ImageTextDataModule, MixedDataModule, PromptDataModule
from helpers import (
    BUCKETS,
    RANDOM,
    REPO,
    by_step,
    config,
    epoch,
    fit,
    logged,
    make_images,
    valid_indices,
)
from processes import on_ranks, run


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return make_images(tmp_path_factory.mktemp("few"), 7, seed=1)


def prior_mix(few, manifest, rows=(2, 2), **options):
    sources = [ImageTextDataModule(path, **RANDOM | options) for path in (few, manifest)]
    return MixedDataModule(sources, rows=rows, num_workers=0)


@pytest.mark.parametrize("buckets", [16, BUCKETS])
def test_each_batch_has_fixed_rows_and_both_sources_cycle(few, manifest, buckets):
    data, priors = prior_mix(few, manifest, (2, 3), buckets=buckets), Counter()
    for _ in range(6):
        subjects = []
        for batch in epoch(data):
            assert batch["source"].tolist() == [0, 0, 1, 1, 1]
            assert len(batch["images"]) == len(batch["prompts"]) == 5
            subjects += batch["indices"][:2][batch["valid"][:2]].tolist()
            others = batch["indices"][2:].tolist()
            assert len(set(others)) == 3
            priors.update(others)
            shapes = batch["original_sizes"] / torch.tensor(batch["images"].shape[2:])
            assert buckets == 16 or (shapes.amin(1) / shapes.amax(1)).min() >= 0.75
        assert sorted(subjects) == list(range(7))
    assert len(priors) == 50
    assert buckets != 16 or max(priors.values()) <= 2


def test_stores_mix_by_rows_and_the_tools_show_them(few, manifest, t2i):
    for name, path in (("a", few), ("b", manifest)):
        t2i("pack", "--data", config(train=path, buckets=BUCKETS), "--out", name)
    sources = [
        {"class_path": "datamodules.PackedDataModule", "init_args": {"root": n}} for n in "ab"
    ]
    data = config("MixedDataModule", sources=sources, rows=[1, 2])
    plan = json.loads(t2i("plan", "--data", data, "--json")[1])
    assert [source["delivered"] for source in plan["sources"]] == [7, 14]
    assert t2i("preview", "--data", data)[0] == 0
    stored = MixedDataModule([dm.PackedDataModule(name) for name in "ab"], rows=[1, 2])
    live = prior_mix(few, manifest, (1, 2), crop="center", hflip=0.0)
    for batch, own in zip(epoch(stored), epoch(live), strict=True):
        assert torch.equal(batch["images"], own["images"])


def own_sizes(few, manifest):
    sources = [
        ImageTextDataModule(manifest, buckets=8, batch_size=8),
        ImageTextDataModule(manifest, buckets=[(16, 16), (16, 32)], pixels_per_batch=1024),
    ]
    return MixedDataModule(sources, [1, 2], num_workers=0)


def test_each_source_keeps_its_own_batch_size(few, manifest):
    shapes = Counter(tuple(batch["images"].shape) for batch in epoch(own_sizes(few, manifest)))
    common = {shape for shape, count in shapes.items() if count > 1}
    assert common == {(8, 3, 8, 8), (4, 3, 16, 16), (2, 3, 16, 32)}


def grouped(few, manifest):
    return ImageTextDataModule(few, group_size=6, batch_size=2, num_workers=0, **RANDOM)


@pytest.mark.parametrize("make", [prior_mix, own_sizes, grouped])
def test_resume_is_exact_under_a_trainer(few, manifest, make):
    whole = fit(make(few, manifest), max_steps=30).seen
    for stop in (2, 23):
        first = fit(make(few, manifest), max_steps=stop)
        first.trainer.save_checkpoint("first.ckpt")
        assert fit(make(few, manifest), "first.ckpt", max_steps=30).seen == whole


def rest_after(state, few, manifest, rows):
    (data := prior_mix(few, manifest, rows)).load_state_dict(state)
    return [own["indices"][own["valid"] & (own["source"] == 0)].tolist() for own in epoch(data)]


def test_rows_go_on_with_the_unseen_records_on_other_ranks(few, manifest):
    data = prior_mix(few, manifest, (1, 1))
    seen = [int(batch["indices"][0]) for batch in islice(data.train_dataloader(), 3)]
    ranks = on_ranks(2, rest_after, data.state_dict(), few, manifest, (1, 1))
    assert sorted(seen + [index for rank in ranks for own in rank for index in own]) == [*range(7)]


@given(st.integers(1, 12), st.integers(1, 4), st.integers(1, 3))
def test_a_record_fills_its_rows_in_a_row_across_ranks_and_steps(manifest, size, batch, ranks):
    data = ImageTextDataModule(manifest, buckets=BUCKETS, group_size=size, batch_size=batch)
    plan = by_step(data.plan(1, ranks))
    rows = [index for step in plan for index in step]
    assert rows == [index for index in rows[::size] for _ in range(size)]
    assert len(set(rows)) * size == len(rows) > (50 - batch * ranks) * size
    assert len(plan) == len(data.plan(2, ranks))


def prompts(**options):
    return PromptDataModule(["same"] * 6, **{"group_size": 4, "batch_size": 2} | options)


def keys_of_two_epochs(batch_size):
    data = prompts(batch_size=batch_size)
    keys = ("groups", "group_seeds", "seeds")
    return [
        torch.stack([own[key] for key in keys], 1).tolist() for own in epoch(data) + epoch(data)
    ]


def test_groups_and_seeds_are_the_same_on_any_ranks():
    first, second = on_ranks(2, keys_of_two_epochs, 1)
    alone = keys_of_two_epochs(2)
    assert [one + other for one, other in zip(first, second, strict=True)] == alone
    groups, group_seeds, seeds = zip(*(row for batch in alone for row in batch), strict=True)
    assert set(Counter(groups[:24]).values()) == set(Counter(group_seeds).values()) == {4}
    assert (len(set(seeds)), min(seeds) >= 0) == (48, True)


def test_a_groups_rows_are_one_sample(few, manifest):
    batches = epoch(grouped(few, manifest))
    for at in range(0, len(batches), 3):
        assert len(torch.cat([own["images"] for own in batches[at : at + 3]]).unique(dim=0)) == 1
        assert len({prompt for own in batches[at : at + 3] for prompt in own["prompts"]}) == 1


def test_a_group_that_a_new_batch_size_cuts_comes_again_whole():
    seen = valid_indices(islice((data := prompts()).train_dataloader(), 3))
    (resumed := prompts(batch_size=4)).load_state_dict(data.state_dict())
    assert Counter(seen[:4] + valid_indices(epoch(resumed))) == dict.fromkeys(range(6), 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either weights or rows"),
        ({"rows": [1, 0.5]}, "a whole number above 0 for each source"),
        ({"rows": [1, 1], "batch_size": 3}, "the sum of rows"),
        ({"rows": [1, 1], "group_size": 2}, "group_size needs one batch_size"),
    ],
)
def test_faults_are_named(options, message):
    with pytest.raises(DataError, match=message):
        MixedDataModule([prompts(group_size=None)] * 2, **options).plan()


def test_the_dreambooth_example_learns(t2i, saved, few, manifest):
    shutil.copy(REPO / "examples/dreambooth.py", ".")
    sources = [
        yaml.safe_load(Path(config(train=own, buckets=16)).read_text()) for own in (few, manifest)
    ]
    folder = saved("StableDiffusion")[1]
    status, output = t2i(
        *("train", "--model", "dreambooth.DreamBooth", "--model.pipeline", folder),
        *("--data", config("MixedDataModule", sources=sources, rows=[2, 2], num_workers=0)),
        *("--encode.pipeline", folder, "--model.lr=0.003", "--trainer.max_steps=20"),
        "--trainer.log_every_n_steps=1",
    )
    assert status == 0, output
    assert logged("prior")[-5:].mean() < logged("prior")[:5].mean()


def test_the_grpo_example_raises_its_reward_on_two_ranks():
    shutil.copy(REPO / "examples/grpo.py", ".")
    data = config(
        "PromptDataModule", prompts=["a" * n for n in range(5, 15)], group_size=8, batch_size=4
    )
    run(
        *("-m", "datamodules", "train", "--model", "grpo.GRPO", "--data", data, "--model.lr=0.02"),
        *("--trainer.devices=2", "--trainer.accelerator=cpu", "--trainer.max_steps=30"),
        "--trainer.log_every_n_steps=1",
        ranks=2,
    )
    assert logged("reward")[-5:].mean() > logged("reward")[:5].mean() + 0.3
