"""Data at a URL gives the same stream as a copy on a disk, for no more bytes than it must."""

import json
import os
import shutil
import sys
import threading
import uuid
from pathlib import Path

import pytest

import datamodules as dm
from datamodules import DataError, ImageTextDataModule
from helpers import (
    BUCKETS,
    RANDOM,
    config,
    encoded,
    epoch,
    noise,
    records,
    signatures,
    write_jsonl,
)
from servers import FolderServer
from test_discovery import RED, tree

PIXELS = RANDOM | {"val_fraction": 0.1}
KINDS = {
    "manifest": (
        ImageTextDataModule,
        "train.jsonl",
        PIXELS | {"filters": [["source_row", "<", 60]]},
    ),
    "pairs in Parquet": (dm.DPOPairDataModule, "pick_a_pic.parquet", PIXELS),
    "COCO": (ImageTextDataModule, "coco", PIXELS),
    "sidecars": (ImageTextDataModule, "sidecars", PIXELS),
    "classes": (ImageTextDataModule, "classes", PIXELS),
    "shards": (ImageTextDataModule, "web{dataset,dataset}.tar", PIXELS),
    "mscoco": (dm.MSCOCOFeatureDataModule, "mscoco_features", {"null_text_ratio": 0.3}),
    "jdb": (dm.JDBFeatureDataModule, "jdb_features", {"val_fraction": 0.1}),
    "store": (dm.PackedDataModule, "packed", {"null_text_ratio": 0.3}),
}


def everything(data):
    return signatures([*epoch(data), *data.val_dataloader()])


def make_shards(folder, shards=4, each=12, side=48):
    for shard in range(shards):
        members = {}
        for n in range(shard * each, (shard + 1) * each):
            size = [(side, side), (side // 2, side), (side, side // 2)][n % 3]
            members |= {f"{n}.png": encoded(noise(n, size)), f"{n}.txt": f"image {n}"}
        tree({f"{shard:02}.tar": members}, folder)


@pytest.fixture(scope="module")
def demo_at(demo, s3):
    server = FolderServer(demo.parent)
    yield {
        "s3": (s3.upload(demo, "demo"), s3.options),
        "http": (f"{server.url}/{demo.name}", None),
        "hf": (f"hf://datasets/lab/{demo.name}", {"endpoint": server.url, "token": "made-up"}),
    }
    server.shutdown()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("where", ["s3", "http", "hf"])
def test_the_stream_and_the_state_are_those_of_a_local_copy(demo, demo_at, where, kind):
    (url, storage), (module, name, options) = demo_at[where], KINDS[kind]
    local = module(f"{demo}/{name}", batch_size=4, num_workers=0, **options)
    workers = {"s3": 2, "http": 0, "hf": 1}[where]
    remote = module(
        f"{url}/{name}", batch_size=4, num_workers=workers, storage_options=storage, **options
    )
    assert everything(remote) == everything(local)
    assert remote.state_dict() == local.state_dict()


def test_any_other_fsspec_url_works(demo):
    archive = shutil.make_archive("set", "zip", demo, "sidecars")
    expected = everything(ImageTextDataModule(demo / "sidecars", num_workers=0, **PIXELS))
    for url in (
        f"zip://sidecars::{archive}",
        f"file://{demo}/sidecars",
        f"local://{demo}/sidecars",
    ):
        assert everything(ImageTextDataModule(url, num_workers=1, **PIXELS)) == expected


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(DataError, match=r"pip install s3fs"):
        ImageTextDataModule(
            "s3://x/y", storage_options={"endpoint_url": "http://127.0.0.1:1"}
        ).setup()
    monkeypatch.setitem(sys.modules, "paramiko", None)
    with pytest.raises(DataError, match="paramiko"):
        ImageTextDataModule("sftp://127.0.0.1:1/y").setup()


def test_paths_in_manifests_and_image_root_may_be_urls(s3, http, manifest):
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    url = s3.upload(manifest.parent, "images")
    shutil.copytree(manifest.parent, "a b#%")

    def stream(start, **options):
        path = write_jsonl(
            Path("m.jsonl"), [row | {"img_path": start + row["img_path"]} for row in rows]
        )
        data = ImageTextDataModule(
            path, num_workers=0, storage_options=s3.options, **RANDOM, **options
        )
        return everything(data), data.state_dict()["fingerprint"]

    local = stream(f"{manifest.parent}/")
    assert stream(f"{url}/") == local
    assert stream("", image_root=url) == local
    assert stream("a b#%/", image_root=http.url)[0] == local[0]
    http.log.clear()
    with pytest.raises(DataError, match=r"img2dataset.*web_links=True"):
        stream(f"{http.url}/a%20b%23%25/")
    assert not http.log
    assert stream(f"{http.url}/a%20b%23%25/", web_links=True) == local
    assert "made-up" not in str(http.log)


def test_listings_of_over_a_thousand_keys_and_a_warm_start(s3):
    url = s3.upload(tree([f"{top}/{top}{n}.png" for top in "xy" for n in range(1100)]), "many")
    for _ in ("cold", "warm"):
        s3.log.clear()
        data = ImageTextDataModule(url, buckets=8, batch_size=1, storage_options=s3.options)
        assert len(data.plan()) == 2200
        assert len(s3.log) <= 6


@pytest.mark.parametrize("kind", ["manifest", "COCO", "sidecars", "shards", "jdb", "store"])
def test_a_warm_start_makes_no_request_for_each_record(demo_at, s3, kind):
    (url, storage), (module, name, options) = demo_at["s3"], KINDS[kind]
    for _ in ("cold", "warm"):
        s3.log.clear()
        module(f"{url}/{name}", batch_size=4, storage_options=storage, **options).setup("fit")
    assert 0 < len(s3.log) < 20


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shard_is_read_once_and_an_epoch_fetches_only_its_images(http, workers, cache):
    make_shards("set", side=128)
    http.shows_folders, size = False, sum(own.stat().st_size for own in Path("set").iterdir())
    data = ImageTextDataModule(
        f"{http.url}/set/{{00..03}}.tar", buckets=BUCKETS, batch_size=4, num_workers=workers
    )
    data.setup("fit")
    assert http.sent() <= size + 4  # and a byte of each, to learn its version
    http.log.clear()
    assert len(epoch(data)) == 12
    assert len(http.log) == 48
    assert http.sent() == sum(
        len(encoded(noise(n, [(128, 128), (64, 128), (128, 64)][n % 3]))) for n in range(48)
    )
    assert sum(own.stat().st_size for own in cache.rglob("*") if own.is_file()) < size / 20


def test_an_epoch_of_a_store_fetches_little_more_than_its_rows(t2i, http):
    make_shards("set")
    t2i("pack", "--data", config(train="set", buckets=[[48, 48]], hflip=0.5), "--out", "store")
    (data := dm.PackedDataModule(f"{http.url}/store", batch_size=4, num_workers=2)).setup("fit")
    http.log.clear()
    used = sum(batch["images"].numel() for batch in epoch(data))
    assert used <= http.sent() <= 1.1 * used


def test_reads_are_made_many_at_once_and_only_a_few_steps_ahead(http):
    make_shards("set", each=100, side=8)
    (data := ImageTextDataModule(f"{http.url}/set", buckets=8, batch_size=4, num_workers=0)).setup(
        "fit"
    )
    http.log.clear()
    together = threading.Barrier(32, timeout=10)  # no request is answered before 31 others came
    arrivals = iter(range(1000))
    http.fault = lambda *_: together.wait() * 0 or None if next(arrivals) < 32 else None
    next(batches := iter(data.train_dataloader()))
    assert not together.broken
    assert next(arrivals) <= 4 + 64
    assert len(list(batches)) == 99


def test_stated_sizes_are_trusted_for_a_data_set_object(http):
    rows = [{"image": f"{n}.png", "text": "t", "height": 8, "width": 24} for n in range(30)]
    tree([row["image"] for row in rows], ".")
    data = ImageTextDataModule(rows, image_root=http.url, buckets=BUCKETS, batch_size=5)
    assert {step.size for step in data.plan()} == {(8, 24)}
    assert len(http.log) <= 1


@pytest.mark.parametrize("where", ["a folder", "a bucket"])
def test_index_dir_spares_other_nodes_and_runs_the_reading(t2i, http, s3, where, monkeypatch):
    make_shards("set")
    tree(names := ["loose/a.png", "loose/b.png"], ".")
    write_jsonl(Path("m.jsonl"), [{"image": name, "text": "t"} for name in names])
    shared = "indexes" if where == "a folder" else f"s3://data/{uuid.uuid4().hex}"
    options = {
        "train": [f"{http.url}/set/{{00..03}}.tar", f"{http.url}/m.jsonl"],
        "buckets": BUCKETS,
    }
    options |= {"index_dir": shared, "storage_options": {"s3": s3.options}, "batch_size": 5}
    assert t2i("plan", "--data", config(**options))[0] == 0

    def sent_to_a_new_node():
        monkeypatch.setenv("T2I_CACHE_DIR", uuid.uuid4().hex)
        http.log.clear()
        assert len(ImageTextDataModule(**options).plan()) == 11
        return http.sent()

    assert sent_to_a_new_node() <= 6
    for index in Path("indexes").glob("*"):  # one that is damaged is made again
        index.write_bytes(index.read_bytes()[:-30])
    assert (sent_to_a_new_node() > 6) == (where == "a folder")
    assert sent_to_a_new_node() <= 6


def test_parquet_goes_whole_with_its_size_said_and_goes_on_after_a_failure(
    http, caplog, monkeypatch, cache
):
    monkeypatch.setattr("datamodules.io.remote.downloads._PIECE_BYTES", 20_000)
    tree(
        {"0.parquet": [{"image": encoded(noise(n, (64, 64))), "text": "t"} for n in range(10)]}, "."
    )
    size = os.path.getsize("0.parquet")
    http.fault = lambda *_: 503 if http.sent() > size / 2 else None
    with pytest.raises(DataError, match="503"):
        ImageTextDataModule(f"{http.url}/0.parquet", retry_seconds=0).setup()
    assert f"1 files of {size / 1000:.0f}kB are copied" in caplog.text
    http.fault = lambda *_: None
    assert len(records(ImageTextDataModule(f"{http.url}/0.parquet", buckets=8))) == 10
    assert http.sent() < size + 2000
    assert sum(own.stat().st_size for own in cache.rglob("*") if own.is_file()) < 1.1 * size


def test_the_hubs_revision_is_pinned_and_each_file_is_fetched_once(http, caplog):
    tree({f"{n}.png": RED for n in range(8)} | {f"{n}.txt": "old" for n in range(8)}, "cats")
    tree(
        {f"{n}.png": encoded(noise(n, (8, 8))) for n in range(8)}
        | {f"{n}.txt": "new" for n in range(8)},
        "later/cats",
    )
    options = {
        "storage_options": {"endpoint": http.url, "token": "made-up"},
        "buckets": 8,
        "batch_size": 4,
    }
    with caplog.at_level("INFO"):
        (data := ImageTextDataModule("hf://datasets/lab/cats", num_workers=2, **options)).setup(
            "fit"
        )
    assert f"lab/cats@{'a' * 40}" in caplog.text
    http.commits["b" * 40] = Path("later").absolute()
    batches = epoch(data) + epoch(data)
    assert {(batch["prompts"][0], int(batch["images"].max())) for batch in batches} == {
        ("old", 200)
    }
    files = [own for own in http.log if "/resolve/" in own.path]
    assert len(files) == 16
    assert all("Range" not in own.headers and "made-up" in str(own.headers) for own in files)
    for url, text in (("cats", "new"), (f"cats@{'a' * 40}", "old")):
        assert (
            records(ImageTextDataModule(f"hf://datasets/lab/{url}", **options))[0]["prompts"]
            == text
        )
    with pytest.raises(DataError, match="repository's name"):
        ImageTextDataModule("hf://datasets/lab/dogs", **options).setup()


def test_the_commands_take_urls(t2i, demo, demo_at):
    url, storage = demo_at["s3"]
    flags = ("--data.storage_options", json.dumps(storage), "--data.num_workers=0")
    for name, layout in (
        ("packed", "packed store"),
        ("jdb_features", "JourneyDB"),
        ("*.tar", "WebDataset"),
    ):
        status, output = t2i("check", f"{url}/{name}", *flags, "--report", "r.html")
        assert (status, layout in output) == (0, True), output
    assert "steps" in t2i("plan", "--data", f"{url}/mscoco_features", *flags)[1]
    assert t2i("preview", "--data", f"{url}/pairs.jsonl", *flags)[0] == 0
    for source, out in ((f"{url}/sidecars", "far"), (demo / "sidecars", "near")):
        assert t2i("pack", "--data", source, *flags, "--data.buckets=16", "--out", out)[0] == 0
    assert os.listdir("far/shards") == os.listdir("near/shards")
