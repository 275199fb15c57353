"""What `train_dataloader()` and its siblings return.

They are plain iterables, not DataLoaders, so Lightning and Fabric leave their sharding alone.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, count, repeat, takewhile
from typing import Any

from datamodules.datasets.stream import TrainingStream
from datamodules.load.batch import Batch
from datamodules.plan.position import Position
from datamodules.plan.steps import Plan
from datamodules.runtime.fetcher import BatchFetcher
from datamodules.runtime.lookalike import DataLoaderLookalike
from datamodules.runtime.passes import Pass
from datamodules.runtime.progress import OwnProgress, Progress


class EvalLoader(DataLoaderLookalike):
    def __init__(self, fetcher: BatchFetcher, plan: Plan, comes_again: bool) -> None:
        """If it `comes_again`, as validation does, a pass's first batches are loaded in advance."""
        self.fetcher, self.plan, self._comes_again = fetcher, plan, comes_again

    def __len__(self) -> int:
        return len(self.plan)

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def batches(self, skip: int = 0) -> Iterator[Batch]:
        plan = self.plan
        later = repeat(Pass(0, lambda: plan)) if self._comes_again else ()
        return self.fetcher.batches(Pass(skip, lambda: plan[skip:]), later)


class TrainLoader(DataLoaderLookalike):
    """Each pass is the next epoch, or the rest of the one that a loaded state was in."""

    def __init__(self, fetcher: BatchFetcher, stream: TrainingStream, progress: Progress) -> None:
        self.fetcher, self.stream, self.progress = fetcher, stream, progress

    def __len__(self) -> int:
        return self.stream.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def batches(self, skip: int = 0) -> Iterator[Batch]:
        # A generator, because Lightning makes its first iterator before it knows where it is.
        start, length = self.progress.start(self.stream), self.stream.steps_per_epoch
        start = replace(start, step=max(start.step, skip))
        stop = int(min(length, self.progress.limit()))
        passes = self._passes(start, stop)
        for step, batch in enumerate(self.fetcher.batches(next(passes), passes), start.step + 1):
            self.progress.note(replace(start, step=step, finished=step == length))
            yield batch

    def _passes(self, start: Position, stop: int) -> Iterator[Pass]:
        """The one that is asked for, and then those that are expected."""
        last = self.progress.last_epoch(start.epoch)
        later = map(Position, takewhile(lambda epoch: epoch <= last, count(start.epoch + 1)))
        return map(partial(_pass_from, self.stream, stop), chain([start], later))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out. It is the same on every rank."""
        return self.progress.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A Trainer's progress does its own loading."""

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that epoch, keeping a loaded position in it. It is never required."""
        if isinstance(self.progress, OwnProgress):
            self.progress.set_epoch(epoch)


def _pass_from(stream: TrainingStream, stop: int, start: Position) -> Pass:
    name = (start.epoch, start.step, stop, start.history, start.carried is None)
    return Pass(name, lambda: stream.rest(start)[: max(0, stop - start.step)])
