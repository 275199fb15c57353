"""Threads against processes inside `Trainer.fit`, where the step competes for the GIL."""

import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from benchmarks.images import ours
from benchmarks.measure import Contender, compare, one_pass


class BusyModel(LightningModule):
    """Like a step on a GPU: Python that launches kernels, then a wait for the device."""

    def __init__(self, python_loops: int, wait: float) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4))
        self.python_loops, self.wait, self.samples = python_loops, wait, 0

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        loss = self.weight
        for _ in range(100):
            loss = loss + 1
            sum(range(self.python_loops // 100))
        time.sleep(self.wait)
        self.samples += len(batch["indices"])
        return loss.sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


def loops_for(seconds: float) -> int:
    began = time.perf_counter()
    for _ in range(100):
        sum(range(50_000))
    return int(5_000_000 * seconds / (time.perf_counter() - began))


def loader_with(data: Any, processes: bool) -> Any:
    loader = data.train_dataloader()
    loader.fetcher.workers.processes = processes
    return loader


def fitting(data: Any, processes: bool, python_loops: int, wait: float) -> Contender:
    loader = loader_with(data, processes)

    def work() -> int:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        model = BusyModel(python_loops, wait)
        Trainer(accelerator="cpu", max_epochs=1, enable_model_summary=False, **quiet).fit(
            model, loader
        )  # type: ignore[arg-type]
        return model.samples

    return {f"{loader.fetcher.workers.count} workers": lambda: work}


def compare_workers(
    title: str, data: Any, kinds: dict[str, bool], steps: list[tuple[float, float]]
) -> None:
    alone = {name: {"": lambda p=p: one_pass(loader_with(data, p))} for name, p in kinds.items()}
    compare(f"{title}, with no model: samples", alone, seconds=4)  # type: ignore[arg-type]
    for busy, wait in steps:
        loops = loops_for(busy)
        contenders = {
            name: fitting(data, processes, loops, wait) for name, processes in kinds.items()
        }
        compare(
            f"{title}, in Trainer.fit, {busy * 1e3:.0f} ms of Python "
            f"and {wait * 1e3:.0f} ms of waiting a step: samples",
            contenders,
        )


def run(photos: list[Path], folder: Path) -> None:
    data, _ = ours(photos, 256, folder, buckets="mar_512")
    compare_workers(
        "JPEG to mar_512", data, {"processes": True, "threads": False}, [(0.03, 0.01), (0.01, 0.03)]
    )
