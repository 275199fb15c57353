"""What `t2i check` tells of a data set, and its page."""

import base64
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from transformers import ByT5Tokenizer

from datamodules import ImageTextDataModule
from helpers import config, encoded, noise, records, solid, write_jsonl
from test_discovery import captioned, rows, tree


def photo(seed, size=(192, 256)):
    return noise(seed, (6, 8)).resize(size[::-1], Image.Resampling.BICUBIC)


def checked(t2i, *args):
    return json.loads(t2i("check", *args, "--json", "--data.num_workers=0")[1])


def groups(report):
    return sorted([Path(copy["file"]).name for copy in group] for group in report["duplicates"])


def test_every_split_that_is_there_is_checked(t2i):
    for split, content in (("train2017", encoded(photo(0))), ("val2017", b"cut")):
        coco = {
            "images": [{"id": 1, "file_name": "1.jpg"}],
            "annotations": [{"image_id": 1, "caption": "c"}],
        }
        tree({f"annotations/captions_{split}.json": coco, f"{split}/1.jpg": content}, "coco")
    report = checked(t2i, "coco")
    assert "captions_val2017" in report["splits"]["val"]["source"]
    assert [(p["kind"], p["split"]) for p in report["problems"]] == [("damaged", "val")]

    tree({f"data/{name}-00000-of-00001.parquet": rows(name) for name in ("train", "ood", "test")})
    assert list(checked(t2i, "set")["splits"]) == ["train", "ood", "test"]
    assert list(checked(t2i, "set", "--data.val=set")["splits"]) == ["train", "val", "ood"]
    assert list(checked(t2i, tree(captioned("test/a"), "only"))["splits"]) == ["test"]
    report = checked(t2i, tree([*captioned("train/a"), "test/b.png"], "bare"))
    assert "split not checked" in [problem["kind"] for problem in report["problems"]]


def test_what_is_left_out_is_a_warning_with_names(t2i):
    tree({"a.png": encoded(photo(0)), "a.txt": None, "b.png": None})
    assert "1 without a caption: b.png" in t2i("check", "set")[1]
    report = checked(t2i, "set")
    assert report["splits"]["train"]["left_out_examples"] == {"without a caption": ["b.png"]}
    assert report["warnings"] == 1


def test_the_images_of_another_splits_manifest_are_no_cause_for_a_warning(t2i):
    for n, name in enumerate(("train", "test")):
        tree({f"i/{n}.png": encoded(photo(n)), f"{name}.csv": f"image,text\ni/{n}.png,t\n"})
    assert checked(t2i, "set")["problems"] == []


def test_percentiles(t2i):
    texts = {n: "é " * n for n in range(1, 22)}
    tree({f"{n}.png": encoded(noise(n, (20, 10 * n))) for n in texts})
    tree({f"{n}.txt": text for n, text in texts.items()})
    table = checked(t2i, "set", "--data.tokenizer=byt5", "--data.max_length=9")["splits"]["train"][
        "percentiles"
    ]
    ranks = [1, 2, 6, 11, 16, 20, 21]
    assert list(table["width"].values()) == [10 * n for n in ranks]
    assert list(table["aspect ratio"].values()) == [n / 2 for n in ranks]
    tokens = [len(ByT5Tokenizer()(texts[n].strip())["input_ids"]) for n in ranks]
    assert list(table["prompt tokens"].values()) == tokens
    assert re.search(r"prompt words +1 +2 +6 +11", t2i("check", "set")[1])


def test_blank_images_and_duplicates_are_found_and_can_be_excluded(t2i):
    dotted = solid("white", (192, 256))
    dotted.paste("black", (0, 0, 12, 12))
    images = {
        "train/2_x/a": photo(0),
        "train/a_small": photo(0, (96, 128)),
        "train/a_square": photo(0, (128, 128)),
        "train/b": photo(1),
        "train/white": solid("white"),
        "train/white_too": solid("white"),
        "train/dotted": dotted,
        "train/noise": noise(0, (256, 256)),
        "train/other_noise": noise(1, (256, 256)),
        "val/b_again": photo(1, (150, 200)),
        "val/c": photo(2),
    }
    tree({f"{name}.jpg": encoded(image, "JPEG", quality=60) for name, image in images.items()})
    root = tree([f"{name}.txt" for name in images])
    report = checked(t2i, root, "--data.buckets=16")
    assert groups(report) == [["a.jpg", "a_square.jpg", "a_small.jpg"], ["b_again.jpg", "b.jpg"]]
    assert sorted((p["kind"], Path(p["file"]).stem) for p in report["problems"]) == [
        ("blank", "white"),
        ("blank", "white_too"),
        ("duplicate", "a_small"),
        ("duplicate", "a_square"),
        ("in train and val", "b_again"),
    ]
    t2i("check", root, "--write-exclude", "x.txt", "--exclude-also", "blank", "duplicates")
    kept = {row["prompts"] for row in records(ImageTextDataModule(root, exclude="x.txt")).values()}
    assert kept == {"train/2_x/a", "train/dotted", "train/noise", "train/other_noise"}
    assert checked(t2i, root, "--data.buckets=16", "--data.exclude=x.txt")["warnings"] == 0


def test_an_image_may_be_in_many_pairs_but_a_pair_only_once(t2i):
    pairs = [(0, 1), (0, 2), (1, 2), (0, 1)]
    table = [
        {"chosen": encoded(photo(a)), "rejected": encoded(photo(b)), "prompt": "p"}
        for a, b in pairs
    ]
    report = checked(t2i, tree({"p.parquet": table}))
    assert [(p["kind"], p["record"]) for p in report["problems"]] == [("duplicate", 3)]


def test_real_photos_raise_no_false_alarm_and_their_copies_are_found(t2i, shared, tmp_path):
    files = sorted([*shared.glob("photos/*.jpg"), *shared.glob("coco/train2017/*.jpg")])
    copies = []
    for n, file in enumerate(files[::3]):
        image = Image.open(file).convert("RGB")
        image.thumbnail([(2000, 2000), (400, 400), (128, 128)][n % 3])
        copies.append(tmp_path / f"copy of {file.stem}.{['jpg', 'webp'][n % 2]}")
        image.save(copies[-1], quality=35)
    path = write_jsonl(
        tmp_path / "m.jsonl", [{"image": str(f), "text": "t"} for f in files + copies]
    )
    report = checked(t2i, path)
    assert groups(report) == sorted(
        [f.name, c.name] for f, c in zip(files[::3], copies, strict=True)
    )
    assert "blank" not in {problem["kind"] for problem in report["problems"]}


def test_a_store_passes_without_the_record_that_could_not_be_packed(t2i):
    jpeg = encoded(photo(0), "JPEG")
    tree(captioned("a", "b") | {"cut.jpg": jpeg[: len(jpeg) // 2], "cut.txt": None})
    assert t2i("pack", "--data", "set", "--data.buckets=8", "--out", "store")[0] == 0
    for _ in ("with its note of what it left out", "as the first release wrote it"):
        status, output = t2i("check", "store")
        assert (status, "pack` command again" in output) == (0, False)
        assert re.search(r"Left out of the store.*cut\.jpg: damaged", output)
        info = json.loads(Path("store/store.json").read_text())
        info["recipe"].pop("left_out", None)
        Path("store/store.json").write_text(json.dumps(info))
    tree({"cut.jpg": jpeg})
    assert "cut.jpg: it is not in the store" in t2i("check", "store")[1]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data if self.lasttag not in ("style", "title") else ""

    def pictures(self, name):
        own = (own["src"] for tag, own in self.tags if tag == "img" and own["alt"].endswith(name))
        return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in own]


def test_the_page_stands_alone_keeps_text_as_text_and_draws_the_crop(t2i):
    name, caption = '"><img src=x onerror=alert(1)>{{7*7}}', "</q><script>alert(1)</script> 猫"
    tree({f"{name}.png": encoded(solid("white", (32, 128))), f"{name}.txt": caption})
    tree({"cut.png": b"", "cut.txt": None})
    assert t2i("check", "set", "--data.buckets=32", "--report", "r.html")[0] == 1
    page = Page("r.html")
    assert page.text.strip().startswith("There are errors")
    assert name in page.text and caption in page.text
    for tag, attributes in page.tags:
        assert tag not in ("script", "link", "iframe") and "onerror" not in attributes
        assert attributes.get("src", attributes.get("href", "#")).startswith(
            ("data:image/jpeg", "#")
        )
    *_, crop = page.pictures(f"{name}.png")
    row = np.array(crop.convert("L"))[crop.height // 2]
    assert crop.size == (224, 56)
    assert np.flatnonzero(row > 170)[[0, -1]] == pytest.approx([84, 139], abs=2)

    assert t2i("check", "set", "--report", "r.html")[1].count("Wrote r.html") == 1
    assert "would be lost" in t2i("check", "set", "--report", "set/cut.txt")[1]


def test_the_page_does_not_grow_with_the_data(t2i, tmp_path):
    sizes = []
    for count in (40, 400):
        images = (encoded(photo(n // 2, (8, 64))) for n in range(count))
        tree({"m.parquet": [{"image": image, "text": "long " * 9000} for image in images]})
        t2i("check", "set", "--data.buckets=32", "--report", "r.html")
        sizes.append(Path("r.html").stat().st_size)
    assert sizes[1] < 1.1 * sizes[0] < 400_000


@pytest.mark.parametrize("name", ["packed", "mscoco_features", "mixed", "dpo"])
def test_any_kind_of_data_has_a_page(t2i, with_demo, name):
    assert t2i("check", "--data", name, "--data.num_workers=0", "--report", "r.html")[0] == 0
    assert "Prompt lengths" in Page("r.html").text or name == "mscoco_features"


def test_real_data_in_the_demos_buckets_gets_a_warning(t2i, with_demo, manifest):
    def is_warned(*args):
        status, output = t2i("train", *args, "--trainer.max_steps=1", "--data.num_workers=0")
        assert status == 0, output
        return "demo's buckets" in output

    assert is_warned("--data.train", manifest)
    assert not is_warned("--data.train", manifest, "--data.buckets=32")
    assert not is_warned("--data", config(train=manifest, buckets=32, tokenizer="byt5"))
    assert not is_warned()


def test_help_leads_with_what_people_need(t2i):
    lines = t2i("train", "--help")[1].splitlines()
    assert len(lines) < 60
    assert all(name in "".join(lines[:12]) for name in ("--data.buckets", "--data.batch_size"))
    assert "--trainer.gradient_clip_val" in t2i("train", "--help-all")[1]
    assert "--data.color_profile" in t2i("train", "--data.help", "datamodules.ImageTextDataModule")[
        1
    ].replace("init_args.", "")
