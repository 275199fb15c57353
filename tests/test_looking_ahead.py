"""Workers go on into the next epoch and the next validation, and that changes no batch."""

import gc
import time
from pathlib import Path

import psutil
import pytest
from lightning.pytorch import Callback

from datamodules import ImageTextDataModule
from helpers import RANDOM, fit, signatures


def noted(prompt, context):
    with open("loaded", "a") as file:
        print(context.training, file=file)
    return prompt


def loaded(training):
    return Path("loaded").read_text().split().count(str(training))


def images(manifest, workers, **options):
    options |= {"batch_size": 25, "num_workers": workers, "buckets": 8}
    return ImageTextDataModule(manifest, manifest, **RANDOM | options)


def test_the_next_epoch_and_validation_are_loaded_before_they_are_asked_for(manifest):
    class Waiter(Callback):
        def on_train_epoch_end(self, trainer, model):
            deadline = time.monotonic() + 60
            while trainer.current_epoch == 0 and (loaded(True) < 100 or loaded(False) <= 150):
                assert time.monotonic() < deadline
                time.sleep(0.02)

    fit(images(manifest, 2, prompt_transform=noted), max_epochs=2, callbacks=[Waiter()])
    assert loaded(True) == 100  # and nothing of an epoch that never comes


@pytest.mark.parametrize("workers", [None, 1, 3])
def test_any_order_of_epochs_gives_the_same_batches(manifest, workers):
    def batches(loader):
        found = []
        for epoch, steps in ((0, 2), (1, 2), (2, 2), (3, 1), (4, 2), (9, 2), (10, 2), (10, 2)):
            loader.set_epoch(epoch)
            found += signatures(batch for _, batch in zip(range(steps), loader, strict=False))
        return found

    assert batches(images(manifest, workers).train_dataloader()) == batches(
        images(manifest, 0).train_dataloader()
    )


def test_workers_that_are_ahead_end_with_their_loader(manifest):
    before = set(psutil.Process().children())
    loader = images(manifest, 2).train_dataloader()
    assert [len(list(loader)) for _ in range(3)] == [2, 2, 2]
    workers = set(psutil.Process().children()) - before
    del loader
    gc.collect()
    assert len(workers) == 2 and not psutil.wait_procs(workers, timeout=30)[1]
