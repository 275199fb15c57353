"""extra_columns, filters and prompt_columns, in every layout that has columns."""

import csv
import io
import json
import tarfile
from collections import Counter
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import datamodules as dm
from datamodules import DataError, ImageTextDataModule
from helpers import config, encoded, epoch, records, signatures, solid, write_jsonl

ROWS = [
    {
        "image": f"{n}.png",
        "caption": f"short {n}",
        "long": f"long {n}" if n % 3 else "",
        "score": n / 2 if n else 0,
        "count": 2**53 + n,
        "safe": n % 2 == 0,
        "code": f"{n + 5:03}",
        "box": [n, 1.5],
    }
    for n in range(12)
]
EXTRA = ["score", "count", "safe", "code", "box", "source_row"]


def as_csv(rows, path="m.csv", delimiter=","):
    with open(path, "w", newline="") as file:
        table = csv.DictWriter(file, rows[0], delimiter=delimiter)
        table.writeheader()
        table.writerows(rows)
    return path


def as_spreadsheet(rows):
    rows = [
        row | {"score": str(row["score"]).replace(".", ","), "safe": str(row["safe"]).upper()}
        for row in rows
    ]
    path = Path(
        as_csv([{key.title(): cell for key, cell in row.items()} for row in rows], delimiter=";")
    )
    path.write_text("My data\n\n" + path.read_text().replace("\n", "\n;;;;;;;\n", 3), "utf-8-sig")
    return path


def as_shard(rows):
    with tarfile.open("0.tar", "w") as shard:
        for n, row in enumerate(rows):
            parts = {"png": Path(row["image"]).read_bytes(), "json": json.dumps(row).encode()}
            for kind, content in parts.items():
                (member := tarfile.TarInfo(f"{n}.{kind}")).size = len(content)
                shard.addfile(member, io.BytesIO(content))
    return "0.tar"


def as_folder(rows):
    Path("set").mkdir()
    for n, row in enumerate(rows):
        Path(f"set/{n:02}.png").write_bytes(Path(row["image"]).read_bytes())
        Path(f"set/{n:02}.txt").write_text(row["caption"])
        Path(f"set/{n:02}.json").write_text(json.dumps(row))
    return "set"


LAYOUTS = {
    "jsonl": lambda rows: write_jsonl(Path("m.jsonl"), rows),
    "json": lambda rows: Path("m.json").write_text(json.dumps(rows)) and "m.json",
    "csv": as_csv,
    "tsv": lambda rows: as_csv(rows, "m.tsv", "\t"),
    "spreadsheet": as_spreadsheet,
    "parquet": lambda rows: pq.write_table(pa.Table.from_pylist(rows), "m.parquet") or "m.parquet",
    "tar": as_shard,
    "folder": as_folder,
    "list": list,
    "datasets": datasets.Dataset.from_list,
    "pandas": lambda rows: pd.DataFrame(rows, index=range(100, 100 - len(rows), -1)),
}


@pytest.fixture(autouse=True)
def pictures(isolated):
    for n in range(12):
        solid((n, 0, 0), (8 + n, 12)).save(f"{n}.png")


def opened(data, **options):
    return ImageTextDataModule(data, **{"buckets": 8, "batch_size": 4, "num_workers": 0} | options)


def assert_columns(batch, keys=EXTRA):
    rows = [ROWS[n] | {"source_row": n} for n in batch["images"][:, 0, 0, 0].tolist()]
    types = {"score": torch.float32, "box": torch.float32, "safe": torch.bool}
    for key in keys:
        if key == "code":
            assert batch[key] == [row[key] for row in rows]
        else:
            assert batch[key].dtype == types.get(key, torch.int64)
            assert batch[key].tolist() == [row[key] for row in rows]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_columns_keep_their_types_and_their_records(layout):
    data = opened(LAYOUTS[layout](ROWS), extra_columns=EXTRA, num_workers=1)
    batches = epoch(data)
    assert len(batches) == 3
    for batch in batches:
        assert_columns(batch)


@pytest.mark.parametrize("keys", [EXTRA[:1], EXTRA[1:4], [*EXTRA[:4], "source_row"]])
def test_plain_json_lines_that_are_read_at_once_give_the_same(keys):
    rows = [{key: cell for key, cell in row.items() if key != "box"} for row in ROWS]
    for batch in epoch(opened(LAYOUTS["jsonl"](rows), extra_columns=keys)):
        assert_columns(batch, keys)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_filters_and_weighted_captions_work_in_every_layout(layout):
    filters = [
        ["score", ">", 0.5],
        ["safe", "==", True],
        ["code", "!=", "009"],
        ["height", "<", 18],
    ]
    weights = {"caption": 1, "long": 3}
    data = opened(LAYOUTS[layout](ROWS), filters=filters, prompt_columns=weights, batch_size=3)
    assert {n: row["prompts"] for n, row in records(data).items()} == {
        2: "long 2",
        6: "short 6",
        8: "long 8",
    }
    seen = Counter(prompt for _ in range(200) for prompt in epoch(data)[0]["prompts"])
    assert seen["short 6"] == 200
    assert 130 < seen["long 2"] == 200 - seen["short 2"] < 170
    assert "left out 9 by filters" in str(data)


CONDITIONS = st.one_of(
    st.tuples(
        st.just("score"), st.sampled_from(["<", "<=", "==", "!=", ">", ">="]), st.integers(0, 6)
    ),
    st.tuples(
        st.just("code"),
        st.sampled_from(["in", "not in"]),
        st.lists(st.sampled_from(["007", "010", "x"]), min_size=1),
    ),
    st.tuples(st.just("score"), st.sampled_from(["in", "not in"]), st.just([1.0, 2.5])),
    st.tuples(st.just("count"), st.just(">"), st.integers(2**53, 2**53 + 9)),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(CONDITIONS, min_size=1, max_size=3), min_size=1, max_size=2))
def test_filters_keep_what_pyarrow_keeps(filters):
    path = LAYOUTS["parquet"](ROWS)
    expected = [
        int(name[:-4]) for name in pq.read_table(path, filters=filters)["image"].to_pylist()
    ]
    if expected:
        assert list(records(opened(path, filters=filters))) == expected
    else:
        with pytest.raises(DataError, match="filters leave nothing"):
            records(opened(path, filters=filters))


def changed(number, **cells):
    return [row | cells if n == number else row for n, row in enumerate(ROWS)]


@pytest.mark.parametrize(
    ("layout", "rows", "options", "message"),
    [
        ("csv", ROWS, {"extra_columns": ["scroe"]}, r'm.csv: no column "scroe" \(found "score"\)'),
        ("tar", ROWS, {"filters": [["x", ">", 1]]}, 'no column "x"'),
        ("jsonl", ROWS, {"prompt_columns": {"lung": 1}}, 'no column "lung"'),
        (
            "jsonl",
            changed(4, score=None),
            {"extra_columns": ["score"]},
            'line 5:.* "score" has no v',
        ),
        (
            "csv",
            changed(4, score="n/a"),
            {"extra_columns": ["score"]},
            'line 6:.* "score" has no v',
        ),
        (
            "pandas",
            changed(4, score=None),
            {"extra_columns": ["score"]},
            'row 4:.* "score" has no v',
        ),
        ("jsonl", changed(4, score="1"), {"extra_columns": ["score"]}, 'line 5: "score" is text'),
        ("csv", changed(0, score="1e400"), {"extra_columns": ["score"]}, "too large for 64 bits"),
        ("jsonl", changed(4, count=0.5), {"extra_columns": ["count"]}, "would be rounded"),
        ("csv", ROWS, {"extra_columns": {"labels": "count"}}, '"labels" is a key'),
        ("csv", ROWS, {"extra_columns": "score"}, "extra_columns must be a list"),
        ("csv", changed(4, score="high"), {"filters": [["score", ">", 1]]}, "needs numbers.*high"),
        ("csv", changed(4, score="1,234"), {"filters": [["score", ">", 1]]}, "needs numbers"),
        ("csv", ROWS, {"filters": [["score", "==", "1"]]}, "holds numbers"),
        ("csv", ROWS, {"filters": [["score", "~", 1]]}, "operator must be"),
        ("csv", ROWS, {"filters": "__import__('os')"}, "filters must be a list"),
        ("csv", ROWS, {"filters": [["box", ">", 1]]}, "is on lists"),
        ("csv", ROWS, {"prompt_columns": {"long": 0}}, "one above"),
    ],
)
def test_faults_name_the_place_and_the_cause(layout, rows, options, message):
    with pytest.raises(DataError, match=message):
        epoch(opened(LAYOUTS[layout](rows), **options))


def test_a_null_that_a_filter_leaves_out_is_no_fault():
    data = opened(
        as_csv(changed(4, score="")), extra_columns=["score"], filters=[["score", ">=", 0]]
    )
    assert sorted(records(data)) == [n for n in range(12) if n != 4]


def test_source_row_counts_the_rows_that_were_dropped():
    rows = [
        {"jpg_0": encoded(solid((n, 0, 0))), "jpg_1": encoded(solid("red")), "label_0": n % 3 / 2}
        | {"caption": str(n), "more": {"margin": n}}
        for n in range(12)
    ]
    for name, own in (("a", rows[:6]), ("b", rows[6:])):
        pq.write_table(pa.Table.from_pylist(own), f"{name}.parquet")
    keys = {"row": "source_row", "file": "source_file", "margin": "more.margin"}
    found = records(dm.DPOPairDataModule("*.parquet", buckets=8, extra_columns=keys)).values()
    assert [(Path(row["file"]).stem, int(row["row"]), int(row["margin"])) for row in found] == [
        ("ab"[n // 6], n % 6, n) for n in range(12) if n % 3 != 1
    ]


def test_cocos_image_ids(shared):
    data = opened(shared / "coco", extra_columns=["image_id", "file_name", "source_row"])
    (path,) = (shared / "coco/annotations").glob("captions*")
    images = json.loads(path.read_text())["images"]
    for row in records(data).values():
        assert int(row["file_name"][:-4]) == row["image_id"] == images[row["source_row"]]["id"]


def test_columns_and_weights_survive_a_pack_and_are_counted_by_the_tools(t2i):
    options = {"extra_columns": EXTRA, "filters": [["score", "<", 5]], "buckets": 8}
    options |= {"prompt_columns": {"caption": 1, "long": 3}, "batch_size": 2}
    path = config(train=LAYOUTS["jsonl"](ROWS), **options)
    assert "left out 2 by filters" in t2i("check", "--data", path)[1]
    assert "Left out: 2 by filters" in t2i("plan", "--data", path)[1]
    assert t2i("preview", "--data", path)[0] == 0
    assert t2i("pack", "--data", path, "--out", "store")[0] == 0
    live, stored = opened("m.jsonl", **options), dm.PackedDataModule("store", batch_size=2)
    for _ in range(3):
        batches = epoch(stored)
        assert signatures(batches) == signatures(epoch(live))
    assert_columns(batches[0])
    assert t2i("check", "store")[0] == 0
    LAYOUTS["jsonl"](changed(4, score=0.1))
    assert "stale (1)" in t2i("check", "store")[1]
    assert "To encode: 0 of 10 images" in t2i("pack", "--data", path, "--out", "store")[1]


def test_a_mix_needs_the_same_columns():
    path = as_csv(ROWS)
    one, other = (opened(path, extra_columns={"x": name}) for name in ("score", "code"))
    assert "x" in epoch(dm.MixedDataModule([one, one], [1, 2], num_workers=0))[0]
    with pytest.raises(DataError, match=r"only source 0 has x \(float\)"):
        epoch(dm.MixedDataModule([one, other], [1, 2]))


@pytest.mark.parametrize("layout", ["jsonl", "list"])
def test_a_nan_is_no_caption(layout):
    data = opened(
        LAYOUTS[layout](changed(1, long=float("nan"))), prompt_columns={"long": 2, "caption": 1}
    )
    assert records(data)[1]["captions"] == ["short 1"]


def test_a_ranking_stays_whole_where_each_image_has_a_caption_of_its_own():
    rows = [row | {"prompt": "same", "prompt_id": n // 3, "rank": n} for n, row in enumerate(ROWS)]
    data = dm.DPOPairDataModule(rows, buckets=8, prompt_columns={"caption": 2, "prompt": 1})
    assert len(records(data)) == 12


def test_ids_of_over_64_bits_are_never_rounded():
    rows = [{"image": "0.png", "text": "", "id": n} for n in (5, 2**63 + 1)]
    with pytest.raises(DataError, match='line 2: "id" is text'):
        records(opened(LAYOUTS["jsonl"](rows), extra_columns=["id"]))


@pytest.mark.parametrize("layout", ["jsonl", "json", "tar", "folder", "list"])
def test_an_extra_column_may_hold_any_json_value(layout):
    values = [
        [{"class": "kite", "count": 2}],
        {"a": None},
        "[text",
        1.5,
        True,
        None,
        [1],
        [1, 2],
        [],
    ]
    rows = [row | {"any": value} for row, value in zip(ROWS, values, strict=False)]
    found = records(opened(LAYOUTS[layout](rows), extra_columns=["any"]))
    assert [row["any"] for row in found.values()] == values


def test_json_values_survive_a_pack(t2i):
    rows = changed(4, box=[{"a": 1}])
    source = config(train=LAYOUTS["jsonl"](rows), extra_columns=["box"], buckets=8)
    assert t2i("pack", "--data", source, "--out", "store")[0] == 0
    found = records(dm.PackedDataModule("store")).values()
    assert [row["box"] for row in found] == [row["box"] for row in rows]


@pytest.mark.parametrize("layout", ["jsonl", "csv", "parquet", "tar"])
@pytest.mark.parametrize("number", [1e300, 1e-300, 1_700_000_001.5])
def test_a_number_that_float32_would_change_comes_as_float64(layout, number):
    found = records(opened(LAYOUTS[layout](changed(4, score=number)), extra_columns=["score"]))
    assert found[4]["score"].item() == number


@pytest.mark.parametrize("other", ["950", "1,5"])
def test_a_point_that_may_separate_thousands_is_refused(other):
    rows = [ROWS[0] | {"score": "1.200"}, ROWS[1] | {"score": other}]
    with pytest.raises(DataError, match=r"line 2: .*1\.200.*thousands"):
        records(opened(as_csv(rows, delimiter=";"), extra_columns=["score"]))
    rows[1]["score"] = "0.95"
    assert records(opened(as_csv(rows), extra_columns=["score"]))[0]["score"] == 1.2
