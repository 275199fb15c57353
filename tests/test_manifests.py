"""Manifests as people, Windows and spreadsheets save them."""

import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, DPOPairDataModule, ImageTextDataModule
from helpers import records, solid

CSV = """img_path,prompt,width,height
sub/a.png,"one, two
three",24,8
sub/a.png,NaN,8,24
sub/a.png,猫 007,8,8
"""
JSONL = "".join(
    json.dumps(row | {"width": int(row["width"]), "height": int(row["height"])}, ensure_ascii=False)
    + "\n"
    for row in csv.DictReader(io.StringIO(CSV))
)
EXPECTED = [("one, two\nthree", (8, 24)), ("NaN", (24, 8)), ("猫 007", (8, 8))]


def read(folder, content, name, kind=ImageTextDataModule, **options):
    (folder / "sub").mkdir(exist_ok=True)
    solid("red").save(folder / "sub/a.png")
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    rows = records(kind(folder / name, buckets=[(8, 24), (24, 8), (8, 8)], **options))
    return [(row["prompts"], row["images"].shape[1:]) for row in rows.values()]


@pytest.mark.parametrize(
    ("text", "name"), [(CSV, "m.csv"), (JSONL, "m.jsonl")], ids=["CSV", "JSONL"]
)
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.rstrip(),
        lambda text: "\n" + text.replace("8\nsub", "8\n\n \nsub").replace("}\n", "}\n\n") + "\n\n",
        lambda text: text.replace("img_path", "Img Path").replace("prompt", " PROMPT "),
        lambda text: text.replace("24", '"24"'),
        lambda text: text.replace("24", "24.0"),
        lambda text: text.replace("sub/", "sub\\\\" if "{" in text else "sub\\"),
        lambda text: text.replace("sub/", "./sub/"),
    ],
)
def test_the_same_data_saved_otherwise(tmp_path, text, name, change):
    assert read(tmp_path, change(text), name) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "My captions, version 2\n\n" + CSV,
        "sep=;\n" + CSV.replace(",", ";").replace("one;", "one,"),
        CSV.replace(",", "\t").replace("one\t", "one,"),
        CSV + ",,,\n",
    ],
)
def test_spreadsheet_habits(tmp_path, text):
    assert read(tmp_path, text, "m.csv") == EXPECTED


def test_an_unquoted_tsv_keeps_its_quotes(tmp_path):
    text = 'image\ttext\nsub/a.png\t"Stop" sign\nsub/a.png\t5" nail\n'
    assert [prompt for prompt, _ in read(tmp_path, text, "m.tsv")] == ['"Stop" sign', '5" nail']


def test_bare_quotes_in_a_tsv_swallow_no_rows(tmp_path):
    captions = ['"Sunset', "a dog", 'a monitor, 27"']
    text = "image\ttext\n" + "".join(f"sub/a.png\t{caption}\n" for caption in captions)
    assert [prompt for prompt, _ in read(tmp_path, text, "m.tsv")] == captions


def test_json_values_stay_as_they_are_written(tmp_path):
    values = ["1.50", "NaN", '"2024-01-01"', '"half \\ud83d"']
    text = "".join(f'{{"img_path": "sub/a.png", "prompt": {value}}}\n' for value in values)
    assert [p for p, _ in read(tmp_path, text, "m.jsonl")] == [
        "1.50",
        "NaN",
        "2024-01-01",
        "half \ufffd",
    ]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (JSONL + "\n{broken\n", "m.jsonl", "line 5: not valid JSON"),
        (JSONL + "[1]\n", "m.jsonl", "line 4: a record must have named fields"),
        (
            JSONL + '{"img_path": "a", "promt": "x"}\n',
            "m.txt",
            r'line 4: no "prompt" \(found "promt"\)',
        ),
        (JSONL + '{"img_path": null, "prompt": "x"}\n', "m.txt", 'line 4: "img_path" is None'),
        (JSONL.replace("24", '"wide"'), "m.jsonl", "line 1: \"width\" is 'wide'"),
        (JSONL.replace("24", "24.5"), "m.jsonl", "line 1: .*whole number"),
        (CSV + "sub/a.png,one, two,8,8\n", "m.csv", "line 6: 5 fields"),
        (CSV + 'sub/a.png,"open,8,8\nsub/a.png,x,8,8\n', "m.csv", "line 6: not valid CSV"),
        (
            "image,text\nsub/a.png,café\n".encode("cp1252"),
            "m.csv",
            "line 2: .*Save the file as UTF-8",
        ),
        ("image,caption,text\nsub/a.png,a,b\n", "m.csv", '"caption", "text" could each be'),
        ("image,text,text\nsub/a.png,a,b\n", "m.csv", "two columns"),
        ("image,text\n", "m.csv", "no records"),
        ("", "m.jsonl", "no records"),
        (b"\x1f\x8b\x08", "m.jsonl.gz", "gzip"),
        (JSONL + '{"prompt": "' + "x" * 2**21 + '"}', "m.jsonl", "line 4: .*line_bytes"),
        (JSONL + '{"prompt": ' + "[" * 100_000 + "\n", "m.jsonl", "line 4: .*nesting"),
        ("[" * 100_000, "m.json", "nesting"),
    ],
    ids=range(17),
)
def test_faults_are_reported_with_file_and_line(tmp_path, content, name, message):
    with pytest.raises(DataError, match=message) as caught:
        read(tmp_path, content, name)
    assert name in str(caught.value)


def test_limits_can_be_raised_and_brackets_in_text_do_not_count(tmp_path):
    text = json.dumps({"img_path": "sub/a.png", "prompt": "[" * 2**21}) + "\n"
    assert len(read(tmp_path, text, "m.jsonl", limits={"line_bytes": 2**22})[0][0]) == 2**21


def test_a_misspelt_column_is_named_and_can_be_mapped(tmp_path):
    text = '{"img_path_win": "sub/a.png", "img_path_loose": "sub/a.png", "prompt": "p"}\n'
    with pytest.raises(DataError, match=r'line 1: no "img_path_lose" \(found "img_path_loose"\)'):
        read(tmp_path, text, "pairs.jsonl", DPOPairDataModule)
    data = DPOPairDataModule(tmp_path / "pairs.jsonl", columns={"img_path_lose": "img_path_loose"})
    assert len(records(data)) == 1
    columns = {"image": "Foto", "prompt": "Titel"}
    assert read(tmp_path, "Foto;Titel\nsub/a.png;x\n", "m.csv", columns=columns) == [("x", (8, 8))]


def test_line_numbers_hold_across_the_blocks_of_a_large_file(tmp_path):
    line = json.dumps({"img_path": "sub/a.png", "prompt": "x" * 1000}) + "\r\n"
    with pytest.raises(DataError, match="line 20001:"):
        read(tmp_path, line * 20_000 + "{\n", "m.jsonl")


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), max_size=20)


@given(st.lists(TEXT, min_size=1, max_size=4), st.sampled_from(",;\t"), st.booleans())
def test_any_caption_survives_every_format(captions, delimiter, escape):
    rows = [{"img_path": "sub/a.png", "prompt": caption} for caption in captions]
    writer = csv.DictWriter(table := io.StringIO(), ["img_path", "prompt"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    lines = "".join(json.dumps(row, ensure_ascii=escape) + "\n" for row in rows)
    contents = {
        "m.csv": table.getvalue(),
        "m.json": json.dumps(rows),
        "fast.jsonl": lines,
        "slow.jsonl": "\n" + lines,
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, content in contents.items():
            assert [prompt for prompt, _ in read(Path(folder), content, name)] == captions


@given(
    st.sampled_from([("m.csv", CSV), ("m.jsonl", JSONL)]),
    st.integers(0, 200),
    st.binary(max_size=4),
)
@pytest.mark.filterwarnings("ignore:Skipping a bad record")
def test_any_damage_gives_records_or_a_data_error(sample, at, junk):
    name, content = sample[0], sample[1].encode()
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert read(Path(folder), content[:at] + junk + content[at + 2 :], name)
        except DataError as error:
            assert name in str(error)
