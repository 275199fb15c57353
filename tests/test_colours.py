"""Depths, colour profiles and the less common formats."""

import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pillow_jxl  # noqa: F401
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from datamodules import DataError, ImageTextDataModule, PackedDataModule
from helpers import config, encoded, noise, opened_image, psnr, records, solid, write_jsonl


def manifest_of(*contents):
    for n, content in enumerate(contents):
        Path(f"{n}.img").write_bytes(content)
    return write_jsonl(
        Path("m.jsonl"), [{"image": f"{n}.img", "text": "t"} for n in range(len(contents))]
    )


def pixels(content, buckets, **options):
    (row,) = records(ImageTextDataModule(manifest_of(content), buckets=buckets, **options)).values()
    return row["images"].permute(1, 2, 0).numpy()


def tiff(data, bits, kind=1, black_is_zero=True):
    """16 x 16 and grey. `kind` is 1 for unsigned, 2 for signed and 3 for floats."""
    tags = {256: 16, 257: 16, 258: bits, 259: 1, 262: int(black_is_zero), 273: 122, 278: 16}
    tags |= {279: len(data), 339: kind}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data


def filled(value, dtype):
    return np.full(256, value, dtype).tobytes()


@pytest.mark.parametrize(
    ("content", "level"),
    [
        (tiff(filled(0.25, "<f4"), 32, 3), 64),
        (tiff(b"\x40\x04\x00" * 128, 12), 64),
        (tiff(filled(1 << 14, "<u2"), 16), 64),
        (tiff(filled(1 << 14, "<u2"), 16, black_is_zero=False), 191),
        (tiff(filled(1 << 13, "<i2"), 16, 2), 64),
        (tiff(filled(3 << 30, "<u4"), 32), 192),
        (tiff(filled(1 << 29, "<i4"), 32, 2), 64),
        (encoded(Image.new("I", (16, 16), 1 << 14), "TIFF"), 64),
        (encoded(Image.new("I;16", (16, 16), 7), transparency=7), 255),
        (b"P5 16 16 1023\n" + filled(256, ">u2"), 64),
    ],
    ids=range(10),
)
def test_pixels_are_scaled_by_their_declared_depth(content, level):
    assert np.unique(pixels(content, 8)).tolist() == [level]


@pytest.mark.parametrize("value", [1.5, -0.1, np.nan])
def test_floats_outside_their_range_are_a_bad_record(value):
    with pytest.raises(DataError, match="not 0 to 1"):
        pixels(tiff(filled(value, "<f4"), 32, 3), 8)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


LONG = zlib.compress(b"workflow " * 500_000)


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    "kind", [(b"zTXt", b"k\0\0"), (b"iTXt", b"k\0\1\0\0\0"), (b"iCCP", b"k\0\0")]
)
def test_a_png_may_hold_megabytes_of_text(kind, at, caplog):
    image, limit = noise(0, (8, 16)), PngImagePlugin.MAX_TEXT_CHUNK
    plain = encoded(image)
    content = plain[:at] + chunk(kind[0], kind[1] + LONG) + plain[at:]
    assert np.array_equal(pixels(content, [(8, 16), (16, 8)]), image)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK
    with pytest.raises(ValueError, match="too large"):
        Image.open(io.BytesIO(content)).load()


def profile(primaries):
    """ICC version 2, with a gamma of 2.2. The primaries are XYZ under D50."""

    def xyz(values):
        return b"XYZ " + bytes(4) + struct.pack(">3i", *(round(v * 65536) for v in values))

    tags = dict(zip((b"rXYZ", b"gXYZ", b"bXYZ"), map(xyz, primaries), strict=True))
    tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), b"curv" + struct.pack(">IIHH", 0, 1, 563, 0))
    tags[b"wtpt"] = white = xyz((0.9642, 1, 0.8249))
    table, body = struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(data))
        body += data
    size = struct.pack(">I", 128 + len(table) + len(body))
    header = (
        size + bytes(4) + b"\2\x10\0\0mntrRGB XYZ " + bytes(12) + b"acsp" + bytes(28) + white[8:]
    )
    return header.ljust(128, b"\0") + table + body


ADOBE = profile([(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)])
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
LEAF = (100, 180, 90)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_a_colour_profile_is_applied_unless_it_is_to_be_ignored(kind):
    content = encoded(
        solid(LEAF), kind, icc_profile=ADOBE, **{"quality": 100} if kind != "TIFF" else {}
    )
    assert pixels(content, 8, color_profile="ignore")[0, 0].tolist() == pytest.approx(LEAF, abs=2)
    # By the matrices of Adobe RGB and sRGB, red falls below 0 and the others are 181 and 83.
    assert pixels(content, 8)[0, 0].tolist() == pytest.approx((0, 181, 83), abs=2)


def test_profiles_keep_transparency_and_an_unfit_one_is_ignored():
    clear = encoded(Image.new("RGBA", (8, 8), (*LEAF, 0)), icc_profile=ADOBE)
    assert pixels(clear, 8, color_profile="srgb", background=LEAF)[0, 0].tolist() == list(LEAF)
    for content in (ADOBE, b"junk"):
        grey = encoded(Image.new("L", (8, 8), 90), icc_profile=content)
        assert pixels(grey, 8, color_profile="srgb")[0, 0].tolist() == [90] * 3


def test_check_warns_of_wide_profiles_and_a_store_follows_the_option(t2i):
    path = manifest_of(*(encoded(solid(LEAF), icc_profile=own) for own in (SRGB, ADOBE, None)))

    def warned(*flags):
        problems = json.loads(t2i("check", path, "--json", *flags)[1])["problems"]
        return [p["record"] for p in problems if p["kind"] == "colour profile"]

    assert (warned("--data.color_profile=ignore"), warned()) == ([1], [])
    t2i("pack", "--data", config(train=path, buckets=8, color_profile="ignore"), "--out", "store")
    config(train=path, buckets=8)
    assert "1.img: it or its caption has changed" in t2i("check", "store")[1]
    t2i("pack", "--data", "data.yaml", "--out", "store")
    reds = [int(row["images"][0, 0, 0]) for row in records(PackedDataModule("store")).values()]
    assert reds == pytest.approx([100, 0, 100], abs=2)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("kind", ["HEIC", "JXL", "JXL from JPEG"])
def test_heic_and_jpeg_xl_come_upright(kind, orientation):
    image = noise(0, (2, 4)).resize((64, 32), Image.Resampling.BICUBIC)
    image.getexif()[0x0112] = orientation
    jpeg = encoded(image, "JPEG", quality=100, subsampling=0, exif=image.getexif())
    if kind == "HEIC":
        image.info["exif"] = image.getexif().tobytes()
        pillow_heif.register_heif_opener()
        content = encoded(image, "HEIF", quality=-1, chroma=444)
    elif kind == "JXL":
        content = encoded(image, "JXL", lossless=True, exif=image.getexif().tobytes())
    else:
        Path("x.jpg").write_bytes(jpeg)
        content = encoded(Image.open("x.jpg"), "JXL", lossless_jpeg=True)
    assert (
        psnr(pixels(content, [(32, 64), (64, 32)]), np.array(ImageOps.exif_transpose(image))) > 35
    )
    with pytest.raises(DataError, match="over the limit"):
        pixels(content, 8, limits={"pixels": 2000})
    with pytest.raises(DataError, match="damaged"):
        pixels(content[: len(content) * 2 // 3], 8)


def test_a_huge_jpeg_xl_is_refused_by_its_header():
    side = 3 | (99_999 << 2)  # in 30 bits
    header = (side << 1 | 1 << 33).to_bytes(8, "little")  # the height, then "square"
    with pytest.raises(DataError, match="100000x100000 pixels"):
        pixels(b"\xff\x0a" + header + bytes(50), 8)


@pytest.mark.parametrize("options", [{}, {"hflip": 1.0, "decode": "scaled"}])
def test_a_real_cmyk_photo_has_the_colours_of_its_profile(shared, t2i, options):
    photos = {path: opened_image(path) for path in (shared / "photos").glob("*.jpg")}
    path, photo = next(own for own in photos.items() if own[1].mode == "CMYK")
    profile = io.BytesIO(photo.info["icc_profile"])
    expected = ImageCms.profileToProfile(
        photo, profile, ImageCms.createProfile("sRGB"), outputMode="RGB"
    )
    expected = np.array(expected.resize((256, 171), Image.Resampling.BICUBIC))[:170]
    manifest = write_jsonl(Path("m.jsonl"), [{"image": str(path), "text": ""}])
    data = ImageTextDataModule(
        manifest, buckets=[expected.shape[:2]], batch_size=1, num_workers=0, **options
    )
    found = next(iter(data.train_dataloader()))["images"][0].permute(1, 2, 0)
    assert psnr(found.flip(1) if options else found, expected) > 38  # without the profile, it is 25
    assert (
        t2i("check", manifest)[0]
        == t2i("preview", "--data", manifest, "--data.batch_size=1")[0]
        == 0
    )
