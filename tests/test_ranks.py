"""Two real processes with gloo, under a stock Trainer."""

import json
import shutil
from pathlib import Path

import pytest

from helpers import (
    REPO,
    Recorder,
    epoch,
    fit,
    make_images,
    on_two_nodes,
    records,
    signatures,
    trainer,
)
from processes import run
from ranks_script import customised, every_kind, images

SCRIPT = REPO / "tests/ranks_script.py"


@pytest.fixture(autouse=True)
def data_set(tmp_path):
    make_images(tmp_path / "set", 51)


def reports(name):
    return [json.loads(Path(f"{name}-{rank}.json").read_text()) for rank in (0, 1)]


def global_batches(name):
    first, second = reports(name)
    return [one + other for one, other in zip(first["seen"], second["seen"], strict=True)]


def evaluated(name):
    return sorted(index for report in reports(name) for index in report["evaluated"])


def test_every_datamodule_is_sharded_and_evaluated_exactly(with_demo):
    run(SCRIPT, "shards", ranks=2)
    for name, data in every_kind(batch_size=6, num_workers=0).items():
        alone = fit(data, max_epochs=1)
        assert global_batches(name) == alone.seen, name
        assert evaluated(name) == sorted(alone.evaluated), name
        if name != "mix":
            delivered = [index for batch in global_batches(name) for index, _ in batch]
            data.batch_size = 1
            assert len(set(delivered)) == len(delivered) > len(data.plan()) - 6
            assert evaluated(name) == list(records(data))
    assert global_batches("unsampled") == fit(images(batch_size=8), max_epochs=1).seen
    assert evaluated("validate") == evaluated("test") == evaluated("predict") == list(range(51))


def test_sigkill_then_resume_on_the_same_ranks_and_on_others():
    run(SCRIPT, "killed", succeeds=False)
    (own := trainer(max_steps=3)).fit(before := Recorder(), datamodule=images(batch_size=5))
    own.save_checkpoint("single.ckpt")
    output = run(SCRIPT, "resumed", ranks=2)
    assert global_batches("resumed")[8:] == global_batches("whole")[8:]
    assert reports("resumed")[0]["weight"] == reports("whole")[0]["weight"]

    alone = fit(images(batch_size=8), "step=8.ckpt", max_epochs=3)
    assert alone.seen[8:] == global_batches("whole")[8:]

    seen = [index for batch in before.seen + global_batches("elastic")[3:] for index, _ in batch]
    assert len(set(seen)) == len(seen) == 15 + 32
    assert output.count("global batch has changed") == 1


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("rank_raises", "ZeroDivisionError"),
        ("worker_dies", "DataLoader worker"),
        ("made_too_early", "same batches"),
    ],
)
def test_a_failure_on_one_rank_leaves_none_waiting(scenario, message):
    assert message in run(SCRIPT, scenario, succeeds=False)


def test_ranks_count_bad_records_together():
    (data := images()).setup("fit")
    first, second = data.plan(world_size=2)[:2]
    for index in (*first.indices[0, :3], *second.indices[1, :2]):  # each rank alone is within 4
        Path(f"set/{index}.png").write_bytes(b"")
    assert "5 of the 51 records" in run(SCRIPT, "too_many_bad", succeeds=False)


def test_ddp_spawn_with_spawned_workers():
    run(SCRIPT, "spawned")
    assert global_batches("spawn") == fit(images(batch_size=8), max_epochs=1).seen


def test_two_nodes_train_on_their_own_copies_and_notice_a_stale_one():
    lines = Path("set/train.jsonl").read_text().splitlines(keepends=True)
    for node in (0, 1):
        shutil.copytree("set", f"node{node}/set")
        Path(f"node{node}/set/stale.jsonl").write_text("".join(lines[node:]))
    Path("node0/set/only_on_node_0.jsonl").write_text("".join(lines))
    for output in on_two_nodes(SCRIPT, "nodes"):
        assert "records: 51 on rank 0, 50 on rank 1" in output
        assert "node1/set/only_on_node_0.jsonl: no such file" in output
    assert global_batches("nodes") == fit(images(batch_size=8), max_epochs=1).seen


def test_fabric_shards_and_resumes():
    run(SCRIPT, "fabric", ranks=2)
    assert global_batches("fabric") == signatures(epoch(images(batch_size=8)))


def test_a_labs_own_options_hold_on_two_ranks():
    output = run(SCRIPT, "custom", ranks=2)
    assert global_batches("custom") == fit(customised(batch_size=8), max_epochs=1).seen
    steps = [step for n in (0, 1) for step in customised(max_crop=0.1).plan(n, 2)]
    assert [[n for n, _ in batch] for batch in global_batches("short")] == [
        step.indices.ravel().tolist() for step in steps
    ]
    assert evaluated("prompts") == list(range(11))
    assert "stay frozen" in output
    assert "stale copy" not in output
