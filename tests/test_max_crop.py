"""max_crop, and the report of the worst crop."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datamodules as dm
from datamodules import DataError, ImageTextDataModule
from helpers import BUCKETS, config, epoch, fit, opened_image, sizes_only, write_jsonl
from processes import on_ranks
from test_plan import coco_like
from test_resume import assert_same, flat, images, stopped


def lost(size, target):
    ratio = size[0] / size[1] * target[1] / target[0]
    return 1 - min(ratio, 1 / ratio)


def valid_rows(step):
    return step.indices[step.indices >= 0].tolist()


def own_buckets(data):
    """Each record's, from the steps of validation's kind."""
    return {
        int(index): step.size
        for step in data.predict_dataloader().plan
        for index in step.indices[0]
    }


@given(
    st.lists(st.tuples(st.integers(100, 900), st.integers(100, 900)), min_size=8, max_size=300),
    st.integers(1, 9),
    st.integers(1, 4),
    st.sampled_from([0, 0.1, 0.25, 1]),
    st.sampled_from([{}, {"buckets": ["mar_256", "mar_512"], "pixels_per_batch": 800_000}]),
)
def test_the_plan_keeps_its_promises(sizes, batch, ranks, most, options):
    with tempfile.TemporaryDirectory() as folder:
        path = sizes_only(Path(folder), sizes)
        data = ImageTextDataModule(path, batch_size=batch, max_crop=most, **options)
        own = own_buckets(data)
        if len(sizes) < (13 if options else batch) * ranks:
            return
        plans = [data.plan(n, ranks) for n in range(3)]
        data.batch_size, data.pixels_per_batch = batch * ranks, None
        alone = data.plan(0, 1)
    assert len(set(map(len, plans))) == 1
    if not options:
        assert list(map(valid_rows, plans[0])) == list(map(valid_rows, alone))
    for plan in plans:
        delivered = [index for step in plan for index in valid_rows(step)]
        rooms = [800_000 // np.prod(step.size) if options else batch for step in plan]
        assert (
            len(set(delivered)) == len(delivered) > len(sizes) - (13 if options else batch) * ranks
        )
        for step, room in zip(plan, rooms, strict=True):
            assert 0 < step.indices.shape[1] <= room
            for index in valid_rows(step):
                assert step.size == own[index] or lost(sizes[index], step.size) <= most + 1e-9


def test_the_example_in_the_source(tmp_path):
    buckets = [(400, 200), (300, 300), (220, 400), (200, 400)]
    sizes = [
        size for size, count in zip(buckets, (3, 18, 5, 11), strict=True) for _ in range(count)
    ]
    data = ImageTextDataModule(
        sizes_only(tmp_path, sizes), buckets=buckets, batch_size=8, max_crop=0.2
    )
    assert sorted(step.indices.size for step in data.plan()) == [3, 8, 8, 8, 8]


def test_on_many_ranks_every_record_is_seen_and_few_steps_are_short(tmp_path):
    data = ImageTextDataModule(sizes_only(tmp_path, coco_like(10_000)), batch_size=4)
    plans = [data.plan(n, 64) for n in range(8)]
    assert len(plans[0]) <= 1.1 * (10_000 // 256)
    assert len({index for plan in plans for step in plan for index in valid_rows(step)}) == 10_000


def test_one_bucket_and_near_shapes_keep_the_stream_with_no_limit(tmp_path):
    path = sizes_only(tmp_path, [(100, 95 + n % 11) for n in range(101)])
    for buckets in (8, "mar_256"):
        default, free = (
            ImageTextDataModule(path, buckets=buckets, batch_size=4, **options).plan(1, 2)
            for options in ({}, {"max_crop": None})
        )
        assert list(map(valid_rows, default)) == list(map(valid_rows, free))


def rare_shape_on_this_rank(manifest):
    data = ImageTextDataModule(manifest, buckets=BUCKETS, batch_size=2, num_workers=0)
    return [(batch["indices"].tolist(), batch["valid"].tolist()) for batch in epoch(data)]


def test_a_shape_rarer_than_the_ranks_is_evened_out_with_marked_repeats(tmp_path):
    path = sizes_only(tmp_path, [(20, 20)] * 12 + [(10, 30)])
    steps = list(zip(*on_ranks(3, rare_shape_on_this_rank, path), strict=True))
    assert len(steps) == 3
    assert (([12], [True]), ([12], [False]), ([12], [False])) in steps


def test_real_photos_keep_their_heads(shared, t2i, caplog):
    paths = sorted((shared / "photos").glob("*.jpg"))
    path = write_jsonl(Path("m.jsonl"), [{"image": str(own), "text": ""} for own in paths])
    sizes = [opened_image(own).size[::-1] for own in paths]

    def worst(data, epochs):
        own = own_buckets(data)
        steps = (step for n in range(epochs) for step in data.plan(n))
        return max(lost(sizes[n], s.size) for s in steps for n in s.indices[0] if own[n] != s.size)

    (data := ImageTextDataModule(path, batch_size=32, max_crop=None)).setup("fit")
    assert worst(data, 4) > 0.4
    free = ("--data.batch_size", 32, "--data.max_crop", "null")
    said = rf"pooled with other buckets is {worst(data, 4):.0%}\. .*max_crop"
    assert re.search(said, caplog.text)
    assert re.search(said, t2i("check", path, *free)[1])
    assert f"is {worst(data, 1):.0%}." in t2i("plan", "--data", path, *free)[1]

    data.max_crop = 0.25
    assert worst(data, 9) <= 0.25
    seen = {n for epoch in range(9) for step in data.plan(epoch) for n in step.indices[0]}
    assert seen == set(range(len(paths)))
    assert len(data.plan()) <= 8
    output = t2i("plan", "--data", config(train=path, batch_size=32, max_crop=0.25), "--json")[1]
    assert json.loads(output)["missed"] < 32


def test_it_resumes_exactly_and_with_another_batch_size(manifest):
    stopped(images(manifest, max_crop=0.1), "a.ckpt", 3)
    whole = fit(images(manifest, max_crop=0.1), max_epochs=2)
    assert_same(fit(images(manifest, max_crop=0.1), "a.ckpt", max_epochs=2), whole)
    other = fit(images(manifest, max_crop=0.1, batch_size=3), "a.ckpt", max_epochs=1)
    assert len(set(flat(other.seen))) == len(flat(other.seen)) > 50 - 3
    with pytest.raises(DataError, match=r"max_crop: 0\.1 then, 0\.25 now"):
        fit(images(manifest, max_crop=0.25), "a.ckpt", max_epochs=2)


def test_in_a_mix_a_source_still_runs_through_all_before_it_repeats(manifest):
    data = dm.MixedDataModule([images(manifest, max_crop=0.1), images(manifest)], [1, 2])
    steps = (step for n in range(6) for step in data.plan(n) if step.source == 0)
    seen = [index for step in steps for index in step.indices[0]]
    count = sum(step.indices.size for step in images(manifest, max_crop=0.1).plan())
    assert len(set(seen[:count])) == len(set(seen[count : 2 * count])) == count > 50 - 8


@pytest.mark.parametrize("most", [0.1, 0.5])
def test_a_stores_steps_shrink_no_further_than_allowed(manifest, t2i, most):
    buckets = [*BUCKETS, (15, 17)]
    t2i("pack", "--data", config(train=manifest, buckets=buckets), "--out", "store")
    data = dm.PackedDataModule("store", batch_size=8, max_crop=most)
    own, batches = own_buckets(data), epoch(data)
    assert sum(len(batch["indices"]) for batch in batches) > 50 - 8
    for batch in batches:
        size = tuple(batch["images"].shape[2:])
        for index, original in zip(batch["indices"].tolist(), batch["original_sizes"], strict=True):
            kept = (1 - lost(original, own[index])) * np.prod(size) / np.prod(own[index])
            assert size == own[index] or 1 - kept <= most
