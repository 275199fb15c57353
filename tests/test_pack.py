import errno
import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from diffusers import AutoencoderKL

import datamodules as dm
from helpers import (
    BUCKETS,
    REPO,
    config,
    encoded,
    epoch,
    finish,
    make_features,
    make_images,
    on_two_nodes,
    records,
    signature,
    solid,
    start,
    write_jsonl,
)
from processes import run
from t2i_tokenizers import VQGAN

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}


def save_vae(folder, seed=0, **config):
    torch.manual_seed(seed)
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    vae = AutoencoderKL(
        block_out_channels=[8, 8], norm_num_groups=2, scaling_factor=0.5, **blocks, **config
    )
    vae.save_pretrained(folder)
    return vae.eval()


def save_clip(folder):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.CLIPTextConfig(vocab_size=384, bos_token_id=0, eos_token_id=1, **sizes)
    (model := transformers.CLIPTextModel(config)).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return model.eval()


@pytest.fixture
def pack(t2i):
    def call(data, *options, out="store", status=0):
        found, output = t2i("pack", "--data", data, "--out", out, *options)
        assert found == status, output
        return output

    return call


def stored(root="store", **options):
    return records(dm.PackedDataModule(root, **options))


def shards(root="store"):
    return {path.name: path.stat().st_mtime_ns for path in Path(root, "shards").iterdir()}


def all_batches(data):
    return [
        signature(batch) for batch in (*epoch(data), *epoch(data), *(data.val_dataloader() or []))
    ]


@pytest.mark.parametrize("kind", ["ImageTextDataModule", "DPOPairDataModule"])
def test_without_encoders_a_store_gives_the_live_batches(manifest, pack, kind):
    source = {
        "train": manifest.parent / ("pairs.jsonl" if "DPO" in kind else "train.jsonl"),
        "val_fraction": 0.2,
    }
    source |= {"buckets": BUCKETS, "hflip": 0.5, "tokenizer": "byt5"}
    pack(config(kind, **source), "--shard-size", 7)
    common = {"batch_size": 1, "null_text_ratio": 0.3, "seed": 4, "num_workers": 0}
    assert all_batches(dm.PackedDataModule("store", **common)) == all_batches(
        getattr(dm, kind)(**source, **common)
    )


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("MSCOCOFeatureDataModule", "uvit", {"latent_scale": 0.2301}),
        ("JDBFeatureDataModule", "crossflow_jdb", {"val_root": "features/crossflow_coco"}),
    ],
)
def test_feature_sets_convert_bit_for_bit(shared, pack, kind, name, options):
    Path("features").symlink_to(shared / "features")
    pack(config(kind, root=f"features/{name}", **options))
    common = {"batch_size": 4, "null_text_ratio": 0.3}
    live, packed = (
        getattr(dm, kind)(f"features/{name}", **options, **common),
        dm.PackedDataModule("store", **common),
    )
    assert all_batches(packed) == all_batches(live)
    assert (packed.preview_prompts, packed.latent_shape) == (
        live.preview_prompts,
        live.latent_shape,
    )
    assert torch.equal(packed.preview_contexts, live.preview_contexts)
    assert torch.equal(packed.empty_context, live.empty_context)


@torch.no_grad()
def test_real_photos_and_t5_are_stored_as_the_models_give_them(shared, demo, pack):
    vae, name, root = save_vae("vae"), "google-t5/t5-small", shared / "coco"
    data = config(train=root, buckets=[(32, 48), (48, 32)], max_length=24)
    pack(
        data, "--vae", "vae", "--vqgan", demo / "vqgan", "--text-encoder", name, "--text-scale", 10
    )
    t5, tokenizer = (
        transformers.T5EncoderModel.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    live, vqgan = (
        records(dm.ImageTextDataModule(root, buckets=[(32, 48), (48, 32)])),
        VQGAN.load(demo / "vqgan"),
    )
    rows = stored()
    assert len(rows) == 80
    for index, row in rows.items():
        pixels = live[index]["images"][None]
        assert torch.allclose(
            row["latent_moments"],
            vae.encode(pixels / 127.5 - 1).latent_dist.parameters[0],
            atol=1e-4,
        )
        assert (row["image_tokens"] == vqgan.encode(pixels)[0]).float().mean() > 0.98
        assert row["captions"] == live[index]["captions"]
    batch = epoch(dm.PackedDataModule("store", batch_size=40, null_text_ratio=0.2))[0]
    tokens = tokenizer(
        batch["prompts"], max_length=24, padding="max_length", truncation=True, return_tensors="pt"
    )
    assert torch.equal(batch["input_ids"], tokens.input_ids)
    assert torch.allclose(batch["text_embeds"], 10 * t5(**tokens).last_hidden_state, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@torch.no_grad()
def test_clip_in_half_the_space_with_each_prompt_once(manifest, demo, pack, dtype):
    from safetensors.torch import load_file

    clip, _ = save_clip("clip"), save_vae("vae", shift_factor=3.0)
    data = config("DPOPairDataModule", train=manifest.parent / "pairs.jsonl", buckets=16)
    output = pack(
        data, "--text-encoder", "clip", "--vae", "vae", "--vqgan", demo / "vqgan", "--dtype", dtype
    )
    assert "50 of 50 images and 18 of 18 prompts" in output  # 100 uses of 50 images; 17 and ""
    tensors = {k: v for path in Path("store/shards").iterdir() for k, v in load_file(path).items()}
    assert tensors["text_embeds"].shape == (18, 77, 16)
    assert tensors["text_embeds"].dtype == tensors["latent_moments"].dtype == getattr(torch, dtype)
    assert tensors["image_tokens"].dtype == torch.uint8
    (batch,) = epoch(dm.PackedDataModule("store", batch_size=50))
    expected = clip(batch["input_ids"]).last_hidden_state
    assert torch.allclose(
        batch["text_embeds"], expected, rtol=torch.finfo(getattr(torch, dtype)).eps, atol=1e-5
    )
    assert abs((batch["latents_win"] / 0.5 + 3 - batch["latent_moments_win"][:, :4]).mean()) < 0.05


def test_pooled_leftovers_are_cropped_to_the_shape_that_they_share(manifest, demo, pack):
    pack(data := config(train=manifest, buckets=BUCKETS))
    pack(data, "--vqgan", demo / "vqgan", out="tokens")
    whole, whole_tokens = stored(), stored("tokens")
    pixels, tokens = (
        dm.PackedDataModule(root, batch_size=7, max_crop=None) for root in ("store", "tokens")
    )
    batches = epoch(pixels)
    assert len(batches) == 7
    assert {step.size for step in pixels.plan()} - set(BUCKETS)
    for batch, other, step in zip(batches, epoch(tokens), pixels.plan(), strict=True):
        sizes = np.array([whole[index]["images"].shape[1:] for index in step.indices[0]])
        assert batch["images"].shape[2:] == step.size == tuple(sizes.min(0))
        for row, index in enumerate(step.indices[0]):
            (height, width), (top, left) = step.size, (sizes[row] - step.size) // 2
            assert torch.equal(
                batch["images"][row],
                whole[index]["images"][:, top : top + height, left : left + width],
            )
            assert (batch["crop_offsets"][row] - whole[index]["crop_offsets"]).tolist() == [
                top,
                left,
            ]
            grid = whole_tokens[index]["image_tokens"][top // 4 :, left // 4 :]
            assert torch.equal(other["image_tokens"][row], grid[: height // 4, : width // 4])


def colours(captions=None):
    for name, colour in COLOURS.items():
        if not Path(f"{name}.bmp").exists():
            solid(colour).save(f"{name}.bmp")
    rows = [
        {"img_path": f"{name}.bmp", "prompt": (captions or {}).get(name, name)} for name in COLOURS
    ]
    return config(train=write_jsonl(Path("colours.jsonl"), rows), buckets=16, batch_size=3)


def test_colours_stay_matched_with_their_names_through_a_reordering(pack):
    pack(colours(), "--shard-size", 3)
    lines = Path("colours.jsonl").read_text().splitlines(keepends=True)
    Path("colours.jsonl").write_text("".join(lines[::-1]))
    assert "0 of 4 images and 0 of 5 prompts" in pack("data.yaml")
    data = dm.PackedDataModule("store", batch_size=2)
    for batch in (batch for _ in range(4) for batch in epoch(data)):
        assert [tuple(i[:, 0, 0].tolist()) for i in batch["images"]] == [
            COLOURS[p] for p in batch["prompts"]
        ]


def test_what_goes_stale_is_reported_and_only_that_is_redone(pack, t2i):
    def repack(expected, stale):
        status, report = t2i("check", "store")
        assert status == 1
        assert stale in report
        assert expected in pack("data.yaml", *encoders)
        assert t2i("check", "store")[0] == 0

    save_vae("vae"), save_clip("clip")
    pack(colours(), *(encoders := ("--vae", "vae", "--text-encoder", "clip")))
    first, before, state = stored(), shards(), dm.PackedDataModule("store").state_dict()
    assert "would lack all" in pack("data.yaml", "--vae", "vae", status=1)
    assert "0 of 4 images and 0 of 5 prompts" in pack("data.yaml", *encoders)

    stat = os.stat("red.bmp")
    Path("red.bmp").write_bytes(encoded(solid("black"), "BMP"))
    os.utime("red.bmp", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    repack("1 of 4 images and 0 of 5 prompts", "red.bmp: it or its caption has changed")
    assert shards().items() > before.items()
    assert [
        torch.equal(r["latent_moments"], first[n]["latent_moments"]) for n, r in stored().items()
    ] == [0, 1, 1, 1]

    with pytest.raises(dm.DataError, match="changed since the checkpoint"):
        dm.PackedDataModule("store").load_state_dict(state)

    colours({"blue": "navy"})
    repack("0 of 4 images and 1 of 5 prompts", "blue.bmp: it or its caption has changed")
    save_vae("vae", seed=1)
    repack("4 of 4 images and 0 of 5 prompts", "weights of the vae")
    assert len(shards()) > 3
    pack("data.yaml", *encoders, "--prune")
    assert len(shards()) == 3
    config(train="colours.jsonl", buckets=8)
    repack("4 of 4 images and 0 of 5 prompts", "other settings: buckets")
    assert (
        "other settings: hflip"
        in t2i("check", "store", "--data", "data.yaml", "--data.hflip", 1)[1]
    )


def test_a_changed_empty_context_or_latent_scale_is_stale(pack, t2i, tmp_path):
    pack(config("MSCOCOFeatureDataModule", root=make_features(tmp_path / "set", 4)))
    assert t2i("check", "store")[0] == 0
    np.save("set/empty_context.npy", np.full((5, 4), -7, np.float32))
    pack_config = config("MSCOCOFeatureDataModule", root=tmp_path / "set", latent_scale=0.2301)
    status, report = t2i("check", "store")
    assert status == 1
    assert "The empty prompt or the preview prompts have changed" in report
    assert "latent scale and shift was [0.18215, 0.0], and is now [0.2301, 0.0]" in report
    assert "0 of 4 images and 1 of 9 prompts" in pack(pack_config)
    assert t2i("check", "store")[0] == 0


def test_a_source_config_that_a_training_config_names_is_watched_too(pack, t2i):
    Path("train.yaml").write_text(f"data: {colours()}\n")
    pack("train.yaml")
    config(train="colours.jsonl", buckets=8, batch_size=3)
    assert "other settings: buckets" in t2i("check", "store")[1]


def test_overflow_stores_nothing_for_the_record_and_names_the_remedy(pack, tmp_path):
    np.save(make_features(tmp_path / "set", 6) / "train/2_1.npy", np.full((5, 4), 1e6, np.float32))
    output = pack("set", "--dtype", "float16")
    assert "2.npy: its text_embeds overflow float16. Pack with --dtype bfloat16" in output
    assert list(stored()) == [0, 1, 3, 4, 5]

    vae = save_vae("vae")
    vae.quant_conv.bias.data[0] = float("nan")
    vae.save_pretrained("vae")
    assert "came from the encoder with NaN or inf" in pack(
        colours(), "--vae", "vae", out="nan", status=1
    )
    with pytest.raises(dm.DataError, match="unfinished"):
        stored("nan")


@pytest.mark.parametrize("damage", ["cut", "altered"])
def test_damage_is_found_by_checksum_and_mended(manifest, pack, t2i, damage):
    pack(config(train=manifest, buckets=16), "--shard-size", 25)
    before = all_batches(dm.PackedDataModule("store"))
    path = max(Path("store/shards").iterdir(), key=lambda each: each.stat().st_size)
    path.write_bytes(path.read_bytes()[:-9] + (b"" if damage == "cut" else b"overwrite"))
    status, report = t2i("check", "store")
    assert status == 1
    assert f"{path.name} is missing, cut or altered" in report
    if damage == "cut":
        with pytest.raises(dm.DataError, match=path.name):
            stored()
    assert "25 of 50 images" in pack("data.yaml", "--shard-size", 25)
    assert all_batches(dm.PackedDataModule("store")) == before


def test_a_full_disk_at_any_write_leaves_the_previous_store_whole(pack, monkeypatch):
    pack(colours())
    shutil.copytree("store", "previous")
    before, fsync = stored(), os.fsync
    colours({"red": "crimson"})
    solid("black").save("blue.bmp")
    for failing in range(5):  # two shards, two indexes and the manifest
        shutil.copytree("previous", out := f"store{failing}")
        writes = iter(range(99))

        def full(descriptor, writes=writes, failing=failing):
            if next(writes) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", full)
        assert "No space left" in pack("data.yaml", out=out, status=1)
        assert repr(stored(out)) == repr(before)
        assert f"{int(failing < 1)} of 4 images and {int(failing < 2)} of 5" in pack(
            "data.yaml", out=out
        )
        assert stored(out)[0]["prompts"] == "crimson"


def test_after_sigkill_training_refuses_and_the_same_command_completes(pack, tmp_path):
    data = config(train=make_images(tmp_path / "set", 1100), buckets=8)
    process = start(
        "-m", "datamodules", "pack", "--data", data, "--out", "store", "--shard-size", 1
    )
    while process.poll() is None and len(list(Path("store/shards").glob("*"))) < 20:
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process)
    finished = shards()
    with pytest.raises(dm.DataError, match="unfinished store"):
        stored()
    assert f"{1100 - len(finished)} of 1100 images" in pack(data, "--shard-size", 1)
    assert shards().items() > finished.items()

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 64, limits[1]))
    try:
        assert len(shards()) > 4000
        assert len(stored()) == 1100
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_other_peoples_files_are_never_touched(pack):
    Path("mine").mkdir()
    Path("mine/store.json").write_text("{}")
    assert "left alone" in pack(colours(), out="mine", status=1)
    assert os.listdir("mine") == ["store.json"]
    pack("data.yaml")
    Path("store/shards/notes.txt").write_text("mine")
    pack("data.yaml", "--data.buckets", 8)
    assert Path("store/shards/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("spread", ["--devices", "--num-nodes"])
def test_two_ranks_write_the_very_same_store(manifest, demo, pack, spread):
    options = ("--vqgan", demo / "vqgan", "--shard-size", 6, "--accelerator", "cpu")
    pack(data := config(train=manifest, buckets=BUCKETS, val_fraction=0.1), *options)
    launch = run if spread == "--devices" else on_two_nodes
    launch("-m", "datamodules", "pack", "--data", data, "--out", "two", spread, 2, *options)
    assert Path("two/store.json").read_text() == Path("store/store.json").read_text()


def test_an_index_of_several_row_groups_keeps_records_and_prompts_together(pack):
    for name, colour in COLOURS.items():
        solid(colour).save(f"{name}.bmp")
    names = [list(COLOURS)[n % 4] for n in range(9000)]
    rows = ({"img_path": f"{name}.bmp", "prompt": f"{name} {n}"} for n, name in enumerate(names))
    pack(config(train=write_jsonl(Path("many.jsonl"), rows), buckets=8, num_workers=0))
    (batch,) = epoch(dm.PackedDataModule("store", batch_size=9000))
    indices = batch["indices"].tolist()
    assert batch["prompts"] == [f"{names[n]} {n}" for n in indices]
    assert batch["images"][:, :, 0, 0].tolist() == [list(COLOURS[names[n]]) for n in indices]


def test_a_store_is_data_and_cannot_point_elsewhere(pack):
    pack(colours())
    content = json.loads(Path("store/store.json").read_text())
    for change, message in [
        ({"version": 99}, "version 99"),
        ({"shards": ["../../secret"]}, "damaged"),
    ]:
        Path("store/store.json").write_text(json.dumps(content | change))
        with pytest.raises(dm.DataError, match=message):
            stored()


def test_what_cannot_be_packed_is_explained(with_demo, pack):
    assert "cannot be packed" in pack("mixed", status=1)
    assert "no images to encode" in pack("mscoco_features", "--vqgan", "t2i-demo/vqgan", status=1)
    assert "stride" in pack(
        "image_text", "--vqgan", "t2i-demo/vqgan", "--data.buckets", 30, status=1
    )
    assert "Cannot load" in pack("image_text", "--vae", "t2i-demo/coco", status=1)


def test_the_documented_reader_needs_nothing_of_this_package(demo):
    Path("store").symlink_to(demo / "packed")
    code = (REPO / "docs/packed.md").read_text().split("```python\n")[1].split("```")[0]
    assert "datamodules" not in code
    exec(code, found := {})
    data = dm.MSCOCOFeatureDataModule(demo / "mscoco_features", batch_size=144)
    (batch,) = epoch(data)
    assert torch.equal(found["moments"], batch["latent_moments"][batch["indices"] == 0][0])
    assert (
        found["text"]["prompt"]
        == np.load(demo / "mscoco_features/train/0_0.npy", allow_pickle=True).item()["promt"]
    )
