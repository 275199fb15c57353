"""The less usual ways to use Lightning, and its neighbours."""

import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader

from datamodules import DataError, ImageTextDataModule, VQGANTokenizationCallback
from helpers import (
    IS_EARLY_LIGHTNING,
    RANDOM,
    Recorder,
    epoch,
    fit,
    indices_of,
    make_images,
    signature,
    signatures,
    trainer,
)
from test_resume import SaveEverywhere, assert_same, flat, images, uninterrupted


class Fetching(Recorder):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def training_step(self, dataloader_iter):
        fetched = [next(dataloader_iter) for _ in range(self.count)]
        return sum(Recorder.training_step(self, batch, n) for batch, n, _ in fetched)

    def validation_step(self, dataloader_iter):
        super().validation_step(*next(dataloader_iter))


@pytest.mark.filterwarnings("ignore:Found `dataloader_iter`")
@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_step_that_fetches_gets_the_same_batches_and_resumes(manifest, tmp_path, count):
    saver = SaveEverywhere(tmp_path)
    whole = fit(images(manifest), model=Fetching(count), max_epochs=3, callbacks=[saver])
    assert whole.seen == uninterrupted(manifest).seen
    assert whole.last["images"].dtype == torch.float32
    assert sorted(whole.evaluated) == sorted([*range(50)] * 3)
    for path in saver.paths[: len(saver.paths) * 2 // 3]:
        assert_same(fit(images(manifest), path, Fetching(count), max_epochs=3), whole)


@pytest.mark.filterwarnings("ignore:Found `dataloader_iter`")
def test_a_step_that_fetches_gets_tokens(manifest, demo):
    def seen(model):
        callbacks = [VQGANTokenizationCallback(demo / "vqgan", keep_images=False)]
        return fit(images(manifest), model=model, max_epochs=1, callbacks=callbacks).seen

    assert seen(Fetching(2)) == seen(Recorder())


class Combining(Recorder):
    def training_step(self, batch, batch_idx):
        self.seen.append(signature(batch["short"]))
        return super().training_step(batch["long"], batch_idx)


class Both(ImageTextDataModule):
    mode = "min_size"

    def train_dataloader(self):
        other = images(self.train, batch_size=16, seed=1).train_dataloader()
        return CombinedLoader({"long": super().train_dataloader(), "short": other}, self.mode)


def test_a_loader_that_would_be_cycled_is_refused(manifest):
    loaders = {n: images(manifest, batch_size=size).train_dataloader() for n, size in SIZES}
    for given in (loaders, CombinedLoader(loaders, "max_size_cycle")):
        with pytest.raises(DataError, match=r"max_size_cycle.*MixedDataModule"):
            trainer(max_epochs=1).fit(Combining(), given)


SIZES = (("long", 8), ("short", 16))


def test_loaders_combined_by_the_shortest_resume_exactly(manifest, tmp_path):
    def data():
        return Both(manifest, batch_size=8, num_workers=0, **RANDOM)

    saver = SaveEverywhere(tmp_path)
    whole = fit(data(), model=Combining(), max_epochs=3, callbacks=[saver])
    assert whole.last["images"].dtype == torch.float32
    assert len({repr(batch) for batch in whole.seen}) == len(whole.seen) == 18
    for path in saver.paths[:-4]:
        assert_same(fit(data(), path, Combining(), max_epochs=3), whole)


@pytest.mark.parametrize("stops", [(4, 18), (3, 6, 8, 9, 18), (2, 2, 18)])
def test_a_second_fit_goes_on_inside_the_epoch(manifest, stops):
    own, model, data = trainer(max_steps=1), Recorder(), images(manifest)
    for stop in stops:
        own.fit_loop.epoch_loop.max_steps = stop
        own.fit(model, datamodule=data)
    assert (model.seen, model.epochs) == (
        uninterrupted(manifest).seen,
        uninterrupted(manifest).epochs,
    )


class Tunable(Recorder):
    lr, most = 0.05, 1000

    def training_step(self, batch, batch_idx):
        assert "image_tokens" in batch
        if len(batch["indices"]) > self.most:
            raise RuntimeError("CUDA out of memory.")
        return super().training_step(batch, batch_idx)


def with_tokens(demo, *callbacks, **options):
    return trainer(callbacks=[VQGANTokenizationCallback(demo / "vqgan"), *callbacks], **options)


def test_lr_find_has_tokens_and_leaves_the_stream_alone(manifest, demo):
    own, model, data = with_tokens(demo, max_epochs=2), Tunable(), images(manifest)
    found = Tuner(own).lr_find(model, datamodule=data, num_training=9, early_stop_threshold=None)
    assert len(found.results["loss"]) == 9
    own.fit(model, datamodule=data)
    assert flat(model.seen) == flat(uninterrupted(manifest).seen[:12])


@pytest.mark.parametrize(
    ("mode", "most", "expected"),
    [
        ("power", 1000, [32]),
        ("power", 20, [16]),
        ("binsearch", 21, [19, 21]),
        ("binsearch", 99, [30, 32]),
    ],
)
def test_scale_batch_size_stays_within_the_data_and_the_memory(
    manifest, demo, mode, most, expected
):
    own, model, data = with_tokens(demo, max_epochs=1), Tunable(), images(manifest)
    model.most = most
    found = Tuner(own).scale_batch_size(model, datamodule=data, mode=mode)
    assert found == data.batch_size in expected  # some releases take a margin off a search
    own.fit(model, datamodule=data)
    assert flat(model.seen) == indices_of(epoch(images(manifest, batch_size=found)))


@pytest.mark.parametrize(("most", "expected"), [(1000, 16), (12, 8)])
def test_scale_batch_size_is_not_misled_by_short_steps(manifest, demo, most, expected):
    (model := Tunable()).most = most
    tuner, data = Tuner(with_tokens(demo, max_epochs=1)), images(manifest, max_crop=0.25)
    assert tuner.scale_batch_size(model, datamodule=data, steps_per_trial=1) == expected


@pytest.mark.parametrize("finder", [BatchSizeFinder, LearningRateFinder])
def test_finders_as_callbacks_are_followed_by_whole_epochs(manifest, demo, finder):
    if finder is LearningRateFinder and IS_EARLY_LIGHTNING:
        pytest.skip("its callback leaves the loop in its last epoch")
    model, data = Tunable(), images(manifest)
    with_tokens(demo, finder(), max_epochs=2).fit(model, datamodule=data)
    assert flat(model.seen) == [n for e in (0, 1) for step in data.plan(e) for n in step.indices[0]]


def test_scale_batch_size_refuses_pixels_per_batch(manifest):
    with pytest.raises(DataError, match="pixels_per_batch replaces"):
        Tuner(trainer()).scale_batch_size(
            Recorder(), datamodule=images(manifest, pixels_per_batch=999)
        )


def test_a_strategy_may_wrap_the_loaders_as_xlas_does(manifest):
    class Wrapper:
        def __init__(self, loader):
            self._loader, self.dataset = loader, loader.dataset

        def __len__(self):
            return len(self._loader)

        def __iter__(self):
            yield from list(self._loader)  # it reads ahead

    class Wrapping(SingleDeviceStrategy):
        def process_dataloader(self, dataloader):
            assert len(dataloader.dataset) == 50
            return Wrapper(dataloader)

    (own := trainer(max_steps=8, strategy=Wrapping())).fit(Recorder(), datamodule=images(manifest))
    own.save_checkpoint("a.ckpt")
    resumed = fit(images(manifest), "a.ckpt", max_steps=18, strategy=Wrapping())
    assert_same(resumed, uninterrupted(manifest))


def test_accelerate_skips_batches_without_reading_them(tmp_path):
    from accelerate import skip_first_batches

    path = make_images(tmp_path / "set", 50)
    twin = images(path)
    expected = [epoch(twin) for _ in range(3)]
    for index in indices_of(expected[1][:2]):
        (tmp_path / f"set/{index}.png").rename(tmp_path / f"{index}.png")
    loader = images(path, max_bad_fraction=0).train_dataloader()
    loader.set_epoch(1)
    rest = skip_first_batches(loader, 2)
    assert len(rest) == 4
    assert signatures(rest) == signatures(expected[1][2:])
    for moved in tmp_path.glob("*.png"):
        moved.rename(tmp_path / "set" / moved.name)
    assert signatures(loader) == signatures(expected[2])
