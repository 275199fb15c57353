"""A passing failure never changes what is trained on."""

import builtins
import errno
import glob
import io
import os
import pickle
import re
import shutil
import tarfile
import threading
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import datamodules as dm
from datamodules import DataError, ImageTextDataModule
from datamodules.io.storage import DataPath
from helpers import (
    BUCKETS,
    SHAPES,
    encoded,
    epoch,
    noise,
    records,
    signatures,
    solid,
    write_jsonl,
)

STRICT = {"batch_size": 4, "num_workers": 0, "max_bad_fraction": 0}
KINDS = {  # how to open it, and the folder or file that goes away
    "manifest": (ImageTextDataModule, "train.jsonl", "images"),
    "pairs": (dm.DPOPairDataModule, "pairs.jsonl", "losers"),
    "one class": (ImageTextDataModule, "classes", "classes/circle"),
    "tar": (ImageTextDataModule, "webdataset.tar", "webdataset.tar"),
    "mscoco": (dm.MSCOCOFeatureDataModule, "mscoco_features", "mscoco_features/train"),
    "jdb": (dm.JDBFeatureDataModule, "jdb_features", "jdb_features/features"),
    "store": (dm.PackedDataModule, "packed", "packed"),
}


@pytest.fixture
def root(demo, tmp_path):
    return shutil.copytree(demo, tmp_path / "set")


def opener(root, name):
    kind, path, _ = KINDS[name]
    small = {"buckets": BUCKETS} if issubclass(kind, ImageTextDataModule) else {}
    return lambda **options: kind(root / path, **STRICT | small | options)


@contextmanager
def away(path, seconds=0.3, leaves_mount_point=False):
    hidden = path.rename(path.with_name("hidden"))
    if leaves_mount_point:
        path.mkdir()
    (timer := threading.Timer(seconds, hidden.rename, [path])).start()
    yield
    assert not hidden.exists(), "nothing waited for it"
    timer.join()


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("workers", [0, 2])
def test_what_is_away_for_a_moment_is_waited_for(root, name, workers):
    expected = signatures(epoch(opener(root, name)()))
    (data := opener(root, name)(num_workers=workers)).setup("fit")
    data = pickle.loads(pickle.dumps(data))  # as a spawned worker has it, with nothing mapped
    path = root / KINDS[name][2]
    with away(path, leaves_mount_point=path.is_dir() and workers):
        assert signatures(epoch(data)) == expected


@pytest.mark.parametrize("name", KINDS)
def test_what_stays_away_stops_the_job_with_the_cause(root, name):
    (data := opener(root, name)(retry_seconds=0.2, max_bad_fraction=1)).setup("fit")
    data = pickle.loads(pickle.dumps(data))
    (root / KINDS[name][2]).rename(root / "hidden")
    with pytest.raises(DataError, match=r"No such file.*unreachable for 0.2 s.*retry_seconds"):
        epoch(data)


def flaky(monkeypatch, root, numbers):
    """Every seventh call to the system about the data fails."""
    calls = []

    def wrapped(function):
        def call(path, *args, **options):
            if str(path).startswith(str(root)):
                calls.append(path)
                if len(calls) % 7 == 0:
                    number = numbers[len(calls) // 7 % len(numbers)]
                    raise OSError(number, os.strerror(number))
            return function(path, *args, **options)

        return call

    for owner, name in ((builtins, "open"), (os, "stat"), (os, "scandir"), (pa, "memory_map")):
        monkeypatch.setattr(owner, name, wrapped(getattr(owner, name)))
    return calls


@pytest.mark.parametrize("name", KINDS)
def test_calls_that_fail_once_change_nothing(root, name, monkeypatch, tmp_path):
    expected = signatures(epoch(opener(root, name)()))
    monkeypatch.setenv("T2I_CACHE_DIR", str(tmp_path / "fresh"))
    calls = flaky(monkeypatch, root, [errno.EIO, errno.ESTALE, errno.ETIMEDOUT])
    assert signatures(epoch(opener(root, name)())) == expected
    assert len(calls) > 7


def test_a_file_that_is_missing_only_once_gets_no_stand_in(root, monkeypatch):
    expected = signatures(epoch(opener(root, "pairs")()))
    (data := opener(root, "pairs")()).setup("fit")
    flaky(monkeypatch, root, [errno.ENOENT, errno.EACCES])
    assert signatures(epoch(data)) == expected


@pytest.mark.filterwarnings("ignore:Skipping")
def test_a_folder_that_never_was_there_is_not_waited_for(root):
    shutil.rmtree(root / "losers")
    with pytest.raises(DataError, match=r"(?s)losers/\d+.jpg: no such file"):
        epoch(opener(root, "pairs")(retry_seconds=1e9))


class Rows:
    errors = ()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.errors:
            raise self.errors.pop()
        return {"image": noise(index, (8, 8)), "text": str(index)}


def test_a_data_set_objects_passing_failures_are_waited_out():
    errors = [OSError(errno.EIO, "I/O"), TimeoutError(), ConnectionResetError(), OSError("blip")]
    expected = signatures(epoch(ImageTextDataModule(Rows(), buckets=8, **STRICT)))
    (rows := Rows()).errors = list(errors)
    (data := ImageTextDataModule(rows, buckets=8, **STRICT)).setup("fit")
    rows.errors = errors + [FileNotFoundError(errno.ENOENT, "away")] * 30
    assert signatures(epoch(data)) == expected


def without_sizes(folder, count, files=50):
    (folder / "images").mkdir(parents=True)
    for n in range(files):
        solid("red", SHAPES[n % 5]).save(folder / f"images/{n}.png")
    rows = [{"img_path": f"images/{n % files}.png", "prompt": ""} for n in range(count)]
    return write_jsonl(folder / "m.jsonl", rows)


def fingerprint(path):
    return ImageTextDataModule(path, buckets=BUCKETS).state_dict()["fingerprint"]


def test_an_outage_during_the_size_scan_moves_no_image(tmp_path, monkeypatch):
    expected = fingerprint(without_sizes(tmp_path / "sound", 2000, files=2000))
    path, real_open, calls = without_sizes(tmp_path / "set", 2000, files=2000), open, []

    def opening(name, *args, **options):
        calls.append(name)
        if len(calls) == 500:
            hidden = (tmp_path / "set").rename(tmp_path / "hidden")
            threading.Timer(0.3, hidden.rename, [tmp_path / "set"]).start()
        return real_open(name, *args, **options)

    monkeypatch.setattr(builtins, "open", opening)
    assert fingerprint(path) == expected
    assert len(calls) > 2000


@pytest.mark.parametrize("count", [100, 50_050])
def test_failed_sizes_are_reported_and_read_again(tmp_path, caplog, monkeypatch, count):
    if count > 100:  # so many that only their folder is watched
        monkeypatch.setattr("datamodules.sources.index.sizes._WATCH_EACH_FILE_UP_TO", 49)
    expected = fingerprint(without_sizes(tmp_path / "sound", count))
    path = without_sizes(tmp_path / "set", count)
    content = (image := path.parent / "images/1.png").read_bytes()
    image.write_bytes(b"")
    assert fingerprint(path) != expected
    assert f"sizes of {count // 50:,} images could not be read, such as" in caplog.text
    image.write_bytes(content)  # in place, so its folder does not change
    assert fingerprint(path) == expected


def write_shard(path, numbers):
    """All members have the same names and lengths, whatever they hold."""
    with tarfile.open(path, "w") as shard:
        for key, n in enumerate(numbers):
            for kind, content in (("bmp", encoded(solid((n, 0, 0)), "BMP")), ("txt", b"%d" % n)):
                (member := tarfile.TarInfo(f"{key}.{kind}")).size = len(content)
                shard.addfile(member, io.BytesIO(content))
    os.utime(path, (1e9, 1e9))
    return path


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shard_that_is_replaced_in_mid_run_is_an_error(tmp_path, workers):
    path = write_shard(tmp_path / "0.tar", range(8))
    data = ImageTextDataModule(path, buckets=16, **STRICT | {"num_workers": workers})
    epoch(data)
    write_shard(tmp_path / "copy", range(8)).replace(path)
    for batch in epoch(data):
        assert batch["images"][:, 0, 0, 0].tolist() == list(map(int, batch["prompts"]))
    write_shard(path, reversed(range(8)))
    with pytest.raises(DataError, match=r"0\.tar has changed since this run began"):
        epoch(data)


@pytest.mark.parametrize("path", ["pick_a_pic.parquet", "pairs.jsonl"])
@pytest.mark.parametrize("is_spawned", [False, True])
def test_a_cache_that_is_deleted_in_mid_run_is_rebuilt(root, cache, path, is_spawned):
    data, twin = (dm.DPOPairDataModule(root / path, buckets=BUCKETS, **STRICT) for _ in "ab")
    expected = signatures(epoch(twin))
    data.setup("fit")
    data = pickle.loads(pickle.dumps(data)) if is_spawned else data
    shutil.rmtree(cache)
    assert signatures(epoch(data)) == expected


def test_a_deleted_cache_that_cannot_be_rebuilt_is_named(cache):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([{"image": encoded(solid("red")), "text": ""}] * 4)
    (data := ImageTextDataModule(rows, **STRICT)).setup("fit")
    data = pickle.loads(pickle.dumps(data))
    shutil.rmtree(cache)
    with pytest.raises(DataError, match=r"cache.* was deleted"):
        epoch(data)


def huge(path, start):
    path.write_bytes(start)
    os.truncate(path, 5 << 30)
    return path


@pytest.mark.filterwarnings("ignore:Skipping")
def test_huge_and_endless_files_are_refused(tmp_path, t2i):
    huge(tmp_path / "huge.webp", encoded(solid("red"), "WEBP"))
    solid("red").save("sound.png")
    os.mkfifo("pipe.png")
    names = ["sound.png", "huge.webp", "pipe.png", "/dev/zero"]
    path = write_jsonl(tmp_path / "m.jsonl", [{"img_path": n, "prompt": "x"} for n in names])
    rows = records(ImageTextDataModule(path, max_bad_fraction=1))
    assert [bool(row["valid"]) for row in rows.values()] == [True, False, False, False]
    output = t2i("check", path)[1]
    assert "huge.webp: 5,368,709,120 bytes is over the limit" in output
    assert re.search(r"not a plain file.*\n.*pipe.png\n.*/dev/zero\n", output)
    with pytest.raises(DataError, match=r"huge\.json: 5,368,709,120 bytes.*document_bytes"):
        epoch(ImageTextDataModule(huge(tmp_path / "huge.json", b'[{"image": "sound.png"')))
    with pytest.raises(DataError, match=r"list\.txt: 5,368,709,120 bytes"):
        epoch(ImageTextDataModule(path, exclude=huge(tmp_path / "list.txt", b"x")))


def test_the_limit_holds_inside_shards_and_tables(tmp_path):
    rows = [{"image": encoded(solid("red"), "BMP"), "text": ""}] * 4
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "0.parquet")
    for path in (write_shard(tmp_path / "0.tar", range(4)), tmp_path / "0.parquet"):
        with pytest.raises(DataError, match="image_bytes"):
            epoch(ImageTextDataModule(path, limits={"image_bytes": 500}, **STRICT))


@pytest.mark.parametrize(
    "pattern", ["*", "*/*.tar", "**/*.tar", "a/**", "[ab]/?.tar", ".*", "a/../b/*", "*/c", "x/*"]
)
def test_globs_agree_with_pythons(tmp_path, pattern):
    for name in ("0.tar", ".1.tar", "a/2.tar", "a/c/3.tar", "b/44.tar", "b/5.tar", ".d/6.tar"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    expected = glob.glob(pattern, root_dir=tmp_path, recursive=True)
    assert DataPath.of(tmp_path).glob(pattern) == sorted(n for n in expected if n[-1] != "/")
