"""What commit 3252769 stored opens whole, and means what it meant."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from datamodules import StagedDataModule
from helpers import REPO, Recorder, signatures, trainer
from second_release import (
    STOP,
    ReleasedRecorder,
    every_kind,
    on_its_ranks,
    own_trainer,
    run_on,
    with_released_keys,
)


@pytest.fixture(autouse=True)
def copy(tmp_path):
    shutil.copytree(REPO / "tests/fixtures/second_release", tmp_path, dirs_exist_ok=True)


def expected(kind):
    return json.loads(Path("batches.json").read_text())[kind]


def test_a_run_whose_references_now_come_otherwise_goes_on_with_the_unseen_records():
    data, model = every_kind()["other_references"], Recorder()
    trainer(max_epochs=1).fit(model, datamodule=data, ckpt_path="checkpoints/other_references.ckpt")
    assert model.seen[:STOP] == expected("other_references")[0]["trained"][:STOP]
    by_step = [{index for index, _ in step} for step in model.seen]
    assert sorted(index for step in by_step for index in step) == list(range(20))


@pytest.mark.parametrize("kind", sorted(every_kind().keys() - {"other_references"}))
def test_a_checkpoint_goes_on_with_the_same_batches(kind):
    assert on_its_ranks(run_on, kind, f"checkpoints/{kind}.ckpt") == expected(kind)


def test_its_rules_are_said_once_and_outlast_a_second_resume(caplog):
    data, own = every_kind()["val_fraction"], own_trainer("val_fraction", 5)
    own.fit(ReleasedRecorder(), datamodule=data, ckpt_path="checkpoints/val_fraction.ckpt")
    own.save_checkpoint("later.ckpt")
    assert [run_on("val_fraction", "later.ckpt")] == expected("val_fraction")
    assert caplog.text.count("goes on as it began") == 1


def test_validating_its_checkpoint_takes_the_records_that_it_held_out():
    data, model = every_kind()["val_fraction"], Recorder()
    trainer().validate(model, datamodule=data, ckpt_path="checkpoints/val_fraction.ckpt")
    predicted = [index for batch in expected("val_fraction")[0]["predicted"] for index, _ in batch]
    assert set(model.evaluated) >= set(predicted)


def test_a_loader_of_ones_own_takes_its_state():
    (data := every_kind()["val_fraction"]).setup("fit")
    loader = data.train_dataloader()
    loader.load_state_dict(torch.load("checkpoints/val_fraction.ckpt")["ImageTextDataModule"])
    found = signatures(with_released_keys(data.on_after_batch_transfer(own)) for own in loader)
    assert found and found == expected("val_fraction")[0]["trained"][STOP:][: len(found)]


def test_its_hold_out_outlasts_a_change_of_options_and_of_stage():
    def held_out(data, checkpoint):
        (own := own_trainer("val_fraction", 6)).fit(
            Recorder(), datamodule=data, ckpt_path=checkpoint
        )
        return own, sorted(
            index for batch in data.val_dataloader() for index in batch["indices"].tolist()
        )

    first = "checkpoints/val_fraction.ckpt"
    own, before = held_out(every_kind()["val_fraction"], first)
    own.save_checkpoint("later.ckpt")
    data = every_kind()["val_fraction"]
    data.seed, data.on_data_change = 99, "continue"
    assert held_out(data, "later.ckpt")[1] == before
    data = StagedDataModule([every_kind()["val_fraction"] for _ in range(2)], [STOP + 1])
    assert held_out(data, first)[1] == before and data.stage == 1
