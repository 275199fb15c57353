"""Packing in parts and to a URL, several stores as one, and images that a cluster copies once."""

import json
import os
import shutil
import signal
import time
import uuid
from collections import Counter, namedtuple
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist

from datamodules import DataError, ImageTextDataModule, PackedDataModule
from datamodules.sources.index import building
from helpers import (
    BUCKETS,
    REPO,
    config,
    encoded,
    epoch,
    finish,
    make_edits,
    make_images,
    noise,
    records,
    signatures,
    start,
)
from processes import on_ranks, run
from test_changed_data import every, names, write_set
from test_changed_data import run as run_on


@pytest.fixture
def pack(t2i):
    def packed(data, out, *more, status=0):
        found, output = t2i("pack", "--data", data, "--out", out, *more)
        assert found == status, output
        return output

    return packed


def everything(root, **options):
    data = PackedDataModule(root, batch_size=4, null_text_ratio=0.3, **options)
    return signatures([*epoch(data), *data.val_dataloader()])


@pytest.mark.parametrize("kind", ["held out when packing", "held out later", "edits"])
def test_parts_give_the_batches_of_the_whole(pack, t2i, tmp_path, kind):
    options = {"train": make_images(tmp_path / "set", 40), "val_fraction": 0.05}
    later = {"val_fraction": options.pop("val_fraction")} if kind == "held out later" else {}
    if kind == "edits":
        options |= {"train": make_edits(tmp_path / "set", 40), "references": "sources"}
    pack(data := config(buckets=BUCKETS, hflip=0.5, tokenizer="byt5", **options), "whole")
    for number in range(5):
        pack(data, f"parts/{number}", "--part", f"{number}/5")
    whole = everything("whole", **later)
    assert everything("parts/*", **later) == whole
    assert everything([f"parts/{n}" for n in (3, 1, 4, 0, 2)], num_workers=2, **later) == whole
    assert 'parts/*", in quotes' in t2i("plan", "--data", "parts")[1]
    for command in ("check", "plan", "preview"):
        status, output = t2i(command, "--data", "parts/*")
        assert status == 0 and "not be compared" not in output, output


def test_a_part_reads_only_its_share_of_the_images(pack, http):
    write_set("a", range(90))
    data, shares = config(train=f"{http.url}/a/m.jsonl", buckets=BUCKETS), []
    for number in range(3):
        http.log.clear()
        pack(data, f"p{number}", "--part", f"{number}/3")
        shares.append({own.path for own in http.log if own.path.endswith(".png") and own.sent > 1})
    assert sum(map(len, shares)) == len(set.union(*shares)) == 90
    assert all(18 < len(share) < 42 for share in shares)


def test_more_parts_than_records(pack):
    data = config(train=write_set("a", range(2)), buckets=8)
    for number in range(4):
        pack(data, f"p{number}", "--part", f"{number}/4")
    assert sorted(names(epoch(PackedDataModule("p{0..3}", batch_size=1)))) == every("a", range(2))


def test_a_missing_or_doubled_part_is_an_error(pack):
    data = config(train=write_set("a", range(12)), buckets=8)
    for number in range(3):
        pack(data, f"p{number}", "--part", f"{number}/3")
    shutil.copytree("p1", "again")
    pack(data, "whole")
    write_set("a", range(13))
    pack(data, "late", "--part", "2/3")
    for roots, message in (
        ("p0", "one of 3 parts, .* are missing: 1, 2"),
        (["p*", "again"], "p1 and .*again hold the same records"),
        (["p0", "p1", "late"], "missing: 2.*packed from other data"),
        (["whole", "p*"], "are packs of the same records"),
        ([], "root must be a path"),
    ):
        with pytest.raises(DataError, match=message):
            PackedDataModule(roots).setup()
    assert "holds part 0/3" in pack(data, "p0", "--part", "1/3", status=1)
    assert "from 0 to N - 1" in pack(data, "p3", "--part", "3/3", status=1)


@pytest.mark.parametrize(
    ("other", "differences"),
    [
        (("--data.buckets", 16), "buckets"),
        (("--dtype", "float16"), "type"),
        (("--encoder", "lab.Patches"), "encoders"),
        (("--data.tokenizer", "byt5"), "tokenizer"),
    ],
)
def test_stores_that_differ_are_refused(pack, other, differences):
    pack(config(train=write_set("a", range(4)), buckets=8), "one")
    pack(config(train=write_set("b", range(4)), buckets=8), "other", *other)
    with pytest.raises(DataError, match=f"differ in their {differences}"):
        PackedDataModule(["one", "other"]).setup()


def test_a_store_grows_by_another_in_mid_epoch(pack):
    for week in "ab":
        pack(config(train=write_set(week, range(20)), buckets=8), f"weeks/{week}")
    options = {"batch_size": 2, "on_data_change": "continue"}
    seen, state = run_on(PackedDataModule("weeks/a", **options), steps=4)
    rest, _ = run_on(PackedDataModule(["weeks/b", "weeks/a"], **options), state)
    assert sorted(seen + rest) == every("a", range(20)) + every("b", range(20))
    batches = epoch(PackedDataModule("weeks/*", batch_size=8))
    assert all({name[0] for name in names([batch])} == {"a", "b"} for batch in batches)


def test_stores_of_version_1_are_read_as_one():
    old = REPO / "tests/fixtures/v1/store"
    shutil.copytree(old, "other")
    info = json.loads(Path("other/store.json").read_text())
    info["splits"]["train"]["digest"] = "of other records"
    Path("other/store.json").write_text(json.dumps(info))
    one, both = (
        PackedDataModule(own, batch_size=1, val_fraction=0.3) for own in (old, [old, "other"])
    )
    assert Counter(names(epoch(both))) == Counter(2 * names(epoch(one)))


def test_a_killed_part_goes_on_in_a_bucket_where_no_reader_sees_it_half_done(
    pack, s3, tmp_path, cache
):
    name, storage = uuid.uuid4().hex, {"storage_options": s3.options}
    data = config(train=make_images(tmp_path / "set", 200), buckets=8, **storage)
    first = ("--data", data, "--out", f"s3://data/{name}/0", "--part", "0/2", "--shard-size", 2)

    def shards():
        return s3.client.list_objects_v2(Bucket="data", Prefix=f"{name}/0/shards")["KeyCount"]

    process = start("-m", "datamodules", "pack", *first)
    while process.poll() is None and shards() < 5:
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGSTOP)
    assert "Another `t2i pack`" in pack(data, first[3], "--part", "0/2", status=1)
    assert len(list(cache.glob("packs/*/scratch/" + "[0-9a-f]" * 32))) <= 1
    os.killpg(process.pid, signal.SIGKILL)
    finish(process)
    with pytest.raises(DataError, match="unfinished store"):
        PackedDataModule(f"s3://data/{name}/*", **storage).setup()
    counts = pack(data, first[3], "--part", "0/2").partition("To encode: ")[2].split()
    assert int(counts[0]) <= int(counts[2]) - 10
    run(
        "-m", "datamodules", "pack", "--data", data, "--out", f"s3://data/{name}/1", "--part", "1/2"
    )
    pack(data, "whole")
    options = {"val_fraction": 0.1, "num_workers": 0}
    assert everything(f"s3://data/{name}/*", **storage, **options) == everything("whole", **options)


@pytest.mark.parametrize("scheme", ["s3://data", "memory://stores"])
def test_a_store_at_a_url_is_packed_again_and_pruned(pack, s3, http, scheme):
    storage, out = {"storage_options": {"s3": s3.options}}, f"{scheme}/{uuid.uuid4().hex}"
    pack(data := config(train=write_set("a", range(6)), buckets=8, **storage), out)
    assert "To encode: 0 of 6" in pack(data, out)
    assert "were deleted" in pack(data, out, "--data.buckets", 4, "--prune")
    assert "no longer used" not in pack(data, out, "--data.buckets", 4)
    assert [own["images"].shape for own in records(PackedDataModule(out, **storage)).values()] == [
        (3, 4, 4)
    ] * 6
    assert "left alone" in pack(data, scheme, status=1)
    assert "read-only" in pack(data, f"{http.url}/store", status=1)


def write_tables(count=4):
    Path("tables").mkdir()
    for n in range(count):
        rows = [{"image": encoded(noise([n, k], (20, 20))), "text": f"{n} {k}"} for k in range(6)]
        pq.write_table(pa.Table.from_pylist(rows), f"tables/{n}.parquet")


def on_a_node(options):
    """(its batches, the number of tables whose images it has put into index_dir)."""
    os.environ["T2I_CACHE_DIR"] = f"node{dist.get_rank()}-{uuid.uuid4().hex}"
    shared, share = [], building.share
    building.share = lambda *given: shared.append(1) or share(*given)
    return signatures(epoch(ImageTextDataModule(**options))), len(shared)


@pytest.mark.parametrize("where", ["folder", "bucket"])
def test_embedded_images_are_copied_once_into_index_dir(s3, where):
    write_tables()
    options = {"train": "tables", "buckets": 8, "batch_size": 3, "num_workers": 0}
    expected = [batches for batches, _ in on_ranks(2, on_a_node, options)]
    index_dir = "indexes" if where == "folder" else f"s3://data/{uuid.uuid4().hex}"
    options |= {"index_dir": index_dir, "storage_options": s3.options}
    for folder in Path().glob("node*"):
        shutil.rmtree(folder)
    assert on_ranks(2, on_a_node, options) == [(batches, 2) for batches in expected]
    assert not list(Path().glob("node*/*/*/images"))
    assert on_ranks(2, on_a_node, options) == [(batches, 0) for batches in expected]


def test_plan_copies_beforehand_says_the_size_and_a_lost_copy_is_made_again(
    t2i, cache, monkeypatch
):
    write_tables()
    data = config(train="tables", buckets=8, index_dir="indexes")
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
        assert "B is free. Make room" in t2i("plan", "--data", data)[1]
    assert "B are copied into" in t2i("plan", "--data", data)[1]
    copies = sorted(Path("indexes").glob("*.t2i-images"))
    assert len(copies) == 4
    copies[0].unlink()
    assert len(records(ImageTextDataModule("tables", buckets=8, index_dir="indexes"))) == 24
    assert sorted(Path("indexes").glob("*.t2i-images")) == copies
