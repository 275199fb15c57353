"""A LoRA run's many short epochs: the share of the time that is lost where they begin."""

import time
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from benchmarks.images import write_manifest
from datamodules import ImageTextDataModule

PHOTOS, BATCH, STEP_SECONDS, EPOCHS = 24, 8, 0.2, 16


class WaitingModel(LightningModule):
    """Its step waits, as for a device.

    It notes the time from each step's end to the next's start.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.ended = torch.nn.Parameter(torch.zeros(1)), 0.0
        self.gaps: dict[bool, list[float]] = {True: [], False: []}  # by whether an epoch begins

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> torch.Tensor:
        if self.current_epoch:  # the first one starts the workers
            self.gaps[batch_idx == 0].append(time.perf_counter() - self.ended)
        time.sleep(STEP_SECONDS)
        self.ended = time.perf_counter()
        return self.weight.sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.0)


def run(photos: list[Path], folder: Path) -> None:
    rows = [{"image": path, "text": "a photo"} for path in photos[:PHOTOS]]
    manifest = write_manifest(folder / "photos.jsonl", rows)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = Trainer(accelerator="cpu", max_epochs=EPOCHS, **dict.fromkeys(quiet, False))
    data = ImageTextDataModule(manifest, buckets="mar_512", batch_size=BATCH)
    trainer.fit(model := WaitingModel(), datamodule=data)
    firsts, others = model.gaps[True], model.gaps[False]
    seconds = sum(firsts + others) + STEP_SECONDS * len(firsts + others)
    lost = (mean(firsts) - mean(others)) * len(firsts) / seconds
    print(f"\n{PHOTOS} photos to mar_512 in batches of {BATCH}, with a step of {STEP_SECONDS:g} s")
    print(
        f"  {lost:.1%} of the time is lost where epochs begin: a first batch comes after "
        f"{mean(firsts) * 1e3:.0f} ms, and any other after {mean(others) * 1e3:.0f} ms"
    )
