"""Data whose meaning is in doubt: what is named, what is refused, and advice that is right."""

import ast
import re

import pytest

from datamodules import DataError, DPOPairDataModule, ImageTextDataModule, PromptDataModule
from helpers import encoded, records, solid
from test_discovery import RED, captioned, loaded, prompts, tree

NAMES = ["dock", "mill", "park"]
BLUE = encoded(solid((0, 0, 200)))
PAIRED = {
    f"{top}/{name}.png": image for top, image in (("new", RED), ("old", BLUE)) for name in NAMES
}


def colours(rows, key):
    return ["red" if row[key][0, 0, 0] else "blue" for row in rows]


def offers(text):
    return list(map(ast.literal_eval, re.findall(r"extra_images=(\{.*?[\"}]\})[.,]", text)))


def test_a_reference_column_applies_to_keyed_captions_and_shards():
    keyed = {f"new/{name}.png": {"caption": name, "from": f"old/{name}.png"} for name in NAMES}
    members = {"a.png": BLUE, "b.png": RED, "meta.json": '{"prompt": "p"}'}
    shard = {f"{name}.{ending}": content for name in NAMES for ending, content in members.items()}
    for data, columns in [
        (tree(PAIRED | {"c.json": keyed}) + "/c.json", {"ref_img_path": "from"}),
        (
            tree({"0.tar": shard}, "shards"),
            {"img_path": "b.png", "ref_img_path": "a.png", "prompt": "meta.json"},
        ),
    ]:
        rows = loaded(data, columns=columns)
        assert colours(rows, "images") + colours(rows, "images_ref") == ["red"] * 3 + ["blue"] * 3
        assert {row["prompts"] for row in rows} in ({"p"}, set(NAMES))


@pytest.mark.parametrize("file", ["m.json", "m.jsonl", "m.parquet"])
@pytest.mark.parametrize("wrap", [str, lambda path: [path], lambda path: {"path": path, "n": 1}])
def test_images_in_any_row_of_an_unused_column_are_named(file, wrap, caplog):
    rows = [{"image": f"new/{name}.png", "text": name, "input": None} for name in NAMES]
    rows[-1]["input"] = wrap("old/park.png")
    loaded(f"{tree(PAIRED | {file: rows})}/{file}")
    assert re.search(r'The column "input.*" holds images too, such as .old/park.png', caplog.text)
    assert not offers(caplog.text)


def test_an_unused_member_is_named(caplog):
    shard = {"0.a.png": BLUE, "0.b.png": RED, "0.txt": "p"}
    with pytest.raises(DataError, match=r'"a.png"\} \(such as .0.a.png.*"b.png"\}'):
        loaded(root := tree({"0.tar": shard}))
    loaded(root, columns={"img_path": "b.png"})
    (offer,) = offers(caplog.text)
    assert colours(
        loaded(root, columns={"img_path": "b.png"}, extra_images=offer), "images_apng"
    ) == ["blue"]


def test_advice_lists_every_column_of_images():
    rows = [{"before": ["old/dock.png"], "after_edit": "new/dock.png", "prompt": "p"}]
    with pytest.raises(
        DataError, match=r'"before"\} \(such as .*old/.*"after_edit"\} \(such as .new'
    ):
        loaded(tree(PAIRED | {"m.json": rows}) + "/m.json")


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": [{"file_name": "new/dock.png", "conditioning": "old/dock.png"}]},
        {"m.csv": "new/dock.png,old/dock.png\n"},
        {"m.json": {"new/dock.png": "old/dock.png"}},
    ],
    ids=min,
)
def test_the_name_of_an_image_is_no_caption(files):
    with pytest.raises(DataError, match=r"caption|several images"):
        loaded(f"{tree(PAIRED | files)}/{min(files)}")


@pytest.mark.parametrize("is_keyed", [True, False])
def test_mirrored_folders_are_not_both_targets_and_the_remedy_works(is_keyed):
    tops = {"new": "train_B", "old": "train_A"} if is_keyed else {"new": "day", "old": "night"}
    files = {tops[name[:3]] + name[3:]: image for name, image in PAIRED.items()}
    texts = {name.replace("png", "txt"): name[-8:-4] for name in files}
    root = tree(files | ({"train.json": {f"{n}.png": n for n in NAMES}} if is_keyed else texts))
    with pytest.raises(DataError, match="images of the same names") as caught:
        loaded(root)
    advice = re.search(
        rf"If {tops['new']} holds the targets, pass (.*?\}}\}})\.", str(caught.value)
    )
    options = {
        k.arg: ast.literal_eval(k.value)
        for k in ast.parse(f"f({advice[1]})").body[0].value.keywords
    }
    rows = loaded(**options)
    assert colours(rows, "images") + colours(rows, "images_source") == ["red"] * 3 + ["blue"] * 3
    assert len(loaded(root, layout="kohya")) == 6


def test_controls_beside_a_training_folder_are_offered_whatever_their_suffixes(caplog):
    controls = {
        f"control_images/{n}.{s}": BLUE for n, s in zip(NAMES, ("png", "jpg", "bmp"), strict=True)
    }
    loaded(root := tree(captioned(*(f"training_images/{name}" for name in NAMES)) | controls))
    assert "outside the splits" not in caplog.text
    (offer,) = offers(caplog.text)
    assert colours(loaded(root, extra_images=offer), "images_control") == ["blue"] * 3


def test_no_pattern_is_offered_that_gives_a_record_anothers_image(caplog):
    targets = captioned(*(f"image/{top}/{name}" for top in "xy" for name in NAMES))
    masks = {f"mask/{top}/{name}.png": BLUE for top in "xy" for name in NAMES}
    assert len(loaded(tree(targets | masks))) == 6
    assert "6 mask images that go with others" in caplog.text
    assert not offers(caplog.text)


def test_a_wildcard_that_fits_two_files_is_refused():
    root = tree(captioned("a/x") | {"b/x.png": BLUE, "b/x.jpg": BLUE})
    with pytest.raises(DataError, match=r"both \.\./b/x\.jpg and \.\./b/x\.png"):
        loaded(f"{root}/a", extra_images={"hint": {"pattern": "../b/{stem}.*"}})


@pytest.mark.parametrize(
    ("file", "document"),
    [
        ("meta/c.json", {f"../new/{name}.png": {"caption": name} for name in NAMES}),
        ("c.json", {"version": 1, "images": {f"new/{name}.png": [name] for name in NAMES}}),
    ],
)
def test_keyed_captions_may_lie_elsewhere_or_deeper(file, document):
    assert prompts(f"{tree(PAIRED | {file: document})}/{file}") == NAMES


def prompt_list(given):
    return [row["prompts"] for row in records(PromptDataModule(given)).values()]


def test_prompts_by_key_and_in_a_list_of_files():
    root = tree({"p.json": {"0.png": "a", "1.png": "b"}, "q.json": {"x": "c"}, "r.txt": "d\n"})
    assert prompt_list([f"{root}/{name}" for name in ("p.json", "q.json", "r.txt")]) == [*"abcd"]
    assert prompt_list(["a file called notes.txt"]) == ["a file called notes.txt"]
    with pytest.raises(DataError, match="both prompts and files"):
        prompt_list(["a cat", f"{root}/r.txt"])


def test_large_counts_repeat_and_too_many_records_are_refused_at_once():
    data = ImageTextDataModule(tree(["100000_dog/a.png"]), buckets=8, batch_size=1000)
    assert len(data.plan()) == 100
    with pytest.raises(DataError, match="3,000,000,000 records"):
        loaded(tree(["3000000000_dog/a.png"], "more"))
    ranking = [{"image": "a.png", "prompt": "p", "rank": n} for n in range(70_000)]
    with pytest.raises(DataError, match="2,449,965,000 records"):
        DPOPairDataModule(tree({"m.jsonl": ranking}, "pairs") + "/m.jsonl").setup("fit")
