"""What `train_dataloader()` and its siblings return.

They are plain iterables, not DataLoaders, so Lightning and Fabric leave their sharding alone.
"""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist

from datamodules.batch import Batch
from datamodules.errors import DataError
from datamodules.load.split import Loaded, Split
from datamodules.load.workers import Workers
from datamodules.modules import ranks
from datamodules.modules.budget import Budget
from datamodules.modules.position import Position, Run
from datamodules.modules.progress import TrainerProgress
from datamodules.plan.steps import Plan, Step


@dataclass(frozen=True)
class StepLoader:
    """The function that workers run."""

    splits: Mapping[int, Split]
    rank: int
    training: bool
    mixed: bool

    def __call__(self, step: Step) -> Loaded:
        batch, problems = self.splits[step.source].load(step, self.rank, self.training)
        if self.mixed:
            batch["source"] = np.full_like(batch["indices"], step.source)
        return Loaded(batch, problems)


class Feed:
    """Turns plans into this rank's batches."""

    def __init__(self, splits: Mapping[int, Split], workers: Workers, budget: Budget) -> None:
        self.splits, self.workers, self.budget = splits, workers, budget
        self.seconds_waited, self._knows_ranks = 0.0, ranks.is_distributed()

    def batches(self, plan: Plan) -> Iterator[Batch]:
        if ranks.is_distributed() and dist.get_world_size() > 1 and not self._knows_ranks:
            raise DataError(
                "This loader was made before the ranks were started, so all of them would get the "
                "same batches. Pass the DataModule: trainer.fit(model, datamodule=data)."
            )
        asked = time.perf_counter()
        results = self.workers.map(plan)
        for (batch, problems), source in zip(results, plan.table["source"], strict=True):
            self.budget.spend(self.splits[source], problems)
            for key, value in batch.items():
                if isinstance(value, np.ndarray):
                    tensor = torch.from_numpy(value)
                    batch[key] = tensor.pin_memory() if self.workers.pin_to else tensor
            self.seconds_waited += time.perf_counter() - asked
            yield cast(Batch, batch)
            asked = time.perf_counter()


class EvalLoader:
    def __init__(self, feed: Feed, plan: Plan) -> None:
        self.feed, self.plan = feed, plan

    def __len__(self) -> int:
        return len(self.plan)

    def __iter__(self) -> Iterator[Batch]:
        return self.feed.batches(self.plan)


class OwnProgress:
    """The position when there is no Trainer to follow."""

    def __init__(self) -> None:
        self.move_to(Position())

    def move_to(self, position: Position) -> None:
        self._reached = self._next = position

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._next.epoch:
            self.move_to(Position(epoch))

    def start(self) -> Position:
        self._reached, self._next = self._next, Position(self._next.epoch + 1)
        return self._reached

    def limit(self) -> float:
        return math.inf

    def note(self, position: Position) -> None:
        self._reached = position

    def reached(self) -> Position:
        return self._reached


class TrainLoader:
    """Each pass is the next epoch, or the rest of the one that a loaded state was in."""

    def __init__(self, feed: Feed, run: Run, progress: OwnProgress | TrainerProgress) -> None:
        self.feed, self.run, self.progress = feed, run, progress

    def __len__(self) -> int:
        return self.run.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        # A generator, because Lightning makes its first iterator before it knows where it is.
        start, length = self.progress.start(), len(self)
        plan = self.run.rest(start)[: max(0, int(min(length, self.progress.limit())) - start.step)]
        for step, batch in enumerate(self.feed.batches(plan), start.step + 1):
            self.progress.note(replace(start, step=step, finished=step == length))
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. It is the same on every rank."""
        return self.run.save(self.progress.reached())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if isinstance(self.progress, OwnProgress):
            self.progress.move_to(self.run.restore(state) or Position())

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that epoch, keeping a loaded position in it. It is never required."""
        if isinstance(self.progress, OwnProgress):
            self.progress.set_epoch(epoch)

    @property
    def sampler(self) -> "TrainLoader":
        """For loops, Lightning's among them, that call `loader.sampler.set_epoch`."""
        return self
