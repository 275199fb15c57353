"""The same records give the same batches in every layout that can hold them."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from datamodules import DataError, ImageTextDataModule
from datamodules.io.files import text
from datamodules.sources.index import sizes
from datamodules.sources.layouts import registry
from datamodules.sources.layouts.registry import Layout
from datamodules.sources.tables.rows import rows_of_dicts
from helpers import encoded, epoch, noise, signatures, write_jsonl
from test_columns import LAYOUTS as TABLES
from test_discovery import prompts, tree

IMAGES = {f"{n:02}.png": encoded(noise(n, (8 + n, 12))) for n in range(8)}


def beside_images(rows):
    return IMAGES | {row["image"].replace("png", "json"): json.dumps(row) for row in rows}


LAYOUTS = {name: write for name, write in TABLES.items() if name not in ("tar", "folder")} | {
    "tar": lambda rows: tree({"0.tar": beside_images(rows)}),
    "folder": lambda rows: tree(beside_images(rows)),
    "keyed": lambda rows: tree(
        IMAGES
        | {"c.json": {row["image"]: {k: row[k] for k in row if k != "image"} for row in rows}}
    ),
}


@pytest.fixture(autouse=True)
def images(isolated):
    tree(IMAGES, ".")


def table(caption="prompt", **cells):
    rows = [{"image": name, caption: f"one {name[:2]}\ntwo", "safe": True} for name in IMAGES]
    return [row | {"score": n / 2} | cells for n, row in enumerate(rows)]


def batches(data, **options):
    chance = {"crop": "random", "hflip": 0.5, "null_text_ratio": 0.2, "num_workers": 0}
    return signatures(
        epoch(ImageTextDataModule(data, buckets=8, batch_size=2, **chance, **options))
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("caption", ["prompt", "Description", "txt"])
def test_batches_do_not_depend_on_the_layout(layout, caption):
    options = {"extra_columns": ["score"], "filters": [["score", ">", 0.5]]}
    options |= {"caption_lines": "alternatives"}
    expected = batches(write_jsonl(Path("plain.jsonl"), table()), **options)
    assert batches(LAYOUTS[layout](table(caption)), **options) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_captions_are_refused_alike_and_each_is_offered(layout):
    data = LAYOUTS[layout](table("caption", text="other"))
    with pytest.raises(
        DataError, match=r'(?i)"caption"\} \(such as .one 00.*"text"\} \(such as .other'
    ):
        prompts(data)
    assert prompts(data, columns={"prompt": "text"}) == ["other"] * 8


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [
        {"columns": {"prompt": "absent"}},
        {"columns": {"width": "absent"}},
        {"columns": {"ref_img_path": "absent"}},
        {"extra_images": {"x": "absent"}},
        {"extra_columns": ["absent"]},
    ],
    ids=str,
)
def test_a_column_that_is_named_and_absent_is_an_error(layout, options):
    with pytest.raises(DataError, match="absent"):
        prompts(LAYOUTS[layout](table()), **options)


@pytest.mark.parametrize("layout", ["csv", "jsonl", "parquet", "list"])
def test_a_spreadsheets_null_is_no_size(layout):
    assert len(prompts(LAYOUTS[layout](table(width="#N/A", height="null")))) == 8


def test_a_caption_file_beats_a_text_file_in_folders_and_shards():
    files = {"a.png": IMAGES["00.png"], "a.txt": "tags", "a.caption": "words"}
    assert prompts(tree(files)) == prompts(tree({"0.tar": files}, "shards")) == ["words"]


def test_options_that_nothing_takes_are_refused():
    path = write_jsonl(Path("m.jsonl"), table())
    for data, options, message in [
        (path, {"layout": "classes"}, "is for folders of images"),
        (path, {"columns": {"label_0": "score"}}, "no such field"),
        (tree(beside_images(table())), {"image_root": "."}, "is a folder of images"),
    ]:
        with pytest.raises(DataError, match=message):
            prompts(data, **options)


@pytest.mark.parametrize(
    "odd", [{"width": "12"}, {"prompt": ["a"]}, {"prompt": None}, {"new": {"a": [1]}}, {"n": 0.5}]
)
def test_an_odd_line_costs_python_only_that_line(odd):
    rows = [
        {"image": "00.png", "prompt": str(n), "width": 12, "height": 8, "n": n} for n in range(900)
    ]
    rows[300] |= odd
    rows[600] |= odd
    path = write_jsonl(Path("m.jsonl"), rows)
    with patch.object(text, "_JSON", wraps=text._JSON) as parser:
        source = ImageTextDataModule(path).open_dataset().first_split.source
    assert parser.decode.call_count < 20
    expected = [[row["prompt"] or ""] if row["prompt"] != ["a"] else ["a"] for row in rows]
    assert list(map(source.captions, range(900))) == expected


def test_other_columns_read_no_header_again():
    path = write_jsonl(Path("m.jsonl"), table())
    ImageTextDataModule(path, batch_size=1).setup("fit")
    with patch.object(sizes, "size_if_readable", None):
        options = {"filters": [["score", ">", 1]], "prompt_columns": {"score": 1}}
        ImageTextDataModule(path, batch_size=1, **options).setup("fit")


def test_a_layout_is_one_function_and_one_line(monkeypatch):
    def read(path, context):
        pairs = (line.split(" => ") for line in path.read().decode().splitlines())
        rows = ({"image": image, "caption": caption} for image, caption in pairs)
        return rows_of_dicts(enumerate(rows, 1), context)

    arrows = Layout("arrows", lambda file: file.suffix == ".arrows", read, ".arrows")
    monkeypatch.setattr(registry, "LAYOUTS", [arrows, *registry.LAYOUTS])
    Path("m.arrows").write_text("00.png => a\n01.png => b")
    assert prompts("m.arrows", filters=[["source_row", "==", 1]]) == ["b"]


def keys(data, **options):
    return ImageTextDataModule(data, buckets=8, **options).open_dataset().first_split.source.keys()


def test_keys_come_from_the_record_alone():
    expected = keys(write_jsonl(Path("m.jsonl"), table()))
    assert len(set(expected)) == 8
    Path("sub").mkdir()
    for start in ("./", "../", "../sub/../", f"{Path.cwd()}/"):
        rows = [row | {"image": start + row["image"], "prompt": "new"} for row in table()[:1:-1]]
        path = write_jsonl(Path("m.jsonl" if start == "./" else "sub/m.jsonl"), rows)
        assert np.array_equal(keys(path), expected[:1:-1])
    assert np.array_equal(keys(tree(beside_images(table()))), expected)

    embedded = [row | {"image": IMAGES[row["image"]]} for row in table()]
    assert np.array_equal(keys(TABLES["parquet"](embedded))[::-1], keys(embedded[::-1]))
