"""StagedDataModule: other data, buckets or batches from a given optimiser step on."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

import lab
from datamodules import (
    DataError,
    EncodeCallback,
    ImageTextDataModule,
    MixedDataModule,
    MSCOCOFeatureDataModule,
    StagedDataModule,
)
from helpers import Recorder, fit, make_features, make_images, signatures, trainer, write_jsonl
from processes import run
from test_resume import SaveEverywhere, assert_same, flat


def stage(manifest, size, batch_size, **options):
    options = {"crop": "random", "num_workers": 0} | options
    return ImageTextDataModule(manifest, manifest, buckets=size, batch_size=batch_size, **options)


def growing(manifest, steps=(2, 3), last=16, **options):
    stages = [stage(manifest, 8, 5), stage(manifest, 12, 2), stage(manifest, last, 4)]
    return StagedDataModule(stages, list(steps), **options)


class Sizes(Callback):
    def __init__(self):
        self.trained, self.validated = [], []

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.trained.append((trainer.global_step, batch["images"].shape[-1], len(batch["indices"])))

    def on_validation_batch_start(self, trainer, model, batch, batch_idx, dataloader_idx=0):
        self.validated.append((trainer.global_step, batch["images"].shape[-1]))


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_stage_changes_at_its_optimiser_step_and_goes_on_with_unseen_records(
    manifest, accumulation
):
    options = {"accumulate_grad_batches": accumulation, "limit_val_batches": 1}
    model = fit(
        growing(manifest, [2, 2], num_workers=1),
        max_epochs=2,
        callbacks=[sizes := Sizes()],
        **options,
    )
    changes = [(0, 8, 5), (1, 8, 5), (2, 12, 2), (3, 12, 2), (4, 16, 4)]
    first = [own for own in changes for _ in range(accumulation)][: 4 * accumulation + 1]
    assert sizes.trained[: len(first)] == first
    epochs = [
        flat(b for b, (e, *_) in zip(model.seen, model.epochs, strict=True) if e == n)
        for n in (0, 1)
    ]
    assert (
        len(set(epochs[0])) == len(epochs[0]) > 46 and len(set(epochs[1])) == len(epochs[1]) == 48
    )
    assert [size for _, size in sizes.validated] == [16, 16]


def test_validation_uses_the_present_stage(manifest):
    options = {"val_check_interval": 2, "check_val_every_n_epoch": None, "limit_val_batches": 1}
    fit(growing(manifest, [3, 2]), max_steps=6, callbacks=[sizes := Sizes()], **options)
    assert sizes.validated == [(2, 8), (4, 12), (6, 16)]


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ((2, 3), {"max_steps": 16}),
        ((10, 2), {"max_steps": 15, "reload_dataloaders_every_n_epochs": 1}),  # as an epoch ends
        ((9, 1), {"max_steps": 13}),  # too little is left for the last stage's batch
        ((2, 2), {"max_steps": 8, "accumulate_grad_batches": 3}),
    ],
)
def test_every_checkpoint_resumes_exactly(manifest, tmp_path, steps, options):
    options |= {"limit_val_batches": 1}
    whole = fit(
        growing(manifest, steps), callbacks=[saver := SaveEverywhere(tmp_path / "1")], **options
    )
    for number, path in enumerate(saver.paths[:-4]):
        again = [SaveEverywhere(tmp_path / f"2-{number}", only=(1, 5))] * (number % 6 == 4)
        assert_same(fit(growing(manifest, steps), path, callbacks=again, **options), whole)
        for later in again[0].paths if again else ():
            assert_same(fit(growing(manifest, steps), later, **options), whole)


def test_later_stages_may_be_edited_or_added_before_they_begin(manifest):
    for data, stop in ((growing(manifest), 5), (stage(manifest, 8, 5), 2)):
        (own := trainer(max_steps=stop)).fit(Recorder(), datamodule=data)
        own.save_checkpoint("a.ckpt")
        resumed = fit(growing(manifest, last=4), "a.ckpt", max_steps=9)
        assert resumed.seen == fit(growing(manifest, last=4), max_steps=9).seen
    with pytest.raises(DataError, match="seed: 0 then, 1 now"):
        fit(growing(manifest, [4, 1], seed=1), "a.ckpt", max_steps=9)


def test_one_data_set_after_another_a_mix_and_a_subclass(manifest, tmp_path):
    rows = [{"img_path": f"{n}.png", "prompt": f"other {n}"} for n in range(12)]
    other = write_jsonl(make_images(tmp_path / "other", 12, seed=1), rows)
    mix = MixedDataModule([stage(manifest, 8, 2), stage(other, 8, 2)], [1, 1], num_workers=0)
    stages = [
        stage(manifest, 8, 10),
        lab.Inverting(other, buckets=8, batch_size=4, num_workers=0),
        mix,
    ]
    data = StagedDataModule(stages, [3, 3])
    model = fit(data, max_steps=6)
    assert sorted(flat(model.seen[3:])) == list(range(12)) and model.epochs[5][:2] == [0, 5]
    plain = next(own for own in stage(other, 8, 12).val_dataloader())["images"][
        model.last["indices"]
    ]
    assert torch.allclose(model.last["images"], 1 - plain / 127.5, atol=1e-6)
    assert "source" in fit(data, max_steps=7).last and data.stage == 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"train": "absent.jsonl"}, "Stage 1: .*absent.jsonl"),
        ({"batch_size": 99}, "Stage 1: .*fewer than one global batch"),
        ({"image_root": "."}, "Stage 1: "),
        ({"buckets": 10}, "10x10 is not a multiple"),
    ],
)
def test_a_mistake_in_the_last_stage_shows_at_set_up(manifest, mistake, message):
    last = ImageTextDataModule(**{"train": manifest, "buckets": 8, "batch_size": 2} | mistake)
    data = StagedDataModule([stage(manifest, 8, 2), last], [1000])
    with pytest.raises(DataError, match=message):
        fit(data, max_steps=1, callbacks=[EncodeCallback(lab.Patches())])


def test_a_loop_of_ones_own_counts_batches_and_plan_agrees(manifest):
    def take(data, count):
        loader = data.train_dataloader()
        return signatures(islice((batch for _ in range(9) for batch in loader), count))

    whole = take(growing(manifest), 20)
    planned = [
        step.indices[0].tolist() for epoch in (0, 1) for step in growing(manifest).plan(epoch)
    ]
    assert [flat([batch]) for batch in whole] == planned[:20]
    for stop in (2, 3, 5, 13):
        head = take(first := growing(manifest), stop)
        (second := growing(manifest)).load_state_dict(first.state_dict())
        assert head + take(second, 20 - stop) == whole
    with pytest.raises(DataError, match="only follow stages if it has the DataModule"):
        trainer(max_steps=1).fit(Recorder(), growing(manifest).train_dataloader())


def test_a_checkpoint_holds_the_stages_and_validates_on_its_own(manifest):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=4)
    fit(growing(manifest), max_steps=4, enable_checkpointing=True, callbacks=[saver])
    data = StagedDataModule.load_from_checkpoint("step=4.ckpt")
    trainer().validate(model := Recorder(), datamodule=data, ckpt_path="step=4.ckpt", verbose=False)
    assert model.last["images"].shape[-1] == 12


def test_the_bundled_config_trains_on_two_ranks_and_is_shown_by_the_tools(with_demo, t2i):
    staged = ("--data", "staged", "--data.steps", "[2]", "--data.num_workers", 0)
    ddp = ("--config", "ddp", "--trainer.devices", 2, "--trainer.accelerator", "cpu")
    output = run("-m", "datamodules", "train", *staged, *ddp, "--trainer.max_steps", 4, ranks=2)
    assert output.count("Stage 1 begins: 0 records added and 0 removed") == 1
    report = json.loads(t2i("plan", *staged, "--json")[1])
    assert [own["first_step"] for own in report["stages"]] == [0, 2]
    assert t2i("preview", *staged, "--step", 1, "--batches", 2)[0] == 0
    last = next(Path("runs").rglob("last.ckpt"))
    assert t2i("preview", *staged, "--ckpt_path", last)[0] == 0
    assert "--stage N" in t2i("check", *staged)[1] and t2i("check", *staged, "--stage", 1)[0] == 0


def test_other_data_with_the_same_file_names_is_not_skipped(tmp_path):
    stages = [
        MSCOCOFeatureDataModule(make_features(tmp_path / own, 12), batch_size=1) for own in "ab"
    ]
    assert sorted(flat(fit(StagedDataModule(stages, [8]), max_epochs=1).seen[8:])) == list(
        range(12)
    )


@pytest.mark.parametrize(("steps", "limit"), [(9, 1.0), (4, 0.5)])
def test_an_epoch_that_a_new_stage_cuts_short_is_validated(manifest, steps, limit):
    data = StagedDataModule([stage(manifest, 8, 5), stage(manifest, 16, 10)], [steps])
    options = {"limit_train_batches": limit, "limit_val_batches": 1}
    model = fit(data, max_epochs=2, callbacks=[sizes := Sizes()], **options)
    ends = [sum(epoch <= n for epoch, *_ in model.epochs) for n in (0, 1)]
    assert [step for step, _ in sizes.validated] == ends


def test_a_validation_interval_that_a_later_stage_never_reaches_is_refused(manifest):
    data = StagedDataModule([stage(manifest, 8, 2), stage(manifest, 16, 10)], [2])
    with pytest.raises(DataError, match="Stage 1: val_check_interval=6 is more than"):
        fit(data, max_steps=1, val_check_interval=6)


def test_a_second_fit_goes_on_in_its_stage(manifest):
    (own := trainer(max_steps=4)).fit(model := Recorder(), datamodule=growing(manifest))
    own.fit_loop.epoch_loop.max_steps = 9
    own.fit(model, datamodule=growing(manifest))
    assert model.seen == fit(growing(manifest), max_steps=9).seen
