"""A stopped and resumed run is the uninterrupted one."""

import io
import itertools
import json
import shutil
from functools import cache

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from PIL import Image

from datamodules import DataError, ImageTextDataModule, MixedDataModule, MSCOCOFeatureDataModule
from helpers import (
    IS_EARLY_LIGHTNING,
    RANDOM,
    Recorder,
    epoch,
    fit,
    indices_of,
    make_features,
    make_images,
    signature,
    trainer,
    write_jsonl,
)

# With no crop limit, 50 records in batches of 8 make 6 steps; every run below is three epochs long.
SETTINGS = {
    "plain": {"max_epochs": 3},
    "max_steps": {"max_steps": 18},
    "accumulation": {"max_epochs": 3, "accumulate_grad_batches": 4},
    "val_check_interval": {"max_steps": 18, "val_check_interval": 2},
    "val across epochs": {
        "max_epochs": 3,
        "val_check_interval": 4,
        "check_val_every_n_epoch": None,
    },
    "limit_train_batches": {"max_epochs": 3, "limit_train_batches": 4},
    "reload": {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 1},
    "no validation": {"max_steps": 18, "limit_val_batches": 0},
}


def images(manifest, **options):
    return ImageTextDataModule(
        manifest,
        manifest,
        **{"batch_size": 8, "num_workers": 0, "max_crop": None} | RANDOM | options,
    )


class SaveEverywhere(Callback):
    """A checkpoint from each hook, wherever no gradients are waiting to be applied."""

    def __init__(self, folder, only=range(10**6)):
        self.folder, self.paths, self.only, self.numbers = folder, [], only, itertools.count()

    def save(self, trainer, *_):
        done = trainer.fit_loop.epoch_loop.batch_progress.current.processed
        applied = (
            done % trainer.accumulate_grad_batches == 0 or done == trainer.num_training_batches
        )
        if applied and not trainer.sanity_checking and next(self.numbers) in self.only:
            self.paths.append(self.folder / f"{len(self.paths)}.ckpt")
            trainer.save_checkpoint(self.paths[-1], weights_only=False)

    on_train_epoch_start = on_train_batch_start = on_train_batch_end = save
    on_validation_end = on_train_epoch_end = on_train_end = save


def assert_same(model, whole):
    assert model.seen == whole.seen
    assert model.epochs == whole.epochs
    assert torch.equal(model.weight, whole.weight)


@pytest.mark.parametrize("name", SETTINGS)
def test_every_kind_of_stop_resumes_exactly_and_again(manifest, tmp_path, name):
    options = {"limit_val_batches": 1} | SETTINGS[name]
    whole = fit(images(manifest), callbacks=[first := SaveEverywhere(tmp_path / "1")], **options)
    assert len(whole.seen) == (12 if name == "limit_train_batches" else 18)
    for number, path in enumerate(first.paths[: len(first.paths) * 3 // 4]):
        again = SaveEverywhere(tmp_path / f"2-{number}", only=range(number % 5, 999, 17))
        assert_same(fit(images(manifest), path, callbacks=[again], **options), whole)
        for later in again.paths:
            assert_same(fit(images(manifest), later, **options), whole)


@cache
def uninterrupted(manifest):
    return fit(images(manifest), max_steps=18)


@pytest.mark.parametrize("stops", [(3, 5, 14), (6, 12), (5, 6, 7), (1, 17)])
def test_runs_that_max_steps_ends_go_on_with_other_workers(manifest, tmp_path, stops):
    path = None
    for number, stop in enumerate((*stops, 18)):
        model, data = Recorder(), images(manifest, num_workers=(2, None, 0, 1)[number])
        (own := trainer(max_steps=stop)).fit(model, datamodule=data, ckpt_path=path)
        own.save_checkpoint(path := tmp_path / f"{stop}.ckpt")
    assert_same(model, uninterrupted(manifest))


class Crash(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 9:
            raise ZeroDivisionError


def test_a_crash_resumes_from_lightnings_own_checkpoints(manifest, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    if IS_EARLY_LIGHTNING:
        on_exception = [OnExceptionCheckpoint(tmp_path, "step=9")]
    else:
        saver.save_on_exception, on_exception = True, []
    with pytest.raises(ZeroDivisionError):
        fit(
            images(manifest, num_workers=2),
            max_steps=18,
            enable_checkpointing=True,
            callbacks=[saver, *on_exception, Crash()],
        )
    for step in (6, 8, 9):
        resumed = fit(images(manifest, num_workers=2), tmp_path / f"step={step}.ckpt", max_steps=18)
        assert_same(resumed, uninterrupted(manifest))


def stopped(data, path, steps, resume=None):
    (own := trainer(max_steps=steps)).fit(model := Recorder(), datamodule=data, ckpt_path=resume)
    own.save_checkpoint(path)
    return model


def kinds(manifest, folder):
    features = make_features(folder / "features", 20)
    sources = [images(manifest), images(make_images(folder / "small", 11, seed=1))]
    return {
        "latent noise": lambda: MSCOCOFeatureDataModule(
            features, batch_size=4, null_text_ratio=0.3
        ),
        "mix": lambda: MixedDataModule(sources, [1, 1]),
        "pixel budget": lambda: images(
            manifest, buckets=[[(8, 8), (4, 12)], 16], pixels_per_batch=1024
        ),
    }


@pytest.mark.parametrize("kind", ["latent noise", "mix", "pixel budget"])
def test_other_kinds_of_data_resume_exactly(manifest, tmp_path, kind):
    make = kinds(manifest, tmp_path)[kind]
    stopped(make(), "a.ckpt", 3)
    stopped(make(), "b.ckpt", 11, "a.ckpt")
    assert_same(fit(make(), "b.ckpt", max_steps=20), fit(make(), max_steps=20))


def flat(seen):
    return [index for batch in seen for index, _ in batch]


@pytest.mark.parametrize("sizes", [(4, 7, 3), (8, 2, 11), (3, 3, 5), (5, 9, 5)])
def test_after_changes_of_batch_size_the_epoch_is_what_was_not_yet_seen(manifest, sizes, caplog):
    stopped(images(manifest, batch_size=sizes[0]), "a.ckpt", 2)
    stopped(images(manifest, batch_size=sizes[1]), "b.ckpt", 4, "a.ckpt")
    stopped(images(manifest, batch_size=sizes[2]), "c.ckpt", 5, "b.ckpt")
    assert (
        caplog.text.count("global batch has changed")
        == len(set(sizes[:2])) + len(set(sizes[1:])) - 2
    )
    model = fit(data := images(manifest, batch_size=sizes[2]), "c.ckpt", max_epochs=2)
    first, second = (
        [b for b, (e, *_) in zip(model.seen, model.epochs, strict=True) if e == n] for n in (0, 1)
    )
    assert len(set(flat(first))) == len(flat(first)) > 50 - sizes[2]
    assert flat(second) == [index for step in data.plan(1) for index in step.indices[0]]
    assert len(model.evaluated) == 2 * 50
    assert_same(model, fit(images(manifest, batch_size=sizes[2]), "b.ckpt", max_epochs=2))


def test_a_mix_goes_on_with_what_it_had_not_yet_delivered(manifest, tmp_path):
    def mix(size):
        return MixedDataModule([images(manifest), images(other)], [1, 1], batch_size=size)

    def delivered(batches):
        return sorted((int(b["source"][0]), i) for b in batches for i in b["indices"].tolist())

    other = make_images(tmp_path / "small", 14, seed=1)
    first, second = mix(4), mix(2)
    first.setup("fit")
    head = [batch for _, batch in zip(range(5), first.train_dataloader(), strict=False)]
    second.load_state_dict(first.state_dict())
    assert delivered(head + epoch(second)) == delivered(epoch(mix(4)))


def test_resuming_reads_none_of_the_skipped_records(tmp_path):
    path = make_images(tmp_path / "set", 24)
    seen = flat(stopped(images(path, batch_size=4), "a.ckpt", 3).seen)
    for index in seen:
        (tmp_path / f"set/{index}.png").unlink()
    model = fit(
        images(path, batch_size=4, max_bad_fraction=0),
        limit_val_batches=0,
        ckpt_path="a.ckpt",
        max_epochs=1,
    )
    assert sorted(flat(model.seen)) == list(range(24))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 3}, "seed: 0 then, 3 now"),
        ({"buckets": 8}, "buckets: 24x8 16x16 8x24 then, 8x8 now"),
        ({"exclude": ["1.png"]}, "records: 50 then, 49 now"),
    ],
)
def test_changes_are_refused_unless_the_data_may_restart(manifest, change, message):
    before = stopped(images(manifest), "a.ckpt", 8)
    with pytest.raises(DataError, match=message):
        fit(images(manifest, **change), "a.ckpt", max_steps=10)
    trainer().validate(
        Recorder(), datamodule=images(manifest, **change), ckpt_path="a.ckpt", verbose=False
    )

    options = change | {"on_data_change": "restart"}
    with pytest.warns(UserWarning, match="starts afresh"):
        stopped(images(manifest, **options), "b.ckpt", 11, "a.ckpt")
    model = fit(images(manifest, **options), "b.ckpt", max_steps=18)
    assert model.seen == before.seen + fit(images(manifest, **change), max_steps=10).seen


def test_moving_the_data_is_no_change_but_editing_it_is(tmp_path):
    def with_absolute_paths(folder, caption="x"):
        rows = [{"img_path": str(folder / f"{n}.png"), "prompt": caption} for n in range(16)]
        return images(write_jsonl(folder / "m.jsonl", rows), batch_size=4)

    make_images(tmp_path / "here", 16)
    stopped(with_absolute_paths(tmp_path / "here"), "a.ckpt", 1)
    shutil.move(tmp_path / "here", tmp_path / "over there")
    model = fit(with_absolute_paths(tmp_path / "over there"), "a.ckpt", max_epochs=1)
    assert sorted(flat(model.seen)) == list(range(16))
    with pytest.raises(DataError, match="files and captions: not the same then as now"):
        fit(with_absolute_paths(tmp_path / "over there", "y"), "a.ckpt", max_epochs=1)


def test_a_checkpoint_from_before_this_package_starts_afresh(manifest):
    batches = [{"indices": torch.tensor([n])} for n in range(100)]
    (old := trainer(max_steps=40)).fit(
        Recorder(), torch.utils.data.DataLoader(batches, batch_size=None)
    )
    old.save_checkpoint("old.ckpt")
    with pytest.warns(UserWarning, match="no position in the data"):
        model = fit(images(manifest), "old.ckpt", max_steps=58)
    assert model.seen[40:] == uninterrupted(manifest).seen


def test_the_state_is_small_versioned_and_safe_to_load(manifest):
    stopped(images(manifest), "a.ckpt", 2)
    state = torch.load("a.ckpt", weights_only=True)["ImageTextDataModule"]
    assert len(repr(state)) < 2000 and json.loads(json.dumps(state)) == state
    with pytest.raises(DataError, match="version 99"):
        images(manifest).load_state_dict(state | {"version": 99})


@pytest.mark.parametrize("stop", [0, 2, 6, 7])
def test_the_loaders_state_resumes_without_a_trainer(manifest, stop):
    def loader(workers):
        (data := images(manifest, num_workers=workers)).setup("fit")
        return data.train_dataloader()

    def take(own, count):
        batches = (batch for _ in range(9) for batch in own)
        return [signature(next(batches)) for _ in range(count)]

    head = take(first := loader(2), stop)
    torch.save(first.state_dict(), file := io.BytesIO())
    (second := loader(1)).load_state_dict(
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    )
    assert len(second) == 6
    assert head + take(second, 14 - stop) == take(loader(0), 14)


def test_a_loader_given_straight_to_the_trainer_does_not_replay_epochs(manifest):
    def run(path, **options):
        (data := images(manifest)).setup("fit")
        (own := trainer(**options)).fit(
            model := Recorder(), data.train_dataloader(), ckpt_path=path
        )
        own.save_checkpoint("a.ckpt")
        return model

    run(None, max_epochs=1)
    assert flat(run("a.ckpt", max_epochs=3).seen) == flat(uninterrupted(manifest).seen)


def test_looking_at_the_data_during_training_changes_nothing(manifest):
    class Peek(Callback):
        def look(self, trainer, *_):
            assert len(next(iter(trainer.datamodule.train_dataloader()))["indices"]) == 8

        on_fit_start = on_train_epoch_start = on_train_batch_end = on_train_epoch_end = look

    assert_same(fit(images(manifest), max_steps=18, callbacks=[Peek()]), uninterrupted(manifest))


def test_a_datamodule_can_serve_a_second_trainer_and_then_none(manifest):
    fit(data := images(manifest), max_steps=8)
    assert_same(fit(data, max_steps=18), uninterrupted(manifest))
    assert len(set(indices_of(epoch(data)))) == 48


def test_a_map_style_data_set_is_not_read_for_skipped_records():
    class Counting(list):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    read, rows = (
        [],
        Counting({"image": Image.new("RGB", (8, 8)), "text": str(n)} for n in range(12)),
    )
    first = ImageTextDataModule(rows, buckets=8, batch_size=4, num_workers=0)
    seen = flat(stopped(first, "a.ckpt", 2).seen)
    (data := ImageTextDataModule(rows, buckets=8, batch_size=4, num_workers=0)).setup("fit")
    read.clear()
    fit(data, "a.ckpt", max_epochs=1)
    assert sorted(read + seen) == list(range(12))


def test_validating_other_data_does_not_change_what_a_checkpoint_says(manifest):
    def data(**options):
        return ImageTextDataModule(manifest, buckets=8, batch_size=10, num_workers=0, **options)

    (own := trainer(max_steps=2)).fit(model := Recorder(), datamodule=data())
    own.validate(model, datamodule=data(val_fraction=0.2), verbose=False)
    own.save_checkpoint("x.ckpt")
    assert fit(data(), "x.ckpt", max_steps=4).seen == fit(data(), max_steps=4).seen
