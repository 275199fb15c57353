"""What large data sets share through the cache is never stale, and changes no batch."""

import os
import pickle
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, ImageTextDataModule, PackedDataModule
from datamodules.plan.buckets import Buckets
from datamodules.plan.dealing import BucketedRecords
from datamodules.sources.images import ImageSource
from datamodules.sources.index import mapped, sizes
from helpers import (
    BUCKETS,
    RANDOM,
    config,
    epoch,
    indices_of,
    make_images,
    signatures,
    solid,
)
from test_remote import everything, make_shards

pytestmark = pytest.mark.usefixtures("cache")
ROWS = 60_000


@contextmanager
def large_from(records):
    owners = [own for name, own in sys.modules.items() if name.startswith("datamodules.")]
    with pytest.MonkeyPatch.context() as change:
        for owner in owners:
            if "MANY_RECORDS" in vars(owner):
                change.setattr(owner, "MANY_RECORDS", records)
        yield


def write_table(seed=0):
    draw = np.random.default_rng(seed)
    columns = {
        "image": [f"{n}.png" for n in draw.integers(ROWS // 2, size=ROWS)],
        "text": "a caption",
        "width": draw.integers(10, 40, ROWS),
        "height": draw.integers(10, 40, ROWS),
        "score": draw.random(ROWS),
        "split": draw.choice(["train", "test"], ROWS, p=[0.99, 0.01]),
    }
    solid("red").save(columns["image"][0])
    (frame := pd.DataFrame(columns)).to_parquet("set.parquet")
    return frame


def opened(**options):
    return ImageTextDataModule("set.parquet", buckets=BUCKETS, **options).open_dataset()


def test_every_change_of_the_data_or_the_options_is_seen():
    for seed, low, step, fraction in (
        (0, 0.1, 7, 0.1),
        (0, 0.1, 7, 0.1),
        (0, 0.05, 7, 0.1),
        (0, 0.05, 9, 0.1),
        (0, 0.05, 9, 0.02),
        (1, 0.05, 9, 0.02),
    ):
        if seed or not os.path.exists("set.parquet"):
            frame = write_table(seed)
        names = [f"{n}.png" for n in range(0, 3000, step)]
        options = {"exclude": names, "filters": [["score", ">", low], ["width", ">", 10]]}
        dataset = opened(val_fraction=fraction, **options)
        train, val = (frame.iloc[own.records.indices] for own in dataset.splits.all())
        expected = frame.query("score > @low and width > 10 and split == 'train'")
        assert sorted([*train.index, *val.index]) == list(expected.query("image != @names").index)
        assert not set(train.image) & set(val.image)
        assert len(val) / len(train) == pytest.approx(fraction / (1 - fraction), rel=0.1)
        with large_from(10**9):
            assert dataset.identity() == opened(val_fraction=fraction, **options).identity()


def test_a_later_start_looks_at_no_name_and_workers_get_no_copies(cache):
    write_table()
    options = {"val_fraction": 0.01, "exclude": ["7.png", "absent.png"], "max_crop": 0.3}
    first = opened(**options).identity()
    with patch.object(ImageSource, "files", None), patch.object(ImageSource, "groups", None):
        split = (dataset := opened(**options)).first_split
    assert dataset.identity() == first
    assert len(sent := pickle.dumps(split)) < ROWS // 4
    assert np.array_equal(pickle.loads(sent).records.indices, split.records.indices)
    shutil.rmtree(cache)
    assert np.array_equal(pickle.loads(pickle.dumps(split)).records.indices, split.records.indices)


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_large_store_gives_the_batches_of_a_small_one(t2i, manifest, cache, has_cache):
    source = config(train=manifest, buckets=BUCKETS, hflip=0.5, extra_columns=["source_row"])
    assert t2i("pack", "--data", source, "--out", "store")[0] == 0
    options = {"batch_size": 4, "val_fraction": 0.2, "exclude": ["3.png"], "null_text_ratio": 0.3}
    expected = everything(PackedDataModule("store", **options))
    shutil.rmtree(cache)
    if not has_cache:
        cache.touch()
    with large_from(1):
        assert everything(PackedDataModule("store", **options)) == expected
        data = PackedDataModule("store", num_workers=1, **options)
        data.setup("fit")
        assert everything(pickle.loads(pickle.dumps(data))) == expected
    assert bool(list(cache.glob("*/*/array.npy"))) == has_cache


def test_more_shards_than_can_be_mapped_at_once(cache):
    make_shards("set", shards=30, each=3)
    options = RANDOM | {"batch_size": 4, "num_workers": 0, "extra_columns": ["source_row"]}
    options |= {"val_fraction": 0.1, "exclude": ["5.png"], "filters": [["source_row", "<", 2]]}
    with patch.object(mapped, "_MAPPED_AT_ONCE", 4), patch.object(mapped, "_MAPPED", None):
        mapped._MAPPED = mapped.deque()
        found = everything(ImageTextDataModule("set", **options))
        assert Path("/proc/self/maps").read_text().count(str(cache)) <= 4
    assert found == everything(ImageTextDataModule("set", **options))


@given(st.integers(0, 2**32), st.integers(1, 20_000))
def test_a_buckets_records_are_found_by_their_places(seed, count):
    draw = np.random.default_rng(seed)
    bucket_of = draw.choice(3, 2 * count, p=[0.9, 0.0999, 0.0001]).astype(np.uint16)
    indices = np.sort(draw.choice(2 * count, count, replace=False))
    records = BucketedRecords(indices, Buckets.parse(BUCKETS), bucket_of)
    for bucket in range(3):
        members = indices[bucket_of[indices] == bucket]
        places = draw.permutation(len(members))[:20]
        assert records.counts[bucket] == len(members)
        assert records.in_bucket(bucket, places).tolist() == members[places].tolist()


def test_a_large_set_has_the_stand_ins_of_a_small_one(tmp_path):
    manifest = make_images(tmp_path / "set", 90)
    os.remove("set/7.png")
    options = RANDOM | {"batch_size": 5, "max_bad_fraction": 0.1}
    with pytest.warns(UserWarning, match="7.png"):
        expected = epoch(ImageTextDataModule(manifest, **options))
        with large_from(1):
            found = epoch(ImageTextDataModule(manifest, **options))
    assert 7 not in indices_of(found)
    assert signatures(found) == signatures(expected)


def test_more_records_than_ids_is_refused(manifest):
    class Endless:
        def __len__(self):
            return 2**31

        def __getitem__(self, index):
            raise AssertionError("it was read")

    with pytest.raises(DataError, match=r"2,147,483,648 records.*MixedDataModule"):
        ImageTextDataModule(Endless()).setup("fit")
    with patch("datamodules.io.limits.MOST_RECORDS", 99), pytest.raises(DataError, match="100 rec"):
        ImageTextDataModule([manifest, manifest]).setup("fit")


def test_many_rows_of_few_files_read_and_watch_each_file():
    for n in range(3):
        solid("red", (40, 40)).save(f"{n}.png")
    pd.DataFrame({"image": [f"{n % 3}.png" for n in range(ROWS)], "text": ""}).to_parquet(
        "set.parquet"
    )
    with patch.object(sizes, "size_if_readable", wraps=sizes.size_if_readable) as read:
        assert len(opened(filters=[["height", ">", 20]]).first_split.records) == ROWS
    assert read.call_count == 3
    solid("red", (10, 10)).save("1.png")
    kept = opened(filters=[["height", ">", 20]]).first_split.records.indices
    assert kept.tolist() == [n for n in range(ROWS) if n % 3 != 1]
