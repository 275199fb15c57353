"""Folders as people have them: what is read, what is left out, and advice that works."""

import ast
import io
import json
import logging
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, ImageTextDataModule
from datamodules.imaging import formats
from helpers import encoded, epoch, records, solid

RED, BLACK = encoded(solid((200, 0, 0))), encoded(solid("black"))


def tree(files, root="set"):
    """From {name: content}, or names. An image is red unless it has content, and text its name."""
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files)).items():
        if content is None:
            content = RED if name.endswith((".png", ".jpg")) else name.rpartition(".")[0]
        if isinstance(content, dict | list):
            content = as_file(name, content)
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(Path(root).absolute())


def as_file(name, content):
    file = io.BytesIO()
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(content), file)
    elif name.endswith(".tar"):
        with tarfile.open(fileobj=file, mode="w") as shard:
            for member, data in content.items():
                info, data = tarfile.TarInfo(member), data.encode() if type(data) is str else data
                info.size = len(data)
                shard.addfile(info, io.BytesIO(data))
    elif name.endswith(".jsonl"):
        return "".join(json.dumps(row) + "\n" for row in content)
    return file.getvalue() or json.dumps(content)


def captioned(*stems):
    return {f"{stem}.{kind}": None for stem in stems for kind in ("png", "txt")}


def rows(*texts):
    return [{"image": RED, "text": text} for text in texts]


def loaded(train=None, **options):
    """Each record, as often as an epoch has it."""
    rows = records(data := ImageTextDataModule(train, buckets=8, batch_size=1, **options))
    is_repeated = (split := data.open_dataset().splits.train.get(0)) and split.records.repeats
    indices = sorted(step.indices.item() for step in data.plan()) if is_repeated else rows
    return [rows[index] for index in indices if index in rows]


def prompts(train=None, **options):
    return [row["prompts"] for row in loaded(train, **options)]


FILL = [{"source": f"source/{n}.png", "target": f"target/{n}.png", "prompt": f"{n}"} for n in "01"]
CONTROLNET = {"prompt.json": as_file(".jsonl", FILL)}
CONTROLNET |= {row[k]: image for row in FILL for k, image in (("source", BLACK), ("target", RED))}
MUGS = {"set1/a.png": None, "set1/b.png": None}
FAILED = [{"caption": "b", "status": "failed_to_download", "jpg": None}]
READ = {
    "ControlNet": (CONTROLNET, ["0", "1"], 'extra_images={"source": "source"}'),
    "JSON beside images": (
        MUGS | {"set1/a.json": {"caption": "A"}, "set1/b.png.json": {"Prompt": ["B"]}},
        ["A", "B"],
        "",
    ),
    "JSON where there is no text": (
        MUGS | {"set1/a.json": {"text": "no"}, "set1/a.TXT": "A", "set1/b.json": {"text": "B"}},
        ["A", "B"],
        "",
    ),
    "keyed by path": (
        MUGS | {"meta.json": {"set1/a": {"caption": "A"}, "set1/b.png": {"caption": "B"}}},
        ["A", "B"],
        "",
    ),
    "keyed by name": (MUGS | {"c.json": {"a.png": "A", "gone": "G"}}, ["A"], "no image here: gone"),
    "keyed on another machine": (
        MUGS | {"c.json": {"D:\\pics\\set1\\a.png": "A", "/home/x/set1/b": ["B"]}},
        ["A", "B"],
        "",
    ),
    "keyed above the splits": (
        {
            "train/x/a.png": None,
            "test/x/a.png": None,
            "c.json": {"test/x/a": "T", "train/x/a": "A"},
        },
        ["A"],
        "1 of the test split: test/x/a.png",
    ),
    "masks": (
        captioned("3_zog/a") | {"3_zog/a-masklabel.png": BLACK},
        ["3_zog/a"] * 3,
        '"pattern": "{stem}-masklabel.png", "kind": "mask"',
    ),
    "a folder of masks in kohya's": (
        ["2_zog/a.png", "2_zog/masks/a.png"],
        ["zog"] * 2,
        '"pattern": "masks/{stem}.png"',
    ),
    "depth maps in classes": (["cat/a.png", "cat/a_depth.png"], ["cat"], "cat/a_depth.png"),
    "a mask with a caption": (captioned("a", "a_mask"), ["a", "a_mask"], ""),
    "repeats further down": (["img/2_cat/a.png", "reg/1_pet/b.png"], ["cat", "cat", "pet"], ""),
    "1,000 repeats": (
        ["1000_a/a.png", "5_b/b.png"],
        ["a"] * 1000 + ["b"] * 5,
        "such as 1000_a, 5_b repeat",
    ),
    "a year": (captioned("2024_holiday/a", "2_b/b"), ["2024_holiday/a", "2_b/b", "2_b/b"], ""),
    "a date": (captioned("20240131_x/a", "2000_y/a"), ["2000_y/a", "20240131_x/a"], ""),
    "img2dataset's files": (
        captioned("00000/0") | {"00000.parquet": [{"url": "u"}], "00000_stats.json": {"n": 1}},
        ["00000/0"],
        "",
    ),
    "img2dataset's Parquet": (
        {"00000.parquet": [*FAILED, {"caption": "a", "status": "success", "jpg": RED}]},
        ["a"],
        "1 whose download failed: row 0 of 00000.parquet",
    ),
    "dots in a shard": (
        {"0.tar": {"v2.0.jpg": RED, "v2.0.txt": "A", "v2.1.jpg": RED, "v2.1.json": '{"text":"B"}'}},
        ["A", "B"],
        "",
    ),
    "shards further down": ({"a/b/0.tar": {"0.jpg": RED, "0.jpg.txt": "A"}}, ["A"], ""),
    "no header": (MUGS | {"c.txt": "set1/a.png\tmug, red\n"}, ["mug, red"], "no record: set1/b"),
    "no header, with a title": (
        MUGS | {"c.csv": 'Mugs\n\n"A, a",set1/a.png\nB,set1/b.png\n'},
        ["A, a", "B"],
        "",
    ),
    "Flickr's tokens": ({"a.jpg": None, "t.txt": "a.jpg#0|A\na.jpg#1|B\n"}, ["A", "B"], ""),
    "a list of sources": (captioned("a") | {"s.txt": "a.png\tfrom Ann\n"}, ["a"], "read: s.txt"),
    "a split column": (
        {"m.parquet": [rows(s)[0] | {"Split": s} for s in ("train", "TEST", "restval", "dev")]},
        ["train", "restval"],
        "1 of the test split",
    ),
    "classes with splits in their names": (
        ["bullet_train/a.png", "cat/b.png", "test_tube/c.png"],
        ["bullet_train", "cat", "test_tube"],
        "",
    ),
    "splits below classes": (
        ["cat/train/a.png", "cat/test/b.png", "dog/train/c.png"],
        ["cat", "dog"],
        "cat/test/b.png",
    ),
    "classes in splits": (
        ["train/cat/a.png", "train/test/b.png", "val/cat/c.png", "unlabeled/cat/d.png"],
        ["cat", "test"],
        "1 outside the splits: unlabeled/cat/d.png",
    ),
    "a split in each shard": (
        {f"{n}.parquet": [rows(s)[0] | {"split": s}] for n, s in enumerate(["test", "train"])},
        ["train"],
        "1 of the test split",
    ),
    "words run together": (captioned("trainA/a", "testA/a", "valset/a"), ["trainA/a"], "valset/a"),
    "doubled splits": (["train/train/x/a.png", "test/test/x/b.png"], ["x"], "test/test/x/b.png"),
    "regularisation images": (["train/2_a/a.png", "reg/1_b/b.png"], [*"baa"], ""),
    "train among topics": (
        captioned("bus/a", "car/a", "train/a"),
        ["bus/a", "car/a", "train/a"],
        "",
    ),
    "two classes like splits": (
        ["test_tube/a.png", "train_car/b.png"],
        ["test_tube", "train_car"],
        "",
    ),
    "a class with notes": (["a/a.png", "a/a.xml", "test_tube/b.png"], ["a", "test_tube"], "a.xml"),
    "shards beside a split": (
        {name: {"0.jpg": RED, "0.txt": name} for name in ("0.tar", "test/0.tar")},
        ["0.tar"],
        "1 of the test split",
    ),
    **{
        f"a card with {line}": (
            {"README.md": f"---\nx: {'y' * 70000}\nconfigs:\n- {line}\n---"}
            | {f"{name}/0.parquet": rows(name) for name in ("raw", "v2")},
            ["v2"],
            "1 outside the splits: raw/0.parquet",
        )
        for line in ("data_dir: v2", "data_files: v2/*")
    },
    "one image called test": (captioned("a", "test"), ["a", "test"], ""),
    "kohya's 2_test": (["2_test/a.png"], ["test"] * 2, ""),
    "raw files": (captioned("a") | {"b.CR2": b"\0"}, ["a"], "1 files of other kinds: b.CR2"),
}


@pytest.mark.parametrize("case", READ)
def test_what_is_read_and_what_is_said(case, caplog):
    files, expected, said = READ[case]
    root = tree(files)
    for _ in ("fresh", "from the cache"):
        caplog.clear()
        with caplog.at_level(logging.INFO, "datamodules"):
            found = loaded(root)
        assert [row["prompts"] for row in found] == expected
        assert {row["images"][0, 0, 0].item() for row in found} == {200}
        (line,) = caplog.messages
        assert line.startswith(f"train: {len({row['indices'].item() for row in found})} records")
        assert said in line if said else "left out" not in line


@pytest.mark.parametrize("case", ["ControlNet", "masks", "a folder of masks in kohya's"])
def test_images_that_are_offered_can_be_loaded_as_it_says(case, caplog):
    loaded(root := tree(READ[case][0]))
    offer = ast.literal_eval(re.search(r"extra_images=(\{.*?[\"}]\})\.", caplog.text)[1])
    caplog.clear()
    assert all(f"images_{min(offer)}" in row for row in loaded(root, extra_images=offer))
    assert "left out" not in caplog.text


NAMES = st.tuples(
    st.sampled_from(["", "a/", "a/b/", "train/", "test/", "x/val/", "2_c/", "masks/"]),
    st.sampled_from(["p", "q", "p_mask", "r.1"]),
    st.sampled_from([".png", ".png", ".txt", ".mp4", ".psd"]),
).map("".join)


@given(st.sets(NAMES, min_size=1, max_size=12))
def test_every_image_is_used_or_counted_and_none_that_is_held_out(tmp_path_factory, names):
    contents = {name: b"\0" if name.endswith((".mp4", ".psd")) else None for name in names}
    root = tree(contents, tmp_path_factory.mktemp("any"))
    try:
        split = ImageTextDataModule(root, buckets=8).open_dataset().splits.train[0]
    except DataError:
        return
    used = {name.removeprefix(root + "/") for name in split.source.files()[0].to_pylist()}
    counts = split.source.account.counts
    images = sum(count for why, count in counts.items() if "files" not in why)
    assert len(used) + images == sum(name.endswith(".png") for name in names)
    assert not any(re.search("test/|val/", name) for name in used)


CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: [a.parquet, more/*]}
  - {split: test, path: b.parquet}
---
"""
SPLITS = {
    "folders": ["train/a.png", "valid/b.png", "testing/c.png"],
    "eval is test": ["training/a.png", "dev/b.png", "eval/c.png", "evaluation/d.png"],
    "numbered": ["train2017/a.png", "val2017/b.png", "unlabeled2017/c.png"],
    "words around": ["coco_train/a.png", "coco-val/b.png", "my test set/c.png"],
    "nested": ["images/train/a.png", "images/train/x/b.png", "images/test/c.png"],
    "below topics": ["cats/train/a.png", "dogs/train/b.png", "dogs/val/c.png"],
    "image names": ["train_0.png", "train_1.png", "test_0.png", "other.png"],
    "no splits": ["contest/a.png", "strain/b.png"],
    "files": ["my_train.parquet", "dev-1.parquet", "x.test.parquet", "extra.parquet"],
    "files in folders": ["train/0.parquet", "train/1.parquet", "test/train.parquet"],
    "sharded": [f"data/{n}-00000-of-00001.parquet" for n in ("train", "train_bad", "ood", "test")],
    "by the card": ["a.parquet", "b.parquet", "c.parquet", "more/test.parquet"],
}


@pytest.mark.parametrize("captions", ["metadata.jsonl", "beside"])
@pytest.mark.parametrize("case", SPLITS)
def test_splits_are_those_of_datasets(case, captions):
    names = SPLITS[case]
    files = {name: rows(name) if name.endswith(".parquet") else None for name in names}
    images = [name for name in names if name.endswith(".png")]
    root = tree(files | ({"README.md": CARD} if case == "by the card" else {}))
    reference = datasets.load_dataset_builder(root, cache_dir="hf").config.data_files
    if images and captions == "beside":
        tree({name.replace(".png", ".txt"): name for name in images})
    elif images:
        tree({"metadata.jsonl": [{"file_name": name, "text": name} for name in images]})
    for ours, theirs in (("train", "train"), ("val", "validation"), ("test", "test")):
        if theirs in reference:
            expected = sorted(path.removeprefix(root + "/") for path in reference[theirs])
            assert sorted(prompts(**{ours: root})) == expected


def test_held_out_rows_and_files_are_read_when_asked_for(caplog):
    root = tree(
        READ["a split column"][0] | {"x/train.parquet": rows("a"), "x/test.parquet": rows("b")}
    )
    assert len(prompts(f"{root}/m.parquet", filters=[["Split", "!=", "dev"]])) == 3
    assert prompts(f"{root}/x/*.parquet") == ["b", "a"]
    assert "takes in test.parquet" in caplog.text


# The first says nothing, as where people mark only what they hold out.
MARKS = {"a": {}, "b": {"Split": "test"}, "c": {"Split": "train"}, "d": {"Split": "valid"}}
IMAGES = {f"{name}.png": RED for name in MARKS}
MARKED_ROWS = [{"file_name": f"{name}.png", "text": name} | own for name, own in MARKS.items()]
NOTES = {f"{name}.json": json.dumps(own) for name, own in MARKS.items()}
TEXTS = {f"{name}.txt": name for name in MARKS}
MARKED = {
    "JSON Lines": IMAGES | {"m.jsonl": MARKED_ROWS},
    "a JSON array": IMAGES | {"m.json": MARKED_ROWS},
    "CSV": IMAGES
    | {"m.csv": "file_name,text,Split\na.png,a,\nb.png,b,test\nc.png,c,train\nd.png,d,valid\n"},
    "Parquet": IMAGES | {"m.parquet": [{"Split": None} | row for row in MARKED_ROWS]},
    "keyed": IMAGES | {"m.json": {name: {"caption": name} | own for name, own in MARKS.items()}},
    "JSON beside images": IMAGES | {f"{row['text']}.json": row for row in MARKED_ROWS},
    "JSON beside caption files": IMAGES | TEXTS | NOTES,
    "a shard": {"0.tar": IMAGES | TEXTS | NOTES},
    "classes": {f"{name[0]}/{name}": own for name, own in (IMAGES | NOTES).items()},
}


@pytest.mark.parametrize("case", MARKED)
def test_a_records_own_split_counts_in_every_layout(case, caplog):
    root, options = tree(MARKED[case]), {"layout": "classes"} if case == "classes" else {}
    with caplog.at_level(logging.INFO, "datamodules"):
        assert prompts(root, **options) == ["a", "c"]
    assert "1 of the test split" in caplog.text
    assert prompts(val=root, **options) == ["d"]
    assert prompts(test=root, **options) == ["b"]
    assert prompts(root, filters=[["split", "in", ["test", "train"]]], **options) == ["b", "c"]


def test_to_have_the_split_in_the_batch_is_not_to_ask_for_held_out_rows():
    found = loaded(tree(READ["a split column"][0]), extra_columns=["Split"])
    assert [row["Split"] for row in found] == ["train", "restval"]


def test_val_fraction_counts_only_the_records_that_it_divides():
    root = tree(MARKED["CSV"])
    assert len(loaded(root, val_fraction=1e-9)) == 1
    with pytest.raises(DataError, match="there are 2 records, in 2 groups"):
        loaded(root, val_fraction=1 - 1e-9)


@pytest.mark.parametrize("notes", ["{broken", '{"x": "' + "y" * 2**20 + '"}'], ids=len)
def test_json_that_no_caption_comes_from_need_not_be_sound(notes):
    files = {"a.png": RED, "a.txt": "a", "a.json": notes}
    assert prompts(tree(files)) == prompts(tree({"0.tar": files}, "shards")) == ["a"]


CLASSES = dict.fromkeys(["cat/a.png", "dog/b.png"])
# The files, what is named, and the prompts that each piece of advice leads to.
ADVICE = {
    "no captions": (["a.png"], "", [[""]]),
    "a generic name": (["images/a.png"], "", [[""], ["images"]]),
    "captions apart": (
        ["images/x/a.png", "images/y/a.png", "texts/x/a.txt", "texts/y/a.txt"],
        "",
        [["texts/x/a", "texts/y/a"], ["x", "y"]],
    ),
    "captions apart, in splits": (
        ["images/train/x/a.png", "images/test/x/a.png", "t/train/x/a.txt", "t/test/x/a.txt"],
        "",
        [["t/train/x/a"], ["x"]],
    ),
    "another extension": (CLASSES | {"cat/a.tags": "A"}, "", [["A"], ["cat", "dog"]]),
    "another field": (
        CLASSES | {"cat/a.json": {"id": "7", "alt": "A a"}},
        "",
        [["7"], ["A a"], ["cat", "dog"]],
    ),
    "another keyed field": (CLASSES | {"m.json": {"a": {"tags": "A"}}}, "", [["A"], ["", ""]]),
    "several keyed files": (
        CLASSES | {"m.json": {"a": "A"}, "n.json": {"a": "B"}},
        "",
        [["A"], ["B"]],
    ),
    "unread text": (CLASSES | {"lines.txt": "A\nB\n"}, "", [["cat", "dog"]]),
    "a spreadsheet": (CLASSES | {"c.xlsx": b"PK\3\4"}, "", [["cat", "dog"]]),
    "a manifest elsewhere, with other columns": (
        CLASSES | {"notes/m.csv": "n,photo,alt\n1,cat/a.png,A a\n"},
        "",
        [["1"], ["A a"], [""], ["cat", "dog"]],
    ),
    "mirrored": (["source/0.png", "target/0.png"], "", [["", ""], ["source", "target"]]),
    "mirrored names": (
        [f"{top}/{name}.png" for top in ("day", "night") for name in ("dock", "mill", "park")],
        "",
        [[""] * 6, ["day"] * 3 + ["night"] * 3],
    ),
    "class numbers": (
        ["1_a/a.png", "2_b/b.png", "3_c/c.png"],
        "",
        [[*"abbccc"], ["1_a", "2_b", "3_c"]],
    ),
    "some repeats": (["img/2_a/a.png", "other/b.png"], "", [["a", "a"], ["img", "other"]]),
    "a year or a count": (
        captioned("2000_a/a", "2_b/b"),
        "",
        [["2000_a/a"] * 2000 + ["2_b/b"] * 2, ["2000_a/a", "2_b/b"], ["2000_a", "2_b"]],
    ),
    "a folder round the classes": (
        ["all/cat/a.png", "all/dog/b.png"],
        "",
        [["cat", "dog"], ["all"] * 2],
    ),
    "captions by id": (CLASSES | {"labels.csv": "id,caption\na,a cat\n"}, "", [["cat", "dog"]]),
    "packed captions": (CLASSES | {"c.jsonl.gz": b"\x1f\x8b\0"}, "", [["cat", "dog"]]),
    "captions and masks apart": (
        ["images/a.png", "masks/a.png", "captions/a.txt"],
        "",
        [["captions/a"], ["images", "masks"]],
    ),
    "a manifest of held-out images": (
        {"test/a.png": None, "m.csv": "image,text\ntest/a.png,A"},
        "",
        [["A"]],
    ),
    "only held out": (captioned("test/a"), "", [["test/a"]]),
    "only a held-out file": ({"data/test-00000-of-00001.parquet": rows("A")}, "", [["A"]]),
    "several manifests": (
        {"a.png": None, "m.csv": "image,text\na.png,A\n", "n.csv": "image,text\na.png,B\n"},
        "",
        [["A"], ["B"]],
    ),
    "a trainer's config": (
        captioned("pics/a") | {"s.toml": '[[datasets.subsets]]\nimage_dir = "pics"\n'},
        "s.toml",
        [["pics/a"]],
    ),
    "no header, and more fields": (
        {"a.png": None, "c.tsv": "a.png\t7\tA a\n"},
        "c.tsv",
        [["7"], ["A a"]],
    ),
    "a table with no captions": ({"m.parquet": [{"image": RED}]}, "", [[""]]),
    "a shard with another field": (
        {"0.tar": {"0.jpg": RED, "0.json": '{"alt": "A"}'}},
        "",
        [["A"], [""]],
    ),
}
_SETTING = re.compile(r'\b(train|layout|columns|image_root)=("[^"]+"|\{.*?\}|\[.*?\])')


def outcomes(options):
    """The prompts at the end of every way that the errors' advice can be followed."""
    try:
        return [prompts(**options)]
    except DataError as error:
        message = str(error)
    settings = dict.fromkeys(_SETTING.findall(message))
    assert settings, message
    found = []
    for name, text in settings:
        value = ast.literal_eval(text)
        value = options.get(name, {}) | value if name == "columns" else value
        assert value != options.get(name), message
        found += outcomes(options | {name: value})
    return found


@pytest.mark.parametrize("case", ADVICE)
def test_following_the_advice_leads_to_the_records(case):
    files, named, expected = ADVICE[case]
    path = Path(tree(files), named)
    with pytest.raises(DataError):
        prompts(path)
    assert outcomes({"train": path}) == expected


def test_classes_may_count_their_files_alike_and_list_their_names(caplog):
    files = [f"{top}/img_{n}.png" for top in ("cat", "dog") for n in range(3)]
    tree({"synset_words.txt": "cat feline\ndog canine\n"}, "10_pets")
    assert prompts(tree(files, "10_pets")) == ["cat"] * 3 + ["dog"] * 3
    assert "hold images of the same names" in caplog.text


def test_a_longer_name_stands_in_for_the_validation_split():
    names = ("train", "validation_unique", "test")
    root = tree({f"data/{name}-00000-of-00001.parquet": rows(name) for name in names})
    assert prompts(val=root) == ["validation_unique"]


def test_a_key_that_fits_two_images_is_refused():
    with pytest.raises(DataError, match=r"a could be for x/a\.png or y/a\.png"):
        prompts(tree({"x/a.png": None, "y/a.png": None, "c.json": {"a": "A"}}))


def test_keyed_captions_can_be_named_and_give_columns():
    root = tree({"pics/a.png": None, "meta/c.json": {"a": {"caption": "A", "score": 5}}})
    (row,) = loaded(f"{root}/meta/c.json", image_root=f"{root}/pics", extra_columns=["score"])
    assert (row["prompts"], row["score"]) == ("A", 5)


def test_braces_and_a_closing_slash(t2i):
    root = tree({f"{n:03}.tar": {"0.jpg": RED, "0.txt": str(n)} for n in range(8, 12)})
    tree(captioned("a/x", "b/x", "{1..2}/x"))
    assert prompts(root + "/{009..011}.tar") == ["9", "10", "11"]
    assert prompts(root + "/{b,a}") == ["b/x", "a/x"]
    assert prompts(root + "/{1..2}") == ["{1..2}/x"]
    assert prompts(root + "/*/") == ["a/x", "b/x", "{1..2}/x"]
    assert "3 records" in t2i("check", "set/{009..011}.tar")[1]
    with pytest.raises(DataError, match=r"012\.tar: no such file"):
        prompts(root + "/{010..012}.tar")


def hugging_face(*texts):
    features = datasets.Features({"image": datasets.Image(), "text": datasets.Value("string")})
    return datasets.Dataset.from_list(rows(*texts), features)


def test_folders_of_save_to_disk():
    hugging_face("a", "b", "c").save_to_disk("one", num_shards=2)
    datasets.load_from_disk("one").map(lambda row: {"text": "cached"})
    datasets.DatasetDict(train=hugging_face("a"), ood=hugging_face("b")).save_to_disk("both")
    assert (prompts("one"), prompts("both"), prompts("both/ood")) == ([*"abc"], ["a"], ["b"])
    shard = Path("one/data-00001-of-00002.arrow")
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(DataError, match="damaged Arrow"):
        prompts("one")
    shard.unlink()
    with pytest.raises(DataError, match="lacks data-00001"):
        prompts("one")


def test_a_data_set_that_was_loaded_from_a_zip_file():
    names = [f"{n}.png" for n in range(4)]
    tree({name: encoded(solid((n, 0, 0))) for n, name in enumerate(names)})
    tree({"metadata.jsonl": [{"file_name": name, "text": name} for name in names]})
    archive = shutil.make_archive("images", "zip", "set")
    data = datasets.load_dataset("imagefolder", data_files=archive, cache_dir="hf")["train"]
    batches = epoch(ImageTextDataModule(data, buckets=8, batch_size=1, num_workers=2))
    found = {batch["prompts"][0]: int(batch["images"][0, 0, 0, 0]) for batch in batches}
    assert found == {name: n for n, name in enumerate(names)}
    with zipfile.ZipFile(archive, "w") as fewer:
        fewer.writestr("0.png", RED)
    with pytest.warns(UserWarning, match="1.png"):
        assert [bool(row["valid"]) for row in loaded(data, max_bad_fraction=1)][:2] == [True, False]


@pytest.mark.parametrize(
    "files",
    [{"a.png": None, "a.txt": "A\r\n\r\nB\n"}, {"0.tar": {"a.jpg": RED, "a.txt": "A\n\nB"}}],
)
def test_a_caption_files_lines_may_be_alternatives(files, caplog):
    assert loaded(root := tree(files))[0]["captions"] == ["A\n\nB"]
    assert 'caption_lines="alternatives"' in caplog.text
    assert loaded(root, caption_lines="alternatives")[0]["captions"] == ["A", "B"]


def test_nan_among_a_lists_captions_is_the_empty_prompt():
    assert prompts(rows("a", float("nan"))) == ["a", ""]


def test_images_whose_decoder_is_not_installed_are_counted(monkeypatch, caplog):
    import pillow_heif
    import pillow_jxl  # noqa: F401

    pillow_heif.from_pillow(solid((200, 0, 0))).save(heic := io.BytesIO())
    others = {"b.HEIC": heic.getvalue(), "c.jxl": encoded(solid("red"), "JXL")}
    root = tree(captioned("a") | others | {"b.txt": "b", "c.txt": "c"})
    with monkeypatch.context() as patch:
        patch.setattr(formats, "find_spec", lambda name: None)
        formats.undecodable_suffixes.cache_clear()
        try:
            assert prompts(root) == ["a"]
            assert re.search(r"2 with no decoder: b.HEIC, c.jxl.*pillow-heif", caplog.text)
            with pytest.raises(DataError, match="pillow-heif"):
                loaded([{"image": others["b.HEIC"], "text": ""}])
        finally:
            formats.undecodable_suffixes.cache_clear()
    assert prompts(root) == ["a", "b", "c"]
