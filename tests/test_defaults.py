"""What default settings must get right: colours, conditions, stores and the cache."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import datamodules as dm
from datamodules import DataError, ImageTextDataModule
from helpers import (
    BUCKETS,
    REPO,
    config,
    encoded,
    epoch,
    make_images,
    records,
    signatures,
    solid,
    write_jsonl,
)
from second_release import PACKED, swapped_profile


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_colours_are_converted_by_default(kind):
    rows = [
        {
            "image": encoded(solid((250, 0, 0), (40, 40)), kind, icc_profile=swapped_profile()),
            "text": "",
        }
    ]
    converted, ignored = (
        records(ImageTextDataModule(rows, buckets=8, **options))[0]["images"][:, 4, 4].tolist()
        for options in ({}, {"color_profile": "ignore"})
    )
    assert converted == pytest.approx([0, 0, 250], abs=4)
    assert ignored == pytest.approx([250, 0, 0], abs=4)


def test_packing_a_released_store_again_encodes_only_the_images_that_change(t2i):
    shutil.copytree(REPO / "tests/fixtures/second_release", ".", dirs_exist_ok=True)
    shards = set(Path("store/shards").iterdir())
    status, output = t2i(
        "pack", "--data", config(**PACKED | {"extra_images": None}), "--out", "store"
    )
    assert status == 0, output
    assert "To encode: 2 of 23 images and 0 of" in output
    assert shards < set(Path("store/shards").iterdir())


@pytest.mark.parametrize(("width", "stretch"), [(70, False), (128, True)])
def test_a_condition_is_mapped_onto_its_targets_whole_frame(width, stretch):
    ramp = Image.linear_gradient("L").rotate(90).convert("RGB")
    rows = [{"image": ramp.resize((64, 64)), "hint": ramp.resize((width, 64)), "text": ""}]
    hint = {"hint": {"column": "hint", "stretch": stretch}}
    (row,) = records(ImageTextDataModule(rows, buckets=[(32, 24)], extra_images=hint)).values()
    assert (row["images"].float() - row["images_hint"]).abs().max() <= 3
    if stretch:
        with pytest.raises(DataError, match='"stretch": true'):
            records(ImageTextDataModule(rows, buckets=32, extra_images={"hint": "hint"}))


def test_a_pack_deletes_nothing_unless_it_prunes(t2i, manifest, tmp_path):
    assert t2i("pack", "--data", config(train=manifest, buckets=BUCKETS), "--out", "store")[0] == 0
    expected = signatures(epoch(dm.PackedDataModule("store", batch_size=4)))
    (reading := dm.PackedDataModule("store", batch_size=4)).setup("fit")
    other = config(train=make_images(tmp_path / "other", 4, seed=1), buckets=8)
    assert "no longer used, and are kept" in t2i("pack", "--data", other, "--out", "store")[1]
    assert signatures(epoch(reading)) == expected
    assert "were deleted" in t2i("pack", "--data", other, "--out", "store", "--prune")[1]
    listed = json.loads(Path("store/store.json").read_text())["bytes"]
    assert {str(path.relative_to("store")) for path in Path("store").glob("[si]*/*")} == set(listed)


def test_repa_trains_on_tokens_that_stay_with_their_pixels(t2i, manifest):
    shutil.copy(REPO / "examples/repa.py", ".")
    source = config(train=manifest, buckets=[(32, 32), (32, 48), (48, 32)])
    status, output = t2i(
        "pack", "--data", source, "--out", "store", "--encoder", "repa.Dino", "--keep-pixels"
    )
    assert status == 0, output
    whole = records(dm.PackedDataModule("store"))
    for batch in epoch(dm.PackedDataModule("store", batch_size=8, max_crop=None)):
        for row, index in enumerate(batch["indices"].tolist()):
            assert torch.equal(batch["images"][row], whole[index]["images"])
            assert batch["dino"][row].shape == (batch["images"][row, 0].numel() // 256, 384)
    flags = ("--model", "repa.Repa", "--trainer.max_steps=12", "--trainer.log_every_n_steps=1")
    status, output = t2i("train", "--data", "store", "--data.batch_size=8", *flags)
    assert status == 0, output
    log = np.genfromtxt(next(Path("runs").rglob("metrics.csv")), delimiter=",", names=True)
    alignments = log["trainalignment"][~np.isnan(log["trainalignment"])]
    assert alignments[-1] > alignments[0] + 0.2


def test_any_flipped_bit_in_a_shards_header_is_called_damage(t2i, tmp_path):
    source = config(
        train=make_images(tmp_path / "set", 2), buckets=8, tokenizer="byt5", max_length=4
    )
    assert t2i("pack", "--data", source, "--out", "store")[0] == 0
    for shard in Path("store/shards").iterdir():
        content = shard.read_bytes()
        for at in range(content.index(b"}}") + 2):
            shard.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 7]) + content[at + 1 :])
            with pytest.raises(DataError, match="checksum"):
                records(dm.PackedDataModule("store"))
        shard.write_bytes(content)


def test_a_mix_refuses_stores_that_differ_in_keep_dtype(t2i, demo):
    assert (
        t2i("pack", "--data", demo / "mscoco_features", "--out", "s", "--dtype", "float16")[0] == 0
    )
    stores = [dm.PackedDataModule("s", keep_dtype=keep) for keep in (True, False)]
    with pytest.raises(DataError, match=r"float16.*keep_dtype"):
        dm.MixedDataModule(stores, [1, 1]).setup("fit")


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: bytes(len(b))]
)
def test_a_damaged_cache_entry_is_built_again(cache, demo, damage):
    def batches():
        sources = [demo / "pick_a_pic.parquet", demo / "pairs.jsonl"]
        return signatures(epoch(dm.DPOPairDataModule(sources, buckets=BUCKETS, num_workers=0))[:3])

    expected = batches()
    for file in sorted(cache.glob("*/*/*")):
        file.write_bytes(damage(file.read_bytes()))
        assert batches() == expected, file


@pytest.mark.parametrize("change", [{"hint": "2.png"}, {"score": 9}])
def test_a_resume_notices_other_extra_images_and_values(tmp_path, change):
    def data():
        options = {"extra_images": {"hint": "hint"}, "extra_columns": ["score"], "batch_size": 1}
        return ImageTextDataModule("set/m.jsonl", buckets=8, **options)

    make_images(tmp_path / "set", 3)
    row = {"image": "0.png", "text": "", "hint": "1.png", "score": 1}
    write_jsonl(Path("set/m.jsonl"), [row])
    state = data().state_dict()
    write_jsonl(Path("set/m.jsonl"), [row | change])
    with pytest.raises(DataError, match=min(change)):
        data().load_state_dict(state)


def test_a_mistake_beside_storage_options_is_named_without_the_secret(t2i, manifest):
    path = config(train=manifest, batch_size="many", storage_options={"key": "SECRET"})
    for command in ("plan", "train"):
        output = t2i(command, "--data", path)[1]
        assert "batch_size" in output and "SECRET" not in output and "storage_options" not in output


def test_a_transforms_stop_iteration_names_the_record(manifest):
    data = ImageTextDataModule(manifest, prompt_transform=lambda *_: next(iter(())))
    with pytest.raises(RuntimeError, match=r"\.png: prompt_transform: StopIteration"):
        records(data)


def test_a_name_with_a_backslash_can_be_excluded(t2i):
    Path("set/cat").mkdir(parents=True)
    solid("red").save("set/cat/good.png")
    Path("set/cat/a\\b.png").write_bytes(b"")
    t2i("check", "set", "--write-exclude", "bad.txt")
    assert len(records(ImageTextDataModule("set", exclude="bad.txt"))) == 1
