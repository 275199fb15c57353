"""`decode="scaled"`: nearly the same pixels, in exactly the same place."""

import statistics

import numpy as np
import pytest
import torch
from PIL import Image

from datamodules import DataError, ImageTextDataModule, PackedDataModule
from helpers import config, encoded, epoch, noise, psnr, records, solid, write_jsonl
from test_images import one_image, plain_recipe


def waves(size):
    """Smooth, so that only a shift can make much of a difference."""
    down, across = np.mgrid[: size[0], : size[1]] / max(size) * 40
    channels = [np.sin(down), np.sin(across), np.sin(down + across)]
    return Image.fromarray((np.stack(channels, -1) * 60 + 128).astype(np.uint8))


def both(folder, content, **options):
    data = (one_image(folder, content, decode=how, **options) for how in ("full", "scaled"))
    return [epoch(own)[0] for own in data]


@pytest.mark.parametrize("buckets", ["mar_256", 128])
def test_real_photos_are_close_to_pillows(shared, tmp_path, buckets):
    paths = sorted((shared / "photos").glob("*.jpg"))
    rows = [{"img_path": str(path), "prompt": ""} for path in paths]
    manifest = write_jsonl(tmp_path / "set.jsonl", rows)
    found = records(
        ImageTextDataModule(manifest, buckets=buckets, decode="scaled", color_profile="ignore")
    ).values()
    scores = [
        psnr(row["images"], plain_recipe(path, tuple(row["images"].shape[1:])))
        for path, row in zip(paths, found, strict=True)
    ]
    assert 44 <= statistics.median(scores) < 60 and min(scores) >= 36


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("size", [(201, 303), (401, 609), (1001, 777)])
def test_a_size_that_does_not_divide_shifts_nothing(tmp_path, size, turn):
    exif = Image.Exif()
    exif[0x0112] = turn
    content = encoded(waves(size), "JPEG", quality=98, subsampling=0, exif=exif)
    full, scaled = both(tmp_path, content, buckets=[(48, 64)], crop="random", hflip=0.5, seed=turn)
    assert 47 < psnr(full["images"], scaled["images"]) < 90
    for key in ("original_sizes", "crop_offsets"):
        assert torch.equal(full[key], scaled[key])


@pytest.mark.parametrize(
    ("mode", "size", "options"),
    [("L", (300, 203), {}), ("CMYK", (300, 203), {}), ("RGB", (99, 2001), {"progressive": True})],
)
def test_other_kinds_of_jpeg(tmp_path, mode, size, options):
    content = encoded(waves(size).convert(mode), "JPEG", quality=98, **options)
    full, scaled = both(tmp_path, content, buckets=32)
    assert 44 < psnr(full["images"], scaled["images"]) < 90


@pytest.mark.parametrize(("kind", "side"), [("PNG", 200), ("JPEG", 47)])
def test_what_it_does_not_apply_to_is_unchanged(tmp_path, kind, side):
    full, scaled = both(tmp_path, encoded(noise(0, (side, side)), kind))
    assert torch.equal(full["images"], scaled["images"])


def test_a_cut_jpeg_is_still_a_bad_record(tmp_path):
    content = encoded(noise(0, (200, 200)), "JPEG")
    with pytest.raises(DataError, match="damaged image"):
        epoch(one_image(tmp_path, content[:5000] + content[-2:], decode="scaled"))


def test_a_condition_stays_aligned(tmp_path):
    waves((601, 803)).save("depth.png")
    options = {"extra_images": {"depth": "depth"}, "row": {"depth": "depth.png"}, "buckets": 64}
    _, batch = both(tmp_path, encoded(waves((601, 803)), "JPEG", quality=98), **options)
    assert psnr(batch["images"], batch["images_depth"]) > 42


def test_a_store_is_made_again_where_it_makes_a_difference(tmp_path, t2i):
    noise(0, (200, 200)).save("x.jpg")
    solid("red").save("y.png")
    manifest = write_jsonl(
        tmp_path / "set.jsonl", [{"image": n, "text": ""} for n in ("x.jpg", "y.png")]
    )
    for how in ("full", "scaled"):
        source = config(train=manifest, buckets=16, decode=how)
        if how == "scaled":
            status, output = t2i("check", "store")
            assert (status, "x.jpg" in output, "y.png: it or" in output) == (1, True, False)
        assert t2i("pack", "--data", source, "--out", "store")[0] == 0
        live = records(ImageTextDataModule(manifest, buckets=16, decode=how))
        assert torch.equal(records(PackedDataModule("store"))[0]["images"], live[0]["images"])
