"""Conditions, references and masks."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import datamodules as dm
from datamodules import DataError, ImageTextDataModule
from helpers import config, encoded, epoch, fit, records, signature, solid, write_jsonl
from test_pack import save_vae

SIZES = [(90, 90), (60, 150), (150, 63), (100, 81)]
CHANCE = {
    "buckets": [(32, 32), (24, 48), (48, 24)],
    "crop": "random",
    "hflip": 0.5,
    "batch_size": 4,
    "max_crop": None,  # full batches, whose pooled images are cropped hardest
}
BY_COLUMN = {"hint": "hint", "mask": {"column": "mask", "kind": "mask"}}
BY_PATTERN = {
    "hint": {"pattern": "../hints/{name}"},
    "mask": {"pattern": "{stem}-masklabel.png", "kind": "mask"},
}


def drawing(n, scale):
    """White blocks on black, in the same relative places at any scale."""
    blocks = np.random.default_rng(n).integers(0, 2, (3, 3), np.uint8) * 255
    height, width = SIZES[n % 4]
    size = (round(width * scale), round(height * scale))
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


@pytest.fixture
def rows():
    for folder in ("set/images", "set/hints"):
        Path(folder).mkdir(parents=True)
    for n in range(12):
        drawing(n, 1).convert("RGB").save(f"set/images/{n}.png")
        drawing(n, 2.7).convert("RGB").save(f"set/hints/{n}.png")
        drawing(n, 2 / 3).save(f"set/images/{n}-masklabel.png")
        Path(f"set/images/{n}.txt").write_text("same")
    return [
        {"image": f"images/{n}.png", "hint": f"hints/{n}.png", "text": "same"}
        | {"mask": f"images/{n}-masklabel.png"}
        for n in range(12)
    ]


def embedded(rows):
    images = ("image", "hint", "mask")
    return [row | {key: Path("set", row[key]).read_bytes() for key in images} for row in rows]


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(embedded(rows)), "m.parquet")
    return "m.parquet", BY_COLUMN


def as_shard(rows):
    with tarfile.open("0.tar", "w") as shard:
        for n, row in enumerate(rows):
            for ending, key in (("png", "image"), ("hint.png", "hint"), ("mask.png", "mask")):
                shard.add(f"set/{row[key]}", f"{n}.{ending}")
            shard.add(f"set/images/{n}.txt", f"{n}.txt")
    return "0.tar", {"hint": "hint.png", "mask": {"pattern": "{stem}.mask.png", "kind": "mask"}}


LAYOUTS = {
    "columns": lambda rows: (write_jsonl(Path("set/m.jsonl"), rows), BY_COLUMN),
    "patterns": lambda rows: (write_jsonl(Path("set/m.jsonl"), rows), BY_PATTERN),
    "folder": lambda rows: ("set", BY_PATTERN),
    "parquet": as_parquet,
    "objects": lambda rows: (embedded(rows), BY_COLUMN),
    "tar": as_shard,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_extra_images_lie_on_their_target(rows, layout, caplog):
    given, extra = LAYOUTS[layout](rows)
    data = ImageTextDataModule(given, extra_images=extra, num_workers=0, **CHANCE)
    assert len(records(data)) == 12
    assert "left out" not in caplog.text
    for batch in epoch(data) + epoch(data):
        target, mask = batch["images"].float(), batch["images_mask"]
        assert mask.shape == (4, 1, *target.shape[2:])
        assert set(mask.unique().tolist()) <= {0, 255}
        assert (batch["images_hint"] - target).abs().mean() < 4
        assert ((target[:, :1] > 127) != (mask > 0)).float().mean() < 0.03
        assert "crop_offsets_hint" not in batch


def test_masks_reach_the_step_from_0_to_1_and_are_not_tokenized(rows, demo):
    path, extra = LAYOUTS["columns"](rows)
    data = ImageTextDataModule(path, extra_images=extra, **CHANCE)
    batch = fit(data, max_steps=1, callbacks=[dm.VQGANTokenizationCallback(demo / "vqgan")]).last
    assert batch["images_mask"].unique().tolist() == [0, 1]
    assert batch["images_hint"].min() == -1
    assert {key for key in batch if "tokens" in key} == {"image_tokens", "image_tokens_hint"}


HALF = np.repeat([[0, 255]], 16, 0).repeat(8, 1).astype(np.uint8)


@pytest.mark.parametrize(
    "mask",
    [
        Image.fromarray(HALF > 0),
        Image.fromarray(HALF // 255),
        Image.fromarray(HALF).convert("RGB"),
        Image.fromarray(HALF).convert("P"),
        Image.fromarray(HALF.astype(np.uint16) * 257),
        Image.fromarray(np.dstack([HALF * 0] * 3 + [HALF])),
        Image.fromarray(np.dstack([HALF] * 4)),
        Image.fromarray(HALF.astype(np.uint16)),
        Image.fromarray(HALF.astype(np.uint16) // 255),
        Image.fromarray(HALF.astype(np.float32) / 255),
        Image.fromarray(np.dstack([HALF // 2, HALF * 0, HALF * 0])).quantize(),
    ],
)
def test_a_mask_is_the_same_however_it_was_saved(mask):
    rows = [
        {
            "image": solid("red"),
            "mask": encoded(mask, "TIFF" if mask.mode == "F" else "PNG"),
            "text": "",
        }
    ]
    data = ImageTextDataModule(rows, buckets=16, extra_images={"mask": BY_COLUMN["mask"]})
    assert np.array_equal(records(data)[0]["images_mask"][0], HALF)


def test_a_soft_mask_stays_soft():
    soft = Image.linear_gradient("L")
    rows = [{"image": solid("red"), "mask": soft, "text": ""}]
    data = ImageTextDataModule(rows, buckets=16, extra_images={"mask": BY_COLUMN["mask"]})
    assert len(records(data)[0]["images_mask"].unique()) == 16


def test_an_edit_manifest_gives_its_reference(rows):
    edits = [{"img_path": r["image"], "ref_img_path": r["hint"], "prompt": "same"} for r in rows]
    path = write_jsonl(Path("set/m.jsonl"), edits * 2)
    data, without = (
        ImageTextDataModule(path, val_fraction=0.25, columns=columns, **CHANCE)
        for columns in (None, {"ref_img_path": ""})
    )
    assert "images_ref" in epoch(data)[0]
    assert "images_ref" not in epoch(without)[0]
    held_out = list(records(data))
    half = len(held_out) // 2
    assert [index + 12 for index in held_out[:half]] == held_out[half:]

    write_jsonl(path, [*edits, {"img_path": "images/0.png", "prompt": ""}])
    counts = [len(own["references"]) for own in records(ImageTextDataModule(path)).values()]
    assert counts == [1] * 12 + [0]


@pytest.mark.parametrize(
    ("layout", "extra", "message"),
    [
        ("columns", {"x": "hnit"}, r'line 1: no "hnit" \(found'),
        ("columns", {"x": {"pattern": "../none/{name}"}}, 'none of its "x" images was found'),
        ("columns", {"x": {"pattern": "{0.__class__}"}}, "A pattern must be"),
        ("columns", {"x": {"column": "hint", "kind": "depth"}}, '"image" or "mask"'),
        ("columns", {"win": "hint"}, "Each name in extra_images"),
        ("folder", {"x": "hint"}, "Give extra_images a pattern"),
        ("parquet", {"x": {"pattern": "{name}"}}, "Name a column"),
    ],
)
def test_faults_are_named(rows, layout, extra, message):
    with pytest.raises(DataError, match=message):
        epoch(ImageTextDataModule(LAYOUTS[layout](rows)[0], extra_images=extra))


def test_check_finds_a_lost_mask_and_a_hint_of_another_shape(rows, t2i):
    path, extra = LAYOUTS["columns"](rows)
    Path("set/images/3-masklabel.png").unlink()
    shutil.copy("set/hints/0.png", "set/hints/1.png")
    data = config(train=path, extra_images=extra, **CHANCE)
    problems = json.loads(t2i("check", "--data", data, "--json")[1])["problems"]
    assert {(p["kind"], p["file"].rpartition("set/")[2]) for p in problems} == {
        ("missing", "images/3-masklabel.png"),
        ("other aspect ratio", "hints/1.png"),
    }


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ((), {"images_hint", "latents_hint"}),
        (("--pixels-only", "hint"), {"images_hint"}),
        (("--encoded-only", "hint"), {"latents_hint"}),
    ],
)
def test_a_store_holds_the_target_as_latents_and_a_condition_as_asked(rows, t2i, flags, keys):
    path, extra = LAYOUTS["columns"](rows)
    options = CHANCE | {"extra_images": extra, "crop": "center", "batch_size": 1}
    save_vae("vae")
    data = config(train=path, **options)
    assert t2i("pack", "--data", data, "--out", "store", "--vae", "vae", *flags)[0] == 0
    live = epoch(ImageTextDataModule(path, **options))
    for batch, own in zip(
        epoch(dm.PackedDataModule("store", batch_size=1, max_crop=None)), live, strict=True
    ):
        found = {key for key in batch if key.startswith(("images", "latents"))}
        assert found == {"latents", "images_mask", *keys}
        assert all(torch.equal(batch[key], own[key]) for key in found & own.keys())
    assert t2i("preview", "--data", "store", "--data.batch_size", 4)[0] == 0
    assert t2i("check", "store")[0] == 0


def test_a_stores_grids_are_cropped_alike_whatever_their_strides(rows, t2i):
    path, extra = LAYOUTS["columns"](rows)
    save_vae("vae")
    data = config(train=path, extra_images=extra, buckets=[(34, 34), (32, 64), (64, 32)])
    assert t2i("pack", "--data", data, "--out", "store", "--vae", "vae")[0] == 0
    whole = records(dm.PackedDataModule("store"))
    (batch,) = epoch(dm.PackedDataModule("store", batch_size=12, max_crop=None))
    for row, index in enumerate(batch["indices"].tolist()):
        top, left = batch["crop_offsets"][row] - whole[index]["crop_offsets"]
        expected = whole[index]["images_mask"][:, top : top + 32, left : left + 32]
        assert torch.equal(batch["images_mask"][row], expected)


def test_pairs_take_extra_images_too(rows):
    pairs = [row | {"chosen": row["image"], "rejected": row["hint"]} for row in rows]
    path = write_jsonl(Path("set/m.jsonl"), pairs)
    plain, data = (
        dm.DPOPairDataModule(path, extra_images=extra, **CHANCE) for extra in (None, BY_PATTERN)
    )
    for batch, own in zip(epoch(data), epoch(plain), strict=True):
        assert (batch["images_hint"].float() - batch["images_win"]).abs().mean() < 4
        assert signature({key: batch[key] for key in own}) == signature(own)


def test_a_mix_refuses_a_mask_and_an_image_under_one_name(rows):
    path, _ = LAYOUTS["columns"](rows)
    sources = [ImageTextDataModule(path, extra_images={"m": own}) for own in BY_COLUMN.values()]
    with pytest.raises(DataError, match=r"only source 1 has images_m \(1 wide\)"):
        epoch(dm.MixedDataModule(sources, [1, 1]))
