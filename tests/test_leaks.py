"""No image is both trained on and held out, and no record changes sides."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import datamodules as dm
from datamodules import DataError, ImageTextDataModule
from helpers import Recorder, config, encoded, make_features, noise, trainer, write_jsonl

COUNT = 200


@pytest.fixture
def rows():
    Path("set/a").mkdir(parents=True)
    for n in range(COUNT):
        noise(n, (4, 4)).save(f"set/a/{n}.png")
    return [{"image": f"a/{n}.png", "text": str(n)} for n in range(COUNT)]


def images(data, **options):
    return ImageTextDataModule(data, **{"buckets": 4, "batch_size": 1, "num_workers": 0} | options)


def sides(data):
    """(the captions that are trained on, those that are validated on)."""
    splits = data.open_dataset().splits
    return [
        {own.reader.all_texts(n)[0].prompt for own in side.values() for n in own.records.indices}
        for side in (splits.train, splits.val)
    ]


def test_no_record_changes_sides_as_data_is_edited_moved_and_packed(rows, t2i):
    path = write_jsonl(Path("set/m.jsonl"), rows)
    trained, held = sides(images(path, val_fraction=0.2))
    assert 25 < len(held) < 55 and len(trained) + len(held) == COUNT

    write_jsonl(path, rows[:30:-1])
    shutil.move("set", "moved")
    rest = {row["text"] for row in rows[31:]}
    assert sides(images("moved/m.jsonl", val_fraction=0.2)) == [trained & rest, held & rest]
    assert t2i("pack", "--data", config(train="moved/m.jsonl", buckets=4), "--out", "store")[0] == 0
    assert sides(dm.PackedDataModule("store", val_fraction=0.2)) == [trained & rest, held & rest]


def test_a_set_too_small_for_its_fraction_holds_out_one_group(rows):
    path = write_jsonl(Path("set/m.jsonl"), rows[:5] * 2)
    assert list(map(len, sides(images(path, val_fraction=1e-6)))) == [4, 1]


def test_all_names_of_one_image_stay_together(rows):
    embedded = [{"image": encoded(noise(n, (4, 4))), "text": str(n)} for n in range(COUNT)]
    pq.write_table(pa.Table.from_pylist(embedded * 5), "m.parquet")
    outer = write_jsonl(Path("set/m.jsonl"), rows)
    inner = write_jsonl(Path("set/a/m.jsonl"), (row | {"image": row["image"][2:]} for row in rows))
    Path("set/b").mkdir()
    beside = write_jsonl(Path("set/b/m.jsonl"), (r | {"image": f"../{r['image']}"} for r in rows))
    for data in (
        images("m.parquet", val_fraction=0.2),
        images([outer, inner, beside], val_fraction=0.2),
        dm.MixedDataModule([images(outer), images(inner)], [1, 1], val_fraction=0.2),
        dm.MixedDataModule([images(outer, val_fraction=0.2), images(inner)], [1, 1]),
    ):
        trained, held = sides(data)
        assert not trained & held
        assert 25 < len(held) < 55 and len(trained) + len(held) == COUNT


def test_a_record_that_is_held_out_too_is_not_trained_on(rows, caplog):
    train = write_jsonl(Path("set/m.jsonl"), rows)
    (data := images(train, val=write_jsonl(Path("set/v.jsonl"), rows[:9]))).setup("fit")
    assert list(map(len, sides(data))) == [COUNT - 9, 9]
    assert "left out 9 that are held out too" in caplog.text
    assert list(map(len, sides(images(train, val=train)))) == [COUNT, COUNT]
    with pytest.raises(DataError, match="none is left to train on"):
        sides(images("set/v.jsonl", val=train))


def test_a_filter_on_the_split_leaves_validation_its_own_rows(rows):
    marked = [row | {"split": ("train", "val", "test")[n % 3]} for n, row in enumerate(rows)]
    path = write_jsonl(Path("set/m.jsonl"), marked)
    found = sides(images(path, val=path, filters=[["split", "!=", "test"]]))
    assert found == [{row["text"] for row in marked[start::3]} for start in (0, 1)]


def test_only_a_feature_set_tests_on_its_validation_data(manifest, caplog):
    with pytest.raises(DataError, match="pass it as test="):
        trainer().test(Recorder(), datamodule=images(manifest, val_fraction=0.2))
    features = dm.MSCOCOFeatureDataModule(make_features(Path("f"), 3, split="val"))
    trainer().test(model := Recorder(), datamodule=features, verbose=False)
    assert model.evaluated == [0, 1, 2]
    assert "val/ is scored" in caplog.text
