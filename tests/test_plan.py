import math
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, ImageTextDataModule
from helpers import sizes_only

COCO_SHAPES = {
    (480, 640): 26,
    (427, 640): 22,
    (640, 480): 8,
    (640, 427): 6,
    (375, 500): 5,
    (612, 612): 3,
}


def module(folder, sizes, **options):
    """With full steps alone. test_max_crop.py has the plans under a limit."""
    data = ImageTextDataModule(sizes_only(Path(folder), sizes), **{"max_crop": None} | options)
    data.setup("fit")
    return data


def flat(plan):
    return np.concatenate([step.indices.ravel() for step in plan])


def coco_like(count):
    """COCO's common sizes, and 30% spread between 1:2 and 2.5:1."""
    draw = np.random.default_rng(0)
    weights = np.array(list(COCO_SHAPES.values()))
    common = draw.choice(list(COCO_SHAPES), count, p=weights / weights.sum())
    ratios = np.exp(draw.normal(0.2, 0.33, count))
    odd = np.stack([640 / np.maximum(ratios, 1), 640 * np.minimum(ratios, 1)], 1).astype(int)
    return np.where(draw.random((count, 1)) < 0.3, odd, common)


def test_coco_at_64_ranks_delivers_all_but_the_remainder_with_little_cropping(tmp_path):
    sizes = coco_like(10_000)
    data, missed = module(tmp_path, sizes, batch_size=4), []
    for epoch in range(5):
        plan = data.plan(epoch, world_size=64)
        assert len(set(flat(plan))) == len(flat(plan)) == 9_984
        scales = np.concatenate([step.size / sizes[step.indices.ravel()] for step in plan])
        assert 1 - (scales.min(1) / scales.max(1)).mean() <= 0.04
        missed += set(range(10_000)) - set(flat(plan))
    assert max(Counter(missed).values()) <= 2


def test_a_lone_odd_shape_is_not_the_one_that_is_always_missed(tmp_path):
    data = module(tmp_path, [(100, 100)] * 32 + [(300, 100)], batch_size=8)
    assert sum(32 in flat(data.plan(epoch)) for epoch in range(10)) >= 8


def test_images_go_to_the_nearest_bucket_by_log_aspect_ratio(tmp_path):
    sizes = coco_like(300)
    buckets = [(256, 256), (176, 352), (352, 176), (224, 288), (288, 208)]
    for step in module(tmp_path, sizes, batch_size=1, buckets=buckets).plan():
        height, width = sizes[step.indices.item()]
        assert step.size == min(buckets, key=lambda b: abs(math.log(b[1] / b[0] * height / width)))


@pytest.mark.parametrize(
    ("buckets", "expected"),
    [
        (48, {(48, 48)}),
        ([[32, 64]], {(32, 64)}),
        (
            {"base": 256, "count": 3, "min_ratio": 0.5, "max_ratio": 2, "multiple": 16},
            {(352, 176), (256, 256), (224, 272), (176, 352)},
        ),
    ],
)
def test_kinds_of_bucket_set(tmp_path, buckets, expected):
    sizes = [(1000, width) for width in range(400, 2400, 20)]
    assert {
        s.size for s in module(tmp_path, sizes, batch_size=1, buckets=buckets).plan()
    } == expected


@pytest.mark.parametrize("scale", [1, 2, 4])
def test_presets_are_longcats_twenty_sizes(tmp_path, scale):
    listed = (
        "176x352 176x336 192x336 192x320 208x304 208x288 224x288 224x272 240x272 240x256 "
        "256x256 256x240 272x240 272x224 288x224 288x208 304x208 320x192 336x192 352x176"
    )
    sizes = [tuple(int(side) * scale for side in size.split("x")) for size in listed.split()]
    plan = module(tmp_path, sizes, batch_size=1, buckets=f"mar_{256 * scale}").plan()
    assert all(step.size == sizes[step.indices.item()] for step in plan)


@pytest.mark.parametrize(
    "buckets", ["mar_255", 0, [], [(0, 4)], [256, 512], {"bass": 4}, {"base": 8}, 2.5, [(1, 2, 3)]]
)
def test_senseless_buckets_are_refused(buckets):
    with pytest.raises(DataError, match="bucket"):
        ImageTextDataModule("unread", buckets=buckets)


@pytest.mark.parametrize("option", [{"batch_size": 2.5}, {"batch_size": None}, {"seed": 1.0}])
def test_counts_must_be_whole_numbers(option):
    with pytest.raises(DataError, match="whole number"):
        ImageTextDataModule("unread", **option)


def test_less_than_one_global_batch_is_an_error(tmp_path):
    with pytest.raises(DataError, match=r"10 records.*global batch of 12"):
        module(tmp_path, [(9, 9)] * 10, batch_size=4).plan(world_size=3)


def test_an_image_goes_to_the_largest_set_that_needs_no_upscaling(tmp_path):
    sizes = [(600, 600), (512, 512), (511, 511), (100, 100), (352, 704), (350, 700)]
    plan = module(tmp_path, sizes, batch_size=1, buckets=["mar_256", "mar_512"]).plan()
    assert [s.size for s in sorted(plan, key=lambda step: step.indices.item())] == [
        *[(512, 512), (512, 512), (256, 256), (256, 256), (352, 704), (176, 352)]
    ]


def test_pooling_never_moves_a_small_image_up_to_a_larger_set(tmp_path):
    sizes = np.concatenate([coco_like(205) * 2, coco_like(198) // 2])
    data = module(tmp_path, sizes, batch_size=8, buckets=["mar_256", "mar_512"])
    for step in (step for epoch in range(5) for step in data.plan(epoch, 2)):
        assert math.prod(step.size) < 100_000 or step.indices.max() < 205


@pytest.mark.parametrize("pixels", [None, 4 * 512**2])
def test_a_smallest_set_of_less_than_a_batch_is_not_missed_in_every_epoch(tmp_path, pixels):
    sizes = [(300, 300)] * 200 + [(1024, 1024)] * 10_000
    options = {"batch_size": 4, "buckets": ["mar_256", "mar_512"], "pixels_per_batch": pixels}
    plans = [module(tmp_path, sizes, **options).plan(epoch, 64) for epoch in range(25)]
    assert len({index for plan in plans for index in flat(plan)}) == len(sizes)
    assert all(sum(step.size == (256, 256) for step in plan) == 1 for plan in plans)


def test_a_pixel_budget_gives_small_buckets_larger_batches(tmp_path):
    data = module(
        tmp_path,
        [(600, 600), (300, 300)] * 40,
        buckets=[[(256, 256)], 512],
        pixels_per_batch=2 * 512**2,
    )
    shapes = {(step.size, step.indices.shape) for step in data.plan(world_size=2)}
    assert shapes == {((512, 512), (2, 2)), ((256, 256), (2, 8))}
    data.pixels_per_batch = 1000
    with pytest.raises(DataError, match="pixels_per_batch"):
        data.plan()


@given(
    seed=st.integers(0, 2**32),
    batch_size=st.integers(1, 4),
    world_size=st.integers(1, 8) | st.sampled_from([63, 64, 1024]),
    batches=st.floats(1, 6),
    buckets=st.sampled_from(["mar_256", 32, ["mar_256", "mar_512"], {"count": 4}])
    | st.lists(st.tuples(st.integers(128, 400), st.integers(128, 400)), min_size=1, max_size=6),
    budget=st.booleans(),
)
def test_guarantees_of_any_plan(seed, batch_size, world_size, batches, buckets, budget):
    draw = np.random.default_rng(seed)
    pixels = 512 * 512 * batch_size if budget and buckets != 32 and world_size < 100 else None
    largest = world_size * (pixels // 128**2 if pixels else batch_size)
    count = int(largest * batches)
    sizes = draw.integers(50, 1200, (count, 2))
    with tempfile.TemporaryDirectory() as folder:
        options = {"batch_size": batch_size, "buckets": buckets, "pixels_per_batch": pixels}
        data = module(folder, sizes, seed=seed, **options)
    plans = [data.plan(epoch, world_size) for epoch in range(3)]
    assert len({len(plan) for plan in plans}) == 1
    for plan in plans:
        assert len(set(flat(plan))) == len(flat(plan)) > count - largest
        for step in plan:
            per_rank = pixels // math.prod(step.size) if pixels else batch_size
            assert step.indices.shape == (world_size, per_rank)
    assert np.array_equal(flat(plans[0]), flat(data.plan(0, world_size)))
    assert count < 20 or not np.array_equal(flat(plans[0]), flat(plans[1]))


def test_global_batches_do_not_depend_on_how_they_are_divided(tmp_path):
    one, other = (module(tmp_path, coco_like(200), batch_size=size) for size in (12, 3))
    assert np.array_equal(flat(one.plan(1, 1)), flat(other.plan(1, 4)))


def test_neighbouring_seeds_do_not_share_epochs(tmp_path):
    one, other = (module(tmp_path, coco_like(64), batch_size=4, seed=seed) for seed in (0, 1))
    assert not np.array_equal(flat(one.plan(1)), flat(other.plan(0)))


def test_every_order_is_about_equally_likely(tmp_path):
    data = module(tmp_path, [(9, 9)] * 4, batch_size=4)
    counts = Counter(tuple(flat(data.plan(epoch))) for epoch in range(2400))
    assert len(counts) == 24
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 50  # chi-squared, p = 0.001
