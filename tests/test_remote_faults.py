"""Servers that fail, secrets, and jobs of several processes."""

import base64
import json
import pickle
import random
import shutil
import time
import traceback
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datamodules as dm
from datamodules import DataError, ImageTextDataModule
from datamodules.io.storage import DataPath
from datamodules.io.urls import hide_in_options, hide_in_text
from helpers import (
    RANDOM,
    REPO,
    config,
    epoch,
    finish,
    fit,
    make_images,
    records,
    signatures,
    start,
    write_jsonl,
)
from processes import run
from servers import KEYS, FolderServer
from test_remote import make_shards

SMALL = RANDOM | {"batch_size": 4, "num_workers": 0, "max_bad_fraction": 0}
SHARDS, SECRET = "set/{00..03}.tar", "s3cr3t"


@pytest.fixture(params=["http", "s3"])
def remote(request, http):
    """Opens a path of the working directory through the server, with either client."""
    make_shards("set")
    start, storage = (
        (http.url, None) if request.param == "http" else ("s3:/", KEYS | {"endpoint_url": http.url})
    )

    def open_data(path=SHARDS, kind=ImageTextDataModule, **options):
        small = SMALL if kind is ImageTextDataModule else {"batch_size": 4, "num_workers": 0}
        return kind(f"{start}/{path}", storage_options=storage, **small | options)

    return open_data


@pytest.mark.parametrize("what", ["shards", "loose files", "store"])
def test_passing_faults_change_nothing(remote, http, t2i, what):
    kind, path = ImageTextDataModule, SHARDS
    if what == "loose files":
        path = str(make_images(Path("loose"), 20))
    if what == "store":
        t2i("pack", "--data", config(train="set", buckets=16), "--out", "store")
        kind, path = dm.PackedDataModule, "store"
    expected = signatures(epoch(kind(path, **SMALL if what != "store" else {"batch_size": 4})))
    draw, stalls = random.Random(0), iter(["stall"])

    def fault(name, request):
        if len(http.log) > 30 and (stall := next(stalls, None)):
            return stall
        return draw.choice([None] * 9 + [429, 500, 503, "cut", "cut", "drop"])

    http.fault = fault
    assert signatures(epoch(remote(path, kind, retry_seconds=8, num_workers=2))) == expected


def test_a_server_that_is_down_is_waited_for_but_not_for_ever(remote, http):
    expected = signatures(epoch(remote()))
    patient, hasty = remote(), remote(retry_seconds=0.3, max_bad_fraction=1)
    patient.setup("fit"), hasty.setup("fit")
    back = time.monotonic() + 3
    http.fault = lambda *_: "drop" if time.monotonic() < back else None
    with pytest.raises(DataError, match=r"\.tar.*unreachable for 0\.3 s"):
        epoch(hasty)
    assert signatures(epoch(patient)) == expected


def test_a_404_is_a_missing_record_as_on_a_disk(remote):
    path = make_images(Path("loose"), 20)
    Path("loose/3.png").unlink()
    with pytest.warns(UserWarning, match=r"://.*3\.png: no such file"):
        found = signatures(epoch(remote(path, max_bad_fraction=0.1)))
    with pytest.warns(UserWarning, match="no such file"):
        assert found == signatures(
            epoch(ImageTextDataModule(path, **SMALL | {"max_bad_fraction": 0.1}))
        )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (403, "refused.*credentials"),
        (401, "refused"),
        ("whole", "ignores requests for a range"),
        (None, "has changed"),
    ],
)
def test_lasting_faults_are_clear_errors_and_cause_no_stand_in(remote, http, fault, message):
    (data := remote(max_bad_fraction=1, retry_seconds=600)).setup("fit")
    http.fault = lambda *_: fault
    if fault is None:
        Path("set/01.tar").write_bytes(Path("set/02.tar").read_bytes())
    with pytest.raises(DataError, match=rf"set/0\d\.tar.*{message}"):
        epoch(data)


def test_a_shard_that_changes_between_runs_is_indexed_again(remote):
    before = [row["prompts"] for row in records(remote()).values()]
    Path("set/00.tar").write_bytes(Path("set/01.tar").read_bytes())
    assert [row["prompts"] for row in records(remote()).values()] == before[12:24] + before[12:]


def test_a_link_that_its_site_forbids_is_a_bad_record_and_gets_no_headers(http):
    make_images(Path("loose"), 8)
    rows = [{"image": f"{http.url}/loose/{n}.png", "text": "t"} for n in range(8)]
    http.fault = lambda path, _: 403 if path.endswith("/3.png") else None
    data = ImageTextDataModule(
        rows, web_links=True, buckets=8, storage_options={"Authorization": SECRET}
    )
    with pytest.warns(UserWarning, match=r"3\.png.*403"):
        assert [bool(row["valid"]) for row in records(data).values()].index(False) == 3
    assert SECRET not in str(http.log)


def holders(text=SECRET):
    files = (own for own in Path().rglob("*") if own.is_file() and "private" not in str(own))
    return [own for own in files if text.encode() in own.read_bytes()]


@pytest.mark.parametrize("way", ["query", "header", "login", "keys", "signed rows"])
def test_secrets_reach_no_file_and_no_message(t2i, http, way, monkeypatch):
    monkeypatch.setenv("T2I_CACHE_DIR", "cache")
    make_shards("set")
    url, storage = f"{http.url}/{SHARDS}", None
    if way == "query":
        url += f"?sig={SECRET}"
    elif way == "header":
        storage = {"Authorization": f"Bearer {SECRET}"}
    elif way == "login":
        url = url.replace("://", f"://ann:{SECRET}@")
    elif way == "keys":
        url, storage = (
            f"s3://{SHARDS}",
            KEYS | {"endpoint_url": http.url, "key": SECRET, "secret": SECRET},
        )
    else:
        make_images(Path("loose"), 20)
        rows = [{"image": f"{http.url}/loose/{n}.png?sig={SECRET}", "text": "t"} for n in range(20)]
        url = f"{http.url}/{write_jsonl(Path('private.jsonl'), rows)}"

    def needs_secret(path, request):
        shown = request.path + str(request.headers)
        return None if SECRET in shown or "Basic" in shown or "private" in path else 403

    http.fault = needs_secret
    options = {
        "train": url,
        "storage_options": storage,
        "index_dir": "indexes",
        "tokenizer": "byt5",
    }
    Path(config(**options | SMALL)).rename("private.yaml")
    outputs = [
        t2i("train", "--data", "private.yaml", "--trainer.max_steps=2"),
        t2i("pack", "--data", "private.yaml", "--out", "store"),
        t2i("check", "--data", "private.yaml", "--report", "r.html", "--json"),
        t2i("check", "store"),
    ]
    assert [status for status, _ in outputs] == [0] * 4, outputs
    assert SECRET not in str(outputs)
    assert holders() == []
    if way != "signed rows":
        with pytest.raises(DataError, match="not saved"):
            ImageTextDataModule.load_from_checkpoint(next(Path("runs").rglob("last.ckpt"))).setup()

    (data := ImageTextDataModule(**options | SMALL, retry_seconds=0)).setup("fit")
    for fault in (403, 500, "cut"):
        http.fault = lambda *_, fault=fault: fault
        with pytest.raises(DataError) as caught:
            epoch(data)
        assert SECRET not in "".join(traceback.format_exception(caught.value)) + str(data)


def test_a_subclass_that_saves_its_arguments_saves_no_secret(http):
    class Own(ImageTextDataModule):
        def __init__(self, train, storage_options):
            super().__init__(train, storage_options=storage_options, **SMALL)
            self.save_hyperparameters()

    make_shards("set")
    model = fit(
        Own(f"{http.url}/{SHARDS}?sig={SECRET}", {"X-Key": SECRET}), max_steps=1, logger=True
    )
    model.trainer.save_checkpoint("a.ckpt")
    assert "train" in torch.load("a.ckpt")["datamodule_hyper_parameters"]
    assert holders() == []


WORD = st.text("abc019_-%.", min_size=1, max_size=6)


@given(
    st.sampled_from(["s3", "https", "gs", "zip://a::https"]),
    WORD,
    WORD,
    st.booleans(),
    st.booleans(),
)
def test_no_form_of_a_url_shows_its_secret(scheme, host, name, has_login, has_query):
    url = f"{scheme}://{f'ann:{SECRET}@' * has_login}{host}/{name}{f'?k={SECRET}&x=1' * has_query}"
    path = DataPath.of(url)
    shown = (
        path,
        repr(path),
        path / "x",
        path.parent,
        hide_in_text(f"see {url} now"),
        hide_in_options([url]),
    )
    assert SECRET not in " ".join(map(str, shown))
    assert (
        pickle.loads(pickle.dumps(path)).url.with_secrets().count(SECRET) == has_login + has_query
    )
    assert (hide_in_options(url) == url) == (not has_login and not has_query)


@pytest.mark.parametrize("where", ["http", "s3"])
def test_two_ranks_share_the_indexing_and_resume_on_a_local_copy_after_a_kill(http, s3, where):
    make_shards("set", shards=6, each=8)
    url = f"{http.url}/set/{{00..05}}.tar" if where == "http" else s3.upload("set", "ranks")
    script, storage = REPO / "tests/remote_script.py", json.dumps(s3.options)
    s3.log.clear()
    killed = start(script, "killed", url, storage, {"http": "spawn", "s3": "fork"}[where])
    output = finish(killed)
    assert killed.returncode != 0 and Path("at.ckpt").exists(), output
    assert "Indexing" in output
    starts = [own for own in http.log if own.headers.get("Range", "").startswith("bytes=0-1")]
    assert len(starts) == 6 * (where == "http")
    assert all(len(list(Path(f"cache-{rank}").glob("*/*/index"))) == 6 for rank in "01")

    run(script, "resumed", "set" if where == "http" else url, storage, "fork", ranks=2)
    reference = ImageTextDataModule("set", **RANDOM, batch_size=6, num_workers=0)
    expected = fit(reference, max_epochs=2).seen
    first, second = (json.loads(Path(f"seen-{rank}.json").read_text()) for rank in "01")
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == list(
        map(sorted, expected)
    )


@pytest.mark.parametrize("login", [f"me@lab.org:{SECRET}", f"KEY:a/{SECRET}", f"KEY:a?{SECRET}"])
def test_a_login_is_a_secret_whatever_it_holds(http, login):
    make_shards("set", shards=1)
    url = http.url.replace("://", f"://{login}@") + "/set/00.tar"
    data = ImageTextDataModule(url, **SMALL)
    assert len(epoch(data)) == 3
    sent = base64.b64decode(http.log[-1].headers["Authorization"].split()[1]).decode()
    assert sent == login
    assert SECRET not in f"{data} {data.hparams} {hide_in_text(url.replace('http', 's3'))}"
    assert str(DataPath.of(f"{http.url}/a@b.tar")) == f"{http.url}/a@b.tar"


def test_secrets_are_not_in_a_printed_config_nor_in_a_syntax_error(t2i):
    output = t2i(
        "train", "--data.storage_options", json.dumps({"secret": SECRET}), "--print_config"
    )
    assert "<secret>" in output[1] and SECRET not in output[1]
    Path("data.yaml").write_text(f"storage_options: {{key: a, secret: {SECRET}")
    output = t2i("plan", "--data", "data.yaml")[1]
    assert "line 1" in output and SECRET not in output


def test_headers_do_not_follow_a_redirect_to_another_site(http):
    make_shards("set", shards=1)
    other = FolderServer(".")

    def redirect(path, request):
        request.fault = None
        request.answer(302, Location=other.url + path)
        return "drop"

    http.fault, key = redirect, {"X-Api-Key": SECRET}
    assert epoch(ImageTextDataModule(f"{http.url}/set/00.tar", storage_options=key, **SMALL))
    other.shutdown()
    assert SECRET in str(http.log) and other.log and SECRET not in str(other.log)


def test_a_folder_that_is_refused_is_never_passed_over_in_silence(http, caplog):
    for name in "ab":
        make_shards(f"set/{name}", shards=1)
    http.fault = lambda path, _: 401 if path.startswith("/set/b") else None
    with pytest.raises(DataError, match="access was refused"):
        epoch(ImageTextDataModule(f"{http.url}/set/*/*.tar", **SMALL))
    http.fault = lambda path, _: 403 if path.startswith("/set/b") else None
    assert epoch(ImageTextDataModule(f"{http.url}/set/*/*.tar", **SMALL))
    assert "set/b cannot be listed" in caplog.text


def test_an_expired_signature_causes_no_stand_in(http):
    make_images(Path("loose"), 8)
    rows = [{"image": f"{http.url}/loose/{n}.png?X-Amz-Signature=1", "text": "t"} for n in range(8)]
    http.fault = lambda path, _: 403 if path.endswith("/3.png") else None
    with pytest.raises(DataError, match="may have expired"):
        records(ImageTextDataModule(rows, web_links=True, buckets=8))


def test_odd_names_and_patterns_from_urls(http, s3):
    make_shards("set [v2]", shards=2)
    make_images(Path("loose"), 4)
    shutil.copytree("loose", "masks")
    start, options = s3.upload(".", "odd"), {"storage_options": s3.options, "buckets": 8}
    assert len(records(ImageTextDataModule(f"{start}/set [v2]/*.tar", **options))) == 24
    rows = [{"image": f"{start}/loose/{n}.png", "text": "t"} for n in range(4)]
    extra = {"twin": {"pattern": "../masks/{name}"}}
    for row in records(ImageTextDataModule(rows, extra_images=extra, **options)).values():
        assert torch.equal(row["images"], row["images_twin"])
    Path("loose/dog's").mkdir()
    assert "dog's" in DataPath.of(f"{http.url}/loose").listing().folders
