"""Side tables."""

import tarfile
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

import datamodules as dm
from datamodules import DataError, ImageTextDataModule
from helpers import config, epoch, noise, records, valid_indices, write_jsonl

SMALL = {"buckets": 8, "batch_size": 2, "num_workers": 0}
KEYS = [f"{n:03}" for n in range(8)]
SIDE = pd.DataFrame({"key": KEYS, "new": [f"new {n}" for n in range(8)], "score": range(8)})[::-1]
BY_KEY = {"table": "side.csv", "key": {"source_key": "key"}}


@pytest.fixture(autouse=True)
def shard():
    Path("set").mkdir()
    with tarfile.open("0.tar", "w") as file:
        for n, key in enumerate(KEYS):
            noise(n, (8, 8)).save(f"set/{key}.png")
            Path(f"set/{key}.txt").write_text(f"old {n}")
            for name in (f"{key}.png", f"{key}.txt"):
                file.add(f"set/{name}", name)
    rows = (
        {"image": f"set/{key}.png", "text": f"old {n}", "id": key} for n, key in enumerate(KEYS)
    )
    write_jsonl(Path("m.jsonl"), rows)
    SIDE.to_csv("side.csv", index=False)


def every_use(kind, given, join, **options):
    uses = {"prompt_columns": {"new": 1}, "filters": [["score", "<", 6]], "repeats": "score"}
    data = kind(given, join=join, extra_columns=["score"], batch_size=3, **uses | options)
    rows = [
        row
        for own in epoch(data)
        for row in zip(own["prompts"], own["score"].tolist(), strict=True)
    ]
    assert Counter(rows) == {(f"new {n}", n): n for n in range(1, 6)}


@pytest.mark.parametrize(
    "write",
    [
        lambda: "side.csv",
        lambda: SIDE.rename(columns=str.upper).to_csv("s.csv", sep=";", index=False) or "s.csv",
        lambda: SIDE.to_parquet("s.parquet") or "s.parquet",
        lambda: SIDE.to_json("s.jsonl", orient="records", lines=True) or "s.jsonl",
        lambda: SIDE[:3].to_parquet("a.parquet") or SIDE[3:].to_parquet("b.parquet") or "*.parquet",
    ],
)
def test_a_tables_columns_serve_every_option(write):
    every_use(ImageTextDataModule, "0.tar", BY_KEY | {"table": write()}, buckets=8)


def test_any_kind_of_data_joins(t2i):
    SIDE.assign(key=SIDE.key + ".png").to_csv("paths.csv", index=False)
    every_use(ImageTextDataModule, "set", BY_KEY | {"table": "paths.csv"}, buckets=8)
    by_id = BY_KEY | {"key": {"id": "key"}}
    every_use(ImageTextDataModule, "m.jsonl", by_id, buckets=8)
    every_use(dm.PromptDataModule, "m.jsonl", by_id)
    t2i("pack", "--data", config(train="0.tar", tokenizer="byt5", **SMALL), "--out", "store")
    every_use(dm.PackedDataModule, "store", BY_KEY)
    stored = records(dm.PackedDataModule("store", join=BY_KEY, prompt_columns={"new": 1}))[3]
    assert bytes((stored["input_ids"][:5] - 3).tolist()) == b"new 3"
    for text in Path("set").glob("*.txt"):
        text.unlink()
    every_use(ImageTextDataModule, "set", BY_KEY | {"table": "paths.csv"}, buckets=8)


def test_joined_captions_are_packed_and_stored_embeddings_refuse_new_ones(t2i, saved):
    source = config(train="0.tar", join=BY_KEY, prompt_columns={"new": 1}, **SMALL)
    assert t2i("pack", "--data", source, "--out", "store", "--pipeline", saved("Flux")[1])[0] == 0
    assert records(dm.PackedDataModule("store"))[2]["prompts"] == "new 2"
    assert len(records(dm.PackedDataModule("store", join=BY_KEY, filters=[["score", ">", 4]]))) == 3
    with pytest.raises(DataError, match="holds embeddings of its captions"):
        epoch(dm.PackedDataModule("store", join=BY_KEY, prompt_columns={"new": 1}))


def test_old_and_new_captions_are_drawn_by_weight():
    weights = {"text": 1, "new": 3}
    data = ImageTextDataModule(
        "m.jsonl", join=BY_KEY | {"key": {"id": "key"}}, prompt_columns=weights, repeats=50, **SMALL
    )
    drawn = Counter(prompt[:3] for batch in epoch(data) for prompt in batch["prompts"])
    assert 0.68 < drawn["new"] / 400 < 0.82
    assert records(data)[1]["captions"] == ["new 1", "old 1"]


def test_a_record_without_a_row_is_an_error_or_dropped_or_kept(caplog):
    pd.concat([SIDE[:6], SIDE[:1].assign(key="7")]).to_csv("side.csv", index=False)

    def prompts(**missing):
        data = ImageTextDataModule(
            "0.tar", join=BY_KEY | missing, prompt_columns={"new": 1}, **SMALL
        )
        return [record["prompts"] for record in records(data).values()]

    with pytest.raises(DataError, match=r"000\.png: .*'000'.*without a match: 2"):
        prompts()
    assert prompts(missing="drop") == [f"new {n}" for n in range(2, 8)]
    assert prompts(missing="keep")[:3] == ["old 0", "old 1", "new 2"]
    assert "left out 2 without a row in side.csv" in caplog.text
    assert "1 rows of" in caplog.text


def test_a_key_that_is_there_twice_is_named():
    pd.concat([SIDE, SIDE[2:3]]).to_csv("side.csv", index=False)
    with pytest.raises(DataError, match=r"line 10: its \"key\", '005', is that of .*line 4 too"):
        epoch(ImageTextDataModule("0.tar", join=BY_KEY, **SMALL))


def test_a_second_table_joins_on_a_column_of_the_first():
    Path("classes.csv").write_text("score,class\n" + "".join(f"{n},{n > 5}\n" for n in range(8)))
    joins = [BY_KEY, {"table": "classes.csv", "key": "score"}]
    seen = valid_indices(epoch(ImageTextDataModule("0.tar", join=joins, balance="class", **SMALL)))
    assert (len(seen), sum(index > 5 for index in seen)) == (8, 4)


def test_a_new_table_reads_no_shard_again_and_is_a_change_of_the_data(http):
    url, uses = f"{http.url}/0.tar", {"prompt_columns": {"new": 1}, "extra_columns": ["score"]}
    ImageTextDataModule(url, **SMALL).plan()
    http.log.clear()
    state = ImageTextDataModule(url, join=BY_KEY, **uses | SMALL).state_dict()
    SIDE.assign(new="newer").to_csv("side.csv", index=False)
    with pytest.raises(DataError, match="changed"):
        ImageTextDataModule(url, join=BY_KEY, **uses | SMALL).load_state_dict(state)
    assert http.sent() < 10


def test_a_side_table_may_call_its_key_source_key(manifest):
    rows = [{"source_key": f"{n}.png", "score": n} for n in reversed(range(50))]
    join = {"table": write_jsonl(Path("side.jsonl"), rows), "key": "source_key"}
    found = records(ImageTextDataModule(manifest, join=join, extra_columns=["score"], buckets=8))
    assert [row["score"] for row in found.values()] == list(range(50))
