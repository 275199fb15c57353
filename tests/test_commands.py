"""check, plan and preview, and what all commands share."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from datamodules import ImageTextDataModule
from helpers import (
    BUCKETS,
    Recorder,
    epoch,
    make_features,
    noise,
    opened_image,
    records,
    solid,
    trainer,
    write_jsonl,
)
from test_pack import config, save_vae


def problems(t2i, *args):
    status, output = t2i("check", *args, "--json")
    return status, {(p["kind"], p["split"], p["record"]) for p in json.loads(output)["problems"]}


def test_check_finds_each_kind_of_problem_and_its_list_mends_the_errors(t2i, tmp_path):
    for name, size in {
        "ok": (32, 32),
        "wide": (32, 48),
        "tiny": (8, 8),
        "strip": (32, 200),
        "other": (33, 33),
    }.items():
        noise(len(name), size).save(f"{name}.png")
    Path("page\n.jpg").write_text("<html>")
    rows = [
        {"img_path": name, "prompt": "fine"}
        for name in ("ok.png", "gone.png", "page\n.jpg", "tiny.png", "strip.png")
    ]
    rows += [{"img_path": "wide.png", "prompt": "fine", "width": 32, "height": 48}]
    rows += [{"img_path": "ok.png", "prompt": prompt} for prompt in (" ", "long " * 9)]
    Path("copy.png").write_bytes(Path("ok.png").read_bytes())
    val = write_jsonl(
        tmp_path / "val.jsonl", [{"img_path": p, "prompt": "v"} for p in ("other.png", "copy.png")]
    )
    data = config(
        train=write_jsonl(tmp_path / "m.jsonl", rows),
        val=val,
        buckets=32,
        tokenizer="byt5",
        max_length=20,
    )
    kinds = [
        "missing",
        "damaged",
        "heavy upscaling",
        "heavy cropping",
        "wrong size",
        "empty prompt",
        "truncated prompt",
    ]
    expected = {(kind, "train", n) for n, kind in enumerate(kinds, 1)} | {
        ("in train and val", "val", 1)
    }
    assert problems(t2i, "--data", data) == (1, expected)

    status, text = t2i("check", "m.jsonl", "--write-exclude", "bad.txt")
    assert "8 records (JSON Lines: images with text)" in text
    assert f"m.jsonl, line 2: {tmp_path}/gone.png: no such file. Restore it" in text
    assert list(records(ImageTextDataModule("m.jsonl", exclude="bad.txt", max_bad_fraction=0))) == [
        0,
        3,
        4,
        5,
        6,
        7,
    ]
    assert (status, t2i("check", "m.jsonl", "--data.exclude", "bad.txt")[0]) == (1, 0)
    assert "would be lost" in t2i("check", "m.jsonl", "--write-exclude", "m.jsonl")[1]


def test_check_recognises_pairs_and_feature_sets(t2i, tmp_path):
    for name in "ab":
        noise(0, (256, 256)).save(f"{name}.png")
    pairs = [
        {"img_path_win": "a.png", "img_path_lose": name, "prompt": "p"}
        for name in ("b.png", "c.png")
    ]
    path = write_jsonl(tmp_path / "p.jsonl", pairs)
    assert problems(t2i, path, "--write-exclude", "x.txt") == (
        1,
        {("identical pair", "train", 0), ("missing", "train", 1)},
    )
    assert Path("x.txt").read_text().splitlines()[1:] == ["c.png"]
    np.save(
        make_features(tmp_path / "set", 5) / "train/3_0.npy", np.full((5, 4), np.inf, np.float32)
    )
    assert problems(t2i, "set") == (1, {("non-finite", "train", 3)})


@pytest.mark.parametrize(
    "name",
    [
        "train.jsonl",
        "pairs.jsonl",
        "coco",
        "imagefolder",
        "sidecars",
        "classes",
        "webdataset.tar",
        "pick_a_pic.parquet",
        "mscoco_features",
        "jdb_features",
        "packed",
    ],
)
def test_every_demo_layout_is_sound(t2i, demo, name):
    status, output = t2i("check", demo / name, "--json")
    assert status == 0
    assert {problem["kind"] for problem in json.loads(output)["problems"]} <= {"heavy upscaling"}


def test_plan_reports_what_the_loader_delivers_and_decodes_nothing(t2i, manifest, monkeypatch):
    data = config(train=manifest, buckets=BUCKETS, batch_size=2, max_crop=None)
    batches = epoch(ImageTextDataModule(manifest, buckets=BUCKETS, batch_size=8, max_crop=None))
    own = {
        index: row["images"].shape[1:]
        for index, row in records(ImageTextDataModule(manifest, buckets=BUCKETS)).items()
    }
    monkeypatch.setattr("datamodules.imaging.headers._open", None)
    report = json.loads(t2i("plan", "--data", data, "--world-size", 4, "--json")[1])
    assert (report["steps_per_epoch"], report["delivered"], report["missed"]) == (6, 48, 2)
    (source,) = report["sources"]
    for bucket in source["buckets"]:
        inside = [batch for batch in batches if list(batch["images"].shape[2:]) == bucket["size"]]
        assert bucket["batches"] == len(inside)
        assert bucket["records"] == list(own.values()).count(tuple(bucket["size"]))
        assert bucket["pooled_in"] == sum(
            list(own[i]) != bucket["size"] for b in inside for i in b["indices"].tolist()
        )
    scales = torch.cat([torch.tensor(b["images"].shape[2:]) / b["original_sizes"] for b in batches])
    assert source["cropped_share"] == pytest.approx(
        float(1 - (scales.amin(1) / scales.amax(1)).mean()), abs=1e-6
    )
    assert source["upscaled_share"] == pytest.approx(float((scales.amax(1) > 1).float().mean()))
    assert "#" * 30 in t2i("plan", "--data", data, "--world_size", 4)[1]
    assert "fewer than one global batch" in t2i("plan", "--data", data, "--world-size", 64)[1]


@pytest.fixture
def numbered(tmp_path):
    """Image n is all (n, 7, 77), so a sheet tells which records it shows."""
    rows = []
    for n in range(24):
        solid((n, 7, 77)).save(f"{n}.png")
        rows.append(
            {
                "img_path": f"{n}.png",
                "prompt": ["猫と犬 " * 300, "w" * 5000, "a\nb\0 مرحبا 🙂"][n % 3],
            }
        )
    return write_jsonl(tmp_path / "m.jsonl", rows)


def shown(path="sheet.png"):
    pixels = np.array(Image.open(path)).reshape(-1, 3)
    return list(dict.fromkeys(pixels[(pixels[:, 1:] == (7, 77)).all(1), 0].tolist()))


def test_preview_shows_exactly_the_batch_of_a_step_and_rank(t2i, numbered):
    data = config(train=numbered, buckets=16, batch_size=3)
    assert t2i("preview", "--data", data, "--step", 9, "--rank", 1, "--world-size", 2)[0] == 0
    assert (
        shown()
        == ImageTextDataModule(numbered, buckets=16, batch_size=3).plan(2, 2)[1].indices[1].tolist()
    )
    assert max(opened_image("sheet.png").size) < 1000
    assert "below the world size" in t2i("preview", "--data", data, "--rank", 1)[1]


@pytest.mark.parametrize("stop", [{"max_steps": 11}, {"max_epochs": 2, "limit_train_batches": 5}])
def test_preview_shows_the_batches_before_a_checkpoint_even_after_a_change_of_size(
    t2i, numbered, stop
):
    for size, options, resume in ((2, {"max_steps": 1}, None), (3, stop, "a.ckpt")):
        data = ImageTextDataModule(numbered, buckets=16, batch_size=size)
        (own := trainer(**options)).fit(model := Recorder(), datamodule=data, ckpt_path=resume)
        own.save_checkpoint("a.ckpt")
    t2i("preview", "--data", config(train=numbered, buckets=16), "--ckpt_path", "a.ckpt")
    assert shown() == [index for batch in model.seen[-2:] for index, _ in batch]
    assert (
        "other data"
        in t2i("preview", "--data", "data.yaml", "--data.seed", 1, "--ckpt_path", "a.ckpt")[1]
    )


def test_preview_draws_pairs_reconstructions_and_latents(t2i, with_demo):
    def width(*args):
        assert t2i("preview", "--data.batch_size", 1, "--data", *args)[0] == 0
        return round(opened_image("sheet.png").width / 230)

    save_vae("vae")
    assert [
        width("dpo"),
        width("dpo", "--vqgan", "t2i-demo/vqgan"),
        width("mixed"),
        width("jdb_features"),
    ] == [2, 4, 1, 2]
    width("packed")
    plain = Path("sheet.png").read_bytes()
    width("packed", "--vae", "vae")
    assert Path("sheet.png").read_bytes() != plain


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("chek", "Try check"),
        ("plan --data coco --world-siz 2", "Did you mean --world-size?"),
        ("plan --data coco --data.bukets 2", 'Did you mean "buckets"?'),
        ("train --trainer.max_step 2", "Did you mean --trainer.max_steps?"),
        ("train --model.widht 2", 'Did you mean "width"?'),
        ("train --data.batch_size many", "batch_size: Expected a <class 'int'>"),
        ("train --data.hflip 2", "hflip must be a probability"),
        ("train --data.train nowhere.jsonl", "nowhere.jsonl: no such file"),
        ("train --config nothing.yaml", "The bundled ones are"),
        ("train --ckpt_path nothing.ckpt", "no checkpoint"),
        ("demo t2i-demo/images", "left alone"),
    ],
)
def test_mistakes_get_one_short_line(t2i, with_demo, args, message):
    status, output = t2i(*args.split())
    error = output[output.index("error:") :]
    assert status == 1
    assert message in error
    assert "\n" not in error
    assert len(error) < 200 + len(os.getcwd())
