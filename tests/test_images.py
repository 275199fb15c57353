"""Pixels: decoding, geometry and the random draws."""

import json
import math
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from datamodules import DataError, DPOPairDataModule, ImageTextDataModule
from helpers import (
    BUCKETS,
    RANDOM,
    encoded,
    epoch,
    indices_of,
    noise,
    psnr,
    records,
    run_fresh,
    signatures,
    solid,
    write_jsonl,
)


def one_image(folder, content, name="x.jpg", row=(), **options):
    (folder / name).write_bytes(content)
    path = write_jsonl(folder / "one.jsonl", [{"img_path": name, "prompt": "p", **dict(row)}])
    return ImageTextDataModule(path, **{"buckets": 16, "batch_size": 1, "num_workers": 0} | options)


def plain_recipe(path, size):
    image = Image.open(path).convert("RGB")
    if image.height / image.width >= size[0] / size[1]:
        resized = (math.ceil(image.height * (size[1] / image.width)), size[1])
    else:
        resized = (size[0], math.ceil(image.width * (size[0] / image.height)))
    image = transforms.Resize(resized, transforms.InterpolationMode.BICUBIC)(image)
    return transforms.PILToTensor()(transforms.CenterCrop(size)(image))


@pytest.mark.parametrize("buckets", ["mar_256", "mar_512", "mar_1024"])
def test_real_photos_match_the_plain_recipe(shared, tmp_path, buckets):
    paths = sorted((shared / "photos").glob("*.jpg"))
    path = write_jsonl(tmp_path / "p.jsonl", [{"img_path": str(p), "prompt": ""} for p in paths])
    for index, row in records(
        ImageTextDataModule(path, buckets=buckets, color_profile="ignore")
    ).items():
        assert psnr(row["images"], plain_recipe(paths[index], row["images"].shape[1:])) >= 50


def test_real_coco_draws_captions_in_training_and_gives_all_in_validation(shared):
    path = shared / "coco/annotations/captions_train2017.json"
    content = json.loads(path.read_text())
    ids = sorted(image["id"] for image in content["images"])
    captions = [[a["caption"] for a in content["annotations"] if a["image_id"] == n] for n in ids]
    data = ImageTextDataModule(path, path, buckets=32, batch_size=8)
    assert [row["captions"] for row in records(data).values()] == captions
    drawn = [
        {
            i: p
            for b in epoch(data)
            for i, p in zip(b["indices"].tolist(), b["prompts"], strict=True)
        }
        for _ in range(2)
    ]
    assert all(prompt in captions[index] for own in drawn for index, prompt in own.items())
    assert sum(drawn[0][index] != drawn[1][index] for index in range(80)) > 50


def test_real_exif_photos_all_come_upright(shared, tmp_path):
    paths = sorted((shared / "exif").glob("*.jpg"))
    path = write_jsonl(tmp_path / "p.jsonl", [{"img_path": str(p), "prompt": ""} for p in paths])
    rows = records(ImageTextDataModule(path))
    assert len(rows) == 8
    for row in rows.values():
        assert row["original_sizes"].tolist() == [1200, 1800]
        assert psnr(row["images"], rows[0]["images"]) > 22


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_turns_pixels_and_bucket(tmp_path, orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(noise(0, (32, 64)), kind, exif=exif)
    row = records(one_image(tmp_path, content, buckets=[(32, 64), (64, 32)]))[0]
    with open(tmp_path / "x.jpg", "rb") as file:
        upright = ImageOps.exif_transpose(Image.open(file))
    assert row["images"].shape[1:] == ((64, 32) if orientation > 4 else (32, 64))
    assert psnr(row["images"].permute(1, 2, 0), np.array(upright)) > 50


def palette_with_transparency():
    image = Image.new("P", (16, 16), 0)
    image.putpalette([255, 0, 0])
    return encoded(image, transparency=0)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("RGBA", (16, 16), (255, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGBA", (16, 16), (0, 0, 0, 128))), (127, 127, 127)),
        (encoded(Image.new("LA", (16, 16), (0, 0))), (255, 255, 255)),
        (encoded(Image.new("L", (16, 16), 9), transparency=9), (255, 255, 255)),
        (palette_with_transparency(), (255, 255, 255)),
        (encoded(Image.fromarray(np.full((16, 16), 32768, np.uint16))), (128, 128, 128)),
        (encoded(Image.new("L", (16, 16), 90), "JPEG"), (90, 90, 90)),
        (encoded(Image.new("CMYK", (16, 16), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (encoded(solid((0, 200, 0)), "WEBP", lossless=True), (0, 200, 0)),
        (encoded(solid("blue"), "GIF", save_all=True, append_images=[solid("red")]), (0, 0, 255)),
        (encoded(solid("blue"), "JPEG") + b"bytes after the end", (0, 0, 255)),
        (encoded(solid("blue"), "JPEG").replace(b"\xff\xda", b"junk\xff\xda"), (0, 0, 255)),
        (encoded(solid("blue"), "JPEG")[:-2] + b"junk" * 9 + b"\xff\xd9", (0, 0, 255)),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_colours_come_out_right_whatever_the_file_is_called(tmp_path, content, colour):
    pixels = records(one_image(tmp_path, content, "x.JPG"))[0]["images"]
    assert (pixels.int() - torch.tensor(colour).view(3, 1, 1)).abs().max() <= 2


def test_the_background_can_be_chosen(tmp_path):
    content = encoded(Image.new("RGBA", (16, 16), (255, 0, 0, 0)))
    pixels = records(one_image(tmp_path, content, background=(0, 9, 0)))[0]["images"]
    assert pixels[:, 0, 0].tolist() == [0, 9, 0]


JPEG = encoded(noise(0, (64, 64)), "JPEG")
CMYK = encoded(noise(0, (64, 64)).convert("CMYK"), "JPEG")


@pytest.mark.parametrize(
    "content",
    [
        JPEG[: len(JPEG) // 2],
        JPEG[: len(JPEG) // 2] + b"\xff\xd9",
        JPEG[: len(JPEG) // 2].replace(b"\xff\xda", b"junk\xff\xda") + b"\xff\xd9",
        CMYK[: len(CMYK) // 2] + b"\xff\xd9",
        encoded(noise(0, (64, 64)))[:5000],
        b"",
        b"<!DOCTYPE html><html>404</html>",
    ],
    ids=["half", "half with end", "junk and half", "half CMYK", "half PNG", "empty", "HTML"],
)
def test_damaged_files_are_bad_records_by_name(tmp_path, content):
    with pytest.raises(DataError, match=r"one\.jsonl, line 1: .*x\.jpg: damaged"):
        epoch(one_image(tmp_path, content))


def test_the_pixel_limit_is_ours_and_adjustable(tmp_path):
    content = bytearray(encoded(solid("red")))
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(DataError, match=r"60000x60000 pixels is over the limit.*limits="):
        epoch(one_image(tmp_path, bytes(content)))
    with pytest.raises(DataError, match="limit of 255"):
        epoch(one_image(tmp_path, encoded(solid("red")), limits={"pixels": 255}))


def test_pillows_settings_are_left_alone(manifest):
    code = (
        "from PIL import Image, ImageFile\n"
        "before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES\n"
        "import datamodules\n"
        f"data = datamodules.ImageTextDataModule({str(manifest)!r}, num_workers=0)\n"
        "next(iter(data.train_dataloader()))\n"
        "print(before == (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES))"
    )
    assert run_fresh("-c", code).endswith("True\n")


def test_a_long_strip_is_cropped_before_it_is_enlarged(tmp_path):
    strip = solid("red", (2, 60_000))
    strip.paste("blue", (29_900, 0, 30_100, 2))
    row = records(one_image(tmp_path, encoded(strip), buckets=512))[0]
    assert row["images"].flatten(1).unique(dim=1).tolist() == [[0], [0], [255]]


def test_a_swapped_size_in_the_manifest_stretches_nothing(tmp_path):
    image = noise(0, (32, 64))
    data = one_image(
        tmp_path, encoded(image), row={"width": 32, "height": 64}, buckets=[(32, 16), (16, 32)]
    )
    row = records(data)[0]
    assert np.array_equal(row["images"].permute(1, 2, 0), np.array(image)[:, 24:40])
    assert row["original_sizes"].tolist() == [32, 64]


def test_crop_offsets_are_true_after_a_flip(tmp_path):
    image = np.array(noise(0, (64, 96)))
    options = {"buckets": 64, "crop": "random"}
    straight, flipped = (
        one_image(tmp_path, encoded(Image.fromarray(image)), hflip=p, **options) for p in (0, 1)
    )
    lefts = {}
    for _ in range(150):
        (one,), (other,) = epoch(straight), epoch(flipped)
        lefts[int(one["crop_offsets"][0, 1])] = left = int(other["crop_offsets"][0, 1])
        assert np.array_equal(
            other["images"][0].permute(1, 2, 0), image[:, ::-1][:, left : left + 64]
        )
    assert lefts[8] == 24
    assert (min(lefts), max(lefts)) == (0, 32)


def test_pairs_share_bucket_crop_and_flip_but_are_scaled_by_their_own_size(tmp_path):
    ramp = np.broadcast_to(np.linspace(0, 255, 192).astype(np.uint8)[None, :, None], (64, 192, 3))
    Image.fromarray(ramp.copy()).save(tmp_path / "win.png")
    Image.fromarray(ramp.copy()).resize((96, 32)).save(tmp_path / "lose.png")
    row = {"img_path_win": "win.png", "img_path_lose": "lose.png", "ref_img_path": "win.png"}
    path = write_jsonl(
        tmp_path / "p.jsonl", [{**row, "prompt": "p", "width": 192, "height": 64}] * 16
    )
    (batch,) = epoch(DPOPairDataModule(path, buckets=32, crop="random", hflip=0.5))
    assert psnr(batch["images_win"], batch["images_lose"]) > 40
    assert torch.equal(batch["images_win"], batch["images_ref"])
    assert torch.equal(batch["crop_offsets_win"], batch["crop_offsets_lose"])
    assert len(batch["crop_offsets_win"].unique(dim=0)) > 8
    assert batch["original_sizes_lose"][0].tolist() == [32, 96]


def test_held_out_pairs_share_no_prompt_with_training(manifest):
    def split(**options):
        data = DPOPairDataModule(
            manifest.parent / "pairs.jsonl", val_fraction=0.25, buckets=8, batch_size=1, **options
        )
        held = records(data)
        return (
            {p for b in epoch(data) for p in b["prompts"]},
            {r["prompts"] for r in held.values()},
            set(held),
        )

    train, val, held = split()
    assert not train & val
    assert len(train | val) == 17
    assert 6 <= len(held) <= 21
    assert split(seed=5)[2] == held


def test_dropped_text_is_empty_in_every_key_and_never_in_validation(manifest):
    data = ImageTextDataModule(
        manifest, manifest, batch_size=10, tokenizer="byt5", max_length=30, **RANDOM
    )
    batches = [batch for _ in range(6) for batch in epoch(data)]
    for batch in batches:
        assert batch["text_dropped"].tolist() == [prompt == "" for prompt in batch["prompts"]]
        assert torch.equal(batch["text_dropped"], batch["attention_mask"].sum(1) == 1)
    assert 0.2 < torch.cat([batch["text_dropped"] for batch in batches]).float().mean() < 0.4
    plain = records(ImageTextDataModule(manifest, buckets=BUCKETS))
    for index, row in records(data).items():
        assert torch.equal(row["images"], plain[index]["images"])
        assert row["prompts"] == f"image {index} caption 0"


def test_batches_follow_the_plan_whoever_loads_them(manifest):
    def two_epochs(workers):
        data = ImageTextDataModule(manifest, batch_size=4, num_workers=workers, **RANDOM)
        data.setup("fit")
        loader = data.train_dataloader()
        batches = [*loader, *loader]
        steps = [*data.plan(0), *data.plan(1)]
        assert len(batches) == 2 * len(loader)
        assert indices_of(batches) == [index for step in steps for index in step.indices[0]]
        assert [tuple(b["images"].shape[2:]) for b in batches] == [step.size for step in steps]
        return signatures(batches)

    assert two_epochs(0) == two_epochs(2) == two_epochs(None)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_is_kept_is_never_overwritten_by_a_later_one(manifest, workers):
    data = ImageTextDataModule(manifest, buckets=512, batch_size=2, num_workers=workers)
    data.setup("fit")
    batches = enumerate(data.train_dataloader())
    kept = [(b["images"][1].numpy(), b["images"][1].clone()) for n, b in batches if n % 3 == 0]
    assert len(kept) == 9
    assert all(np.array_equal(view, copy) for view, copy in kept)


def test_two_passes_over_one_loader_do_not_disturb_each_other(manifest):
    data = ImageTextDataModule(manifest, manifest, batch_size=4, num_workers=1, buckets=8)
    data.setup("fit")
    loader, seen = data.val_dataloader(), []
    for batch in loader:
        seen += batch["indices"].tolist()
        next(iter(loader))
    assert seen == list(range(50))


def test_loading_leaves_torchs_generator_alone(manifest):
    before = torch.get_rng_state()
    epoch(ImageTextDataModule(manifest, num_workers=1, **RANDOM))
    assert torch.equal(before, torch.get_rng_state())
