"""The training loader, with what it must know of CombinedLoader and of the batch size finder."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch import Trainer

from datamodules.datasets.stream import TrainingStream
from datamodules.errors import DataError
from datamodules.load.batch import Batch
from datamodules.modules.progress import cannot_follow_stages, has_ended_cleanly, is_cycled_by
from datamodules.plan.position import Position
from datamodules.runtime.fetcher import BatchFetcher
from datamodules.runtime.loaders import TrainLoader
from datamodules.runtime.passes import Pass
from datamodules.runtime.progress import OwnProgress


class LightningTrainLoader(TrainLoader):
    # Gives the DataModule a state, and makes the loader that goes on from there.
    after_loading: Callable[[Mapping[str, Any]], TrainLoader] | None = None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.after_loading and isinstance(self.progress, OwnProgress):
            loader = self.after_loading(state)
            if (loader.stream.released, loader.stream.stage) != (
                self.stream.released,
                self.stream.stage,
            ):
                self.fetcher, self.stream = loader.fetcher, loader.stream

    def __iter__(self) -> Iterator[Batch]:
        # Only the caller can tell: a loader that is combined need not belong to any Trainer.
        frame = inspect.currentframe()
        caller = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
        if self.stream.stage is not None and cannot_follow_stages(caller, self):
            raise DataError(
                "A Trainer can only follow stages if it has the DataModule, and no other training "
                "data: trainer.fit(model, datamodule=data)."
            )
        if is_cycled_by(caller, self):
            raise DataError(
                'In a CombinedLoader with mode="max_size_cycle", as Lightning makes of a list or '
                "dict of loaders, the shorter one would repeat its batches and could not resume. "
                'Use MixedDataModule, or CombinedLoader(loaders, mode="min_size").'
            )
        del frame, caller  # or it would hold itself, and so the workers
        yield from self.batches()


class TrialLoader(TrainLoader):
    """For the trials of Lightning's tuner, which leave the run's position alone."""

    def __init__(self, fetcher: BatchFetcher, stream: TrainingStream, trainer: Trainer) -> None:
        super().__init__(fetcher, stream, OwnProgress(stream))
        self._trainer = trainer

    def _passes(self, start: Position, stop: int) -> Iterator[Pass]:
        """The longest ones first, since a short step says nothing of the memory that is needed."""
        name, steps = next(super()._passes(start, stop))
        plan = steps()
        return iter([Pass(name, lambda: plan[np.argsort(-plan.table["length"], kind="stable")])])

    def record_count(self) -> int:
        """The finder doubles the batch size until it is this or more, which would be too far.

        So once a trial has passed and the data cannot fill twice its batch, that is the count.
        """
        batching = self.stream.batching
        if has_ended_cleanly(self._trainer):
            doubled = replace(batching, batch_size=2 * batching.batch_size)
            try:
                longest = self.stream.schedule.epoch(0, doubled).table["length"].max()
            except DataError:
                longest = 0
            if longest < doubled.global_batch:
                return batching.batch_size
        return super().record_count() + 1  # after a failed trial, it must be free to go down
