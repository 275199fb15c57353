"""Arrow parses a table where it can, and Python the rest. That must never show."""

import csv
import io
import json
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError, ImageTextDataModule
from datamodules.sources.layouts import delimited, json_lines
from datamodules.sources.tables import rows as table_rows
from datamodules.sources.tables.cells import PythonCells, Untyped
from helpers import solid


def mostly(usual, *rare):
    return st.integers(0, 11).flatmap(lambda n: st.one_of(*rare) if n == 0 else usual)


WORDS = st.text('ab é,;"\t\n\\|', max_size=9)
PATHS = mostly(st.sampled_from(["x.png", "./x.png", " x.png ", ".\\x.png"]), st.just("x.png#1"))
SIDES = mostly(st.integers(1, 99), st.sampled_from([0, -1, None]))
SPELLINGS = ["7", "-3", "0.5", "007", "1e3", "+2", " 4", "", "n/a", "True", "False ", "[1, 2]"]


def view(path, **options):
    """All that the index decides, or the error."""
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, T2I_CACHE_DIR=cache):
        try:
            dataset = ImageTextDataModule(path, buckets=8, **options).open_dataset()
            source, kept = dataset.first_split.source, dataset.first_split.records.indices
        except DataError as error:
            return str(error)
        rows = [
            (source.describe(n), source.captions(n), source.stated_size(n), source.columns(n))
            for n in kept.tolist()
        ]
        # A column's digest is of its numbers as they are spelt, and `rows` has their values.
        digests = {n: own for n, own in dataset.fingerprint.items() if "extra column" not in n}
        return repr((rows, source.fields, digests))


def through_python(array, is_untyped):
    return PythonCells(map(Untyped, array.to_pylist()) if is_untyped else array.to_pylist())


def assert_as_row_by_row(path, block_bytes=1 << 21, **options):
    solid("red").save(path.parent / "x.png")
    with patch("datamodules.io.files.text._BLOCK_BYTES", block_bytes):
        found = view(path, **options)
    with (
        patch.object(table_rows, "cells_of", through_python),
        patch.object(json_lines, "_MOST_ODD_LINES", 0),
        patch.object(delimited, "parse_block", return_value=None),
    ):
        assert found == view(path, **options)


@settings(max_examples=150)
@given(
    rows=st.lists(
        st.tuples(
            PATHS,
            WORDS,
            mostly(SIDES, st.sampled_from(["5.0", "wide", " 8", "nan"])),
            SIDES,
            mostly(st.integers(0, 9), st.sampled_from(SPELLINGS), WORDS, st.just("some words")),
        ),
        min_size=1,
        max_size=8,
    ),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    junk=mostly(st.just(""), st.sampled_from(["\n", '"', '"a"b', " ", "\ufeff", ",,,,\n"])),
    at=st.integers(0, 8),
    has_header=mostly(st.just(True), st.just(False)),
    block_bytes=st.sampled_from([48, 100, 1 << 21]),
)
def test_csv(rows, delimiter, ending, junk, at, has_header, block_bytes):
    header = [("image", "caption", "width", "height", "Score")] * has_header
    lines = []
    for row in header + [row if has_header else row[:2] for row in rows] + header * (at == 1):
        csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerow(row)
        lines.append(text.getvalue())
    lines.insert(at + 1, junk)
    Path("set.csv").write_bytes("".join(lines).replace("\n", ending).encode())
    columns = ["score"] * has_header + ["source_row"]
    assert_as_row_by_row(Path("set.csv"), block_bytes, extra_columns=columns)


def column_of(*choices):
    """(Arrow's type, a strategy for its cells)."""
    return st.sampled_from([(kind, mostly(cells, st.none())) for kind, cells in choices])


TEXT_TYPES = (pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string()))
FLOATS = mostly(st.floats(-9, 9, width=32), st.just(float("nan")))
COLUMNS = {
    "image": st.sampled_from([(kind, PATHS) for kind in TEXT_TYPES]),
    "text": column_of(
        *((kind, WORDS) for kind in TEXT_TYPES),
        (pa.list_(pa.string()), st.lists(mostly(WORDS, st.none()), max_size=3)),
        (pa.int8(), st.integers(0, 9)),
    ),
    "WIDTH": column_of(
        (pa.int16(), SIDES), (pa.float32(), mostly(SIDES, FLOATS)), (pa.bool_(), st.booleans())
    ),
    "height": column_of((pa.int64(), SIDES), (pa.uint8(), st.integers(0, 9))),
    "Score": column_of(
        (pa.float32(), FLOATS),
        (pa.uint64(), st.integers(0, 2**64 - 1)),
        (pa.int64(), st.integers(-(2**63) + 1, 2**63 - 1)),
        (pa.bool_(), st.booleans()),
        (pa.string(), st.sampled_from(SPELLINGS)),
    ),
    "mask": st.just((pa.string(), PATHS)),
}


@settings(max_examples=150)
@given(st.data(), st.integers(1, 5), st.sampled_from(["parquet", "arrow", "jsonl"]))
def test_typed_tables(data, count, suffix):
    columns = {}
    for name, strategy in COLUMNS.items():
        kind, cells = data.draw(strategy)
        columns[name] = pa.array([data.draw(cells) for _ in range(count)], kind)
    table, path = pa.table(columns), Path(f"set.{suffix}")
    if suffix == "parquet":
        pq.write_table(table, path)
    elif suffix == "arrow":
        with pa.ipc.new_stream(path.name, table.schema) as stream:
            stream.write_table(table, 2)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    options = {"extra_columns": ["score", "source_row"], "extra_images": {"mask": "mask"}}
    assert_as_row_by_row(path, **options)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "jsonl"])
def test_an_ordinary_table_is_not_read_row_by_row(suffix):
    import pandas as pd

    solid("red").save("x.png")
    rows = [("x.png", f'a "thing",\nnumber {n}', n or None, 9, n / 7) for n in range(500)]
    frame = pd.DataFrame(rows[::-1], columns=["image", "text", "width", "height", "score"])
    if suffix == "parquet":
        frame.to_parquet("set.parquet")
    elif suffix == "jsonl":
        frame.to_json("set.jsonl", orient="records", lines=True)
    else:
        frame.to_csv(f"set.{suffix}", sep="\t" if suffix == "tsv" else ",", index=False)
    with patch.object(PythonCells, "__init__", None):
        data = ImageTextDataModule(f"set.{suffix}", buckets=8, filters=[["score", "<", 10]])
        assert len(data.open_dataset().first_split.records) == 70
