"""`repeats`, `balance` and kohya's folders."""

import math
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datamodules as dm
from datamodules import DataError, ImageTextDataModule
from helpers import (
    BUCKETS,
    RANDOM,
    SHAPES,
    by_step,
    config,
    epoch,
    make_edits,
    noise,
    records,
    signatures,
    valid_indices,
    write_jsonl,
)
from test_encoders import TRAINING, three_ways

COUNTS = st.sampled_from([0, 0.1, 0.25, 0.5, 0.9, 1, 1, 1.5, 2, 2.7, 5])


def described(manifest, counts, **options):
    """Records of many shapes with these repeats: enough for a plan."""
    rows = [
        {"image": "0.png", "text": "", "times": float(count), "class": "aab"[n % 3]}
        | dict(zip(("height", "width"), SHAPES[n % 5], strict=True))
        for n, count in enumerate(counts)
    ]
    return ImageTextDataModule(rows, image_root=manifest.parent, **{"buckets": BUCKETS} | options)


def counted(plan):
    return Counter(index for step in by_step(plan) for index in step)


@given(
    st.lists(COUNTS, min_size=1, max_size=40).filter(any),
    st.integers(1, 5),
    st.integers(1, 3),
    st.sampled_from([{}, {"buckets": 8}, {"max_crop": None}, {"pixels_per_batch": 600}]),
)
def test_each_record_comes_within_one_of_its_count_and_in_its_turn(
    manifest, counts, batch_size, ranks, options
):
    data = described(manifest, counts, repeats="times", batch_size=batch_size, **options)
    plans = [data.plan(number, ranks) for number in range(30)]
    assert len({len(plan) for plan in plans}) == 1
    for seen in map(counted, plans):
        assert all(math.floor(own) <= seen[n] <= math.ceil(own) for n, own in enumerate(counts))
    total = sum(map(counted, plans), Counter())
    assert all(
        total[n] >= 30 * own - 3 and bool(total[n]) == bool(own) for n, own in enumerate(counts)
    )
    assert total.total() == 30 * math.ceil(round(sum(counts), 6))


@pytest.mark.parametrize("share", [0.1, 0.25, 0.3, 0.5])
def test_a_fraction_goes_through_all_records_before_any_comes_again(manifest, share):
    data, total = described(manifest, [1] * 50, repeats=share, batch_size=4), Counter()
    for number in range(12):
        total += counted(data.plan(number))
        assert max(total.values()) - min(total[index] for index in range(50)) <= 1
        assert len(total) == 50 or number + 1 < 1 / share


@given(st.lists(st.integers(1, 9), min_size=4, max_size=30), st.integers(2, 4))
def test_copies_share_no_batch_where_there_are_steps_enough(manifest, counts, batch_size):
    plan = by_step(
        described(manifest, counts, repeats="times", batch_size=batch_size, buckets=8).plan()
    )
    if max(counts) <= sum(counts) // batch_size:
        assert all(len(set(step)) == len(step) for step in plan)


def test_copies_are_spread_over_the_epoch_and_meet_other_records(manifest):
    plan = by_step(described(manifest, [1] * 400, repeats=4, batch_size=8, buckets=8).plan())
    steps = [[n for n, step in enumerate(plan) if index in step] for index in range(400)]
    assert np.quantile([own[-1] - own[0] for own in steps], 0.02) > len(plan) / 2
    assert np.mean([len({peer for n in own for peer in plan[n]}) for own in steps]) > 25


def test_balance_gives_each_value_an_equal_share_of_the_same_epoch(manifest):
    data = described(manifest, [1] * 60, balance="class", batch_size=4)
    for seen in (counted(data.plan(number)) for number in range(4)):
        assert (seen.total(), sum(seen[index] for index in range(2, 60, 3))) == (60, 30)
    weighted = described(manifest, [3, 1, 2] * 20, balance="class", repeats="times").plan()
    assert [sum(counted(weighted)[n] for n in range(k, 60, 3)) for k in range(3)] == [45, 15, 60]


def test_each_copy_has_its_own_draws_and_validation_has_none(manifest):
    data = ImageTextDataModule(manifest, repeats=6, val_fraction=0.2, num_workers=0, **RANDOM)
    rows = [row for batch in signatures(epoch(data)) for row in batch]
    assert len({digest for _, digest in rows}) > 0.7 * len(rows)
    assert set(Counter(valid_indices(data.val_dataloader())).values()) == {1}


def test_kohyas_folders_repeat_without_sharing_batches_live_and_packed(t2i):
    (folder := Path("img/5_sks dog")).mkdir(parents=True)
    for n in range(15):
        noise(n, (40, 38 + 2 * n)).save(folder / f"{n}.png")
    buckets = [(32, 32), (32, 40), (32, 48), (32, 56)]
    assert t2i("pack", "--data", config(train="img", buckets=buckets), "--out", "store")[0] == 0
    live = ImageTextDataModule("img", buckets=buckets, batch_size=4)
    for data in (live, dm.PackedDataModule("store", batch_size=4)):
        assert len(records(data)) == 15
        assert Counter(valid_indices(batches := epoch(data))) == dict.fromkeys(range(15), 5)
        assert all(len(set(own)) == len(own) for own in (valid_indices([b]) for b in batches))


def test_copies_have_their_own_noise_live_as_stored(saved, t2i, manifest, monkeypatch):
    monkeypatch.setitem(TRAINING, "repeats", 3)
    rows = write_jsonl(Path("m.jsonl"), [{"image": str(manifest.with_name("0.png")), "text": "a"}])
    options = {"train": rows, "buckets": 16}
    (batch, _) = three_ways(t2i, "ImageTextDataModule", options, saved("Flux")[1])
    assert len(batch["latents"].unique(dim=0)) == 3


@pytest.mark.parametrize("references", [None, "sources"])
def test_resume_is_exact_and_goes_on_at_another_batch_size(tmp_path, references):
    path = make_edits(tmp_path / "set", 20)

    def data(batch_size=4):
        options = {"repeats": 2.3, "num_workers": 0, "batch_size": batch_size}
        return ImageTextDataModule(path, references=references, **options | RANDOM)

    whole, first = epoch(data()), data()
    seen, state = list(islice(first.train_dataloader(), 5)), first.state_dict()
    for resumed in (same := data(), other := data(3)):
        resumed.load_state_dict(state)
    assert signatures(seen + epoch(same)) == signatures(whole)
    assert Counter(valid_indices(seen + epoch(other))) == Counter(valid_indices(whole))
    assert len({len(data().plan(number, 2)) for number in range(8)}) == 1


def test_the_same_global_batch_has_the_same_rows_on_any_ranks(manifest):
    plans = [
        by_step(described(manifest, [1, 2.5] * 20, repeats="times", batch_size=6 // n).plan(3, n))
        for n in (1, 2, 3)
    ]
    assert plans[0] == plans[1] == plans[2]


@pytest.mark.parametrize(
    ("cell", "message"),
    [(None, "line 2: .* has no value"), (-1, "has -1 for repeats"), (1e9, "from 0 to 1,000,000")],
)
def test_a_bad_count_is_named(manifest, cell, message):
    rows = [{"image": str(manifest.with_name("0.png")), "text": "", "n": n} for n in (1.5, cell)]
    with pytest.raises(DataError, match=message):
        ImageTextDataModule(write_jsonl(Path("m.jsonl"), rows), repeats="n").plan()


def test_a_feature_set_repeats_by_a_number_and_has_no_columns(demo):
    root = demo / "mscoco_features"
    seen = Counter(valid_indices(epoch(dm.MSCOCOFeatureDataModule(root, repeats=2, batch_size=7))))
    assert set(seen.values()) == {2}
    with pytest.raises(DataError, match='has no column "w"'):
        dm.MSCOCOFeatureDataModule(root, repeats="w").plan()
