"""References of any number and shape."""

import json
import tarfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import datamodules as dm
from datamodules import DataError, ImageTextDataModule
from helpers import (
    BUCKETS,
    RANDOM,
    config,
    epoch,
    fit,
    make_edits,
    noise,
    records,
    signatures,
    write_jsonl,
)

OPTIONS = {"buckets": BUCKETS, "num_workers": 0, "batch_size": 2}


@pytest.fixture(scope="module")
def edits(tmp_path_factory):
    return make_edits(tmp_path_factory.mktemp("edits"), 40)


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def numbered_columns(path):
    rows = [row | {f"s{k}": name for k, name in enumerate(row["sources"])} for row in rows_of(path)]
    return write_jsonl(path.with_name("numbered.jsonl"), rows), ["s0", "s1", "s2"]


def patterns(path):
    return path.with_name("train.jsonl"), "source{stem}_*.png"


def embedded(path):
    rows = [
        {"image": path.with_name(row["img_path"]).read_bytes(), "prompt": row["prompt"]}
        | {"sources": [path.with_name(name).read_bytes() for name in row["sources"]]}
        for row in rows_of(path)
    ]
    pq.write_table(pa.Table.from_pylist(rows), "edits.parquet")
    return "edits.parquet", "sources"


def members(path):
    with tarfile.open("0.tar", "w") as shard:
        for n, row in enumerate(rows_of(path)):
            shard.add(path.with_name(row["img_path"]), f"{n}.png")
            Path("caption").write_text(row["prompt"][0])
            shard.add("caption", f"{n}.txt")
            for k, name in enumerate(row["sources"]):
                shard.add(path.with_name(name), f"{n}.s{k}.png")
    return "0.tar", ["s0.png", "s1.png", "s2.png"]


def in_a_cell(path):
    return path, "sources"


@pytest.mark.parametrize("layout", [in_a_cell, numbered_columns, patterns, embedded, members])
def test_each_reference_is_as_it_would_be_as_a_target(edits, layout):
    given, references = layout(edits)
    found = records(ImageTextDataModule(given, references=references, **OPTIONS))
    names = [name for row in rows_of(edits) for name in row["sources"]]
    alone = [{"image": str(edits.with_name(name)), "text": ""} for name in names]
    expected = iter(records(ImageTextDataModule(alone, **OPTIONS)).values())
    assert [len(own["references"]) for own in found.values()] == [1, 2, 0, 3] * 10
    for record in found.values():
        assert all(torch.equal(own, next(expected)["images"]) for own in record["references"])
        assert ("images_ref" in record) == bool(record["references"])


def test_a_reference_of_its_targets_shape_shares_the_crop_and_flip(manifest):
    rows = [row | {"ref_img_path": row["img_path"]} for row in rows_of(manifest)]
    data = ImageTextDataModule(rows, image_root=manifest.parent, **OPTIONS | RANDOM)
    for batch in epoch(data):
        assert torch.equal(batch["references"][0], batch["images"])
        assert torch.equal(batch["images_ref"], batch["images"])


def test_reference_buckets_set_the_size(edits):
    data = ImageTextDataModule(edits, references="sources", reference_buckets=8, **OPTIONS)
    assert {own.shape[2:] for batch in epoch(data) for own in batch["references"]} == {(8, 8)}


@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 4), (2, 2), (8, 1), (3, 4)])
def test_nothing_is_dropped_and_a_ranks_records_agree(edits, world_size, batch_size):
    data = ImageTextDataModule(edits, references="sources", **OPTIONS | {"batch_size": batch_size})
    counts = [len(row["sources"]) for row in rows_of(edits)]
    plans = [data.plan(number, world_size) for number in range(3)]
    assert len({len(plan) for plan in plans}) == 1
    for plan in plans:
        ranks = [rank[rank >= 0].tolist() for step in plan for rank in step.indices]
        assert sorted(index for rank in ranks for index in rank) == list(range(40))
        assert all(len({counts[index] for index in rank}) <= 1 for rank in ranks)


def test_resume_is_exact_and_goes_on_at_another_batch_size(edits):
    def data(**changes):
        options = OPTIONS | RANDOM | {"null_reference_ratio": 0.3} | changes
        return ImageTextDataModule(edits, references="sources", **options)

    whole, first = epoch(data()), data()
    batches = iter(first.train_dataloader())
    seen = [next(batches) for _ in range(5)]
    same, other = data(), data(batch_size=3)
    for resumed in (same, other):
        resumed.load_state_dict(first.state_dict())
    assert signatures(seen + epoch(same)) == signatures(whole)
    indices = [own["indices"][own["valid"]] for own in seen + epoch(other)]
    assert sorted(torch.cat(indices).tolist()) == list(range(40))


def test_null_reference_ratio_drops_them_in_training_alone(tmp_path):
    path = make_edits(tmp_path / "set", 40, (1, 2))
    data = ImageTextDataModule(path, references="sources", null_reference_ratio=0.25, **OPTIONS)
    are_dropped = Counter(not batch["references"] for _ in range(10) for batch in epoch(data))
    assert 0.17 < are_dropped[True] / are_dropped.total() < 0.33
    assert all(record["references"] for record in records(data).values())
    with pytest.raises(DataError, match="has no references for null_reference_ratio"):
        epoch(ImageTextDataModule(path, null_reference_ratio=0.1, **OPTIONS))


def test_plain_and_editing_records_mix(edits, manifest):
    sources = [ImageTextDataModule(edits, references="sources", **OPTIONS)]
    data = dm.MixedDataModule([*sources, ImageTextDataModule(manifest, **OPTIONS)], [1, 1])
    counts = {(int(batch["source"][0]), len(batch["references"])) for batch in epoch(data)}
    assert counts == {(0, 0), (0, 1), (0, 2), (0, 3), (1, 0)}


def test_pairs_take_references_which_reach_the_step_as_floats(edits):
    rows = [
        {"chosen": row["img_path"], "rejected": row["img_path"], "text": "", "s": row["sources"]}
        for row in rows_of(edits)[1::4]
    ]
    data = dm.DPOPairDataModule(rows, image_root=edits.parent, references="s", **OPTIONS)
    references = fit(data, max_steps=1).last["references"]
    assert [-1 <= own.min() < 0 < own.max() <= 1 for own in references] == [True, True]


def test_the_edits_of_one_image_stay_on_one_side(tmp_path):
    for n in range(120):
        noise(n, (8, 8)).save(f"{n}.png")
    rows = [{"image": f"{n}.png", "text": "", "from": f"{100 + n // 5}.png"} for n in range(100)]
    data = ImageTextDataModule(rows, references="from", val_fraction=0.3, **OPTIONS)
    assert set(Counter(index // 5 for index in records(data)).values()) == {5}


def test_the_tools_show_references_and_empty_places(edits, t2i):
    data = config(train=edits, references="sources", buckets=BUCKETS, batch_size=4)
    status, output = t2i("plan", "--data", data, "--world-size", 2)
    assert status == 0
    assert "stay empty" in output and "reference_buckets" in output
    assert t2i("preview", "--data", data)[0] == 0
    assert t2i("check", "--data", data, "--report", "report.html")[0] == 0
    assert 'class="reference"' in Path("report.html").read_text()
