"""StagedDataModule, whose training loader changes its data between two optimiser steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from datamodules.datasets.base import Dataset, Options
from datamodules.datasets.description import describe
from datamodules.datasets.stages import StagedOptions, Stages
from datamodules.datasets.stream import ROSTER, STAGE, TrainingStream
from datamodules.errors import DataError
from datamodules.load.batch import Batch
from datamodules.modules.hooks import BATCH_HOOKS, SETUP_HOOKS, overridden
from datamodules.modules.kinds import OfAnyKind, as_modules
from datamodules.modules.loaders import LightningTrainLoader
from datamodules.modules.progress import TrainerProgress, check_val_interval, has_batch_size_finder
from datamodules.plan.steps import Step
from datamodules.runtime import ranks
from datamodules.runtime.loaders import TrainLoader
from datamodules.runtime.progress import OwnProgress

_AFTER_TRANSFER = "on_after_batch_transfer"


class StagedDataModule(OfAnyKind, StagedOptions):
    """DataModules one after another. Validation, and members such as `latent_shape`, follow suit.

    Where two stages share records, the later one goes on with those that the epoch has not seen.
    """

    def __post_init__(self) -> None:
        self.stages = as_modules(self.stages)
        super().__post_init__()
        self._open_stages: tuple[Options, Stages] | None = None
        for stage in self.stages:
            for hook in set(overridden(stage, SETUP_HOOKS + BATCH_HOOKS)) - {_AFTER_TRANSFER}:
                raise DataError(
                    f"{type(stage).__name__} has its own {hook}, which is not run for a stage. "
                    "Move it into a subclass of StagedDataModule."
                )

    def __str__(self) -> str:
        try:
            stages = list(map(describe, self.open_stages().datasets))
        except DataError as error:
            return f"{type(self).__name__}, which cannot be opened: {error}"
        return "\n".join(
            [type(self).__name__, *(f"stage {n}\n{own}" for n, own in enumerate(stages))]
        )

    @property
    def stage(self) -> int:
        """The number of the stage that is being trained on, from 0."""
        return self._stage

    def open_stages(self) -> Stages:
        if self._open_stages is None or self.changed_options(self._open_stages[0]):
            options = self.snapshot()
            self._open_stages = options, StagedOptions.open_stages(options)
        return self._open_stages[1]

    def open_dataset(self) -> Dataset:
        return self.open_stages().datasets[self._stage]

    def plan(self, epoch: int = 0, world_size: int = 1) -> Sequence[Step]:
        """The steps of an epoch, through all its stages, if each batch is an optimiser step."""
        stretches = self.open_stages().stretches(world_size)
        so_far = takewhile(lambda own: own.start.epoch <= epoch, stretches)
        return [step for own in so_far if own.start.epoch == epoch for step in own.plan]

    def setup(self, stage: str = "fit") -> None:
        if self.trainer and self._is_fitting():
            if has_batch_size_finder(self.trainer):
                raise DataError("Each stage has its own batch size. Tune them one by one.")
            progress = TrainerProgress.of(self.trainer)
            self._stage = min(progress.stage if progress else 0, len(self.steps))
        super().setup(stage)
        if self._is_fitting() and (progress := TrainerProgress.of(self.trainer)):
            progress.next_stage = partial(self._next_stage, self.open_stages())

    def _next_stage(self, stages: Stages, steps_taken: int) -> TrainingStream | None:
        """The stream of a stage that begins with the next step, if one does."""
        stage = stages.at(steps_taken)
        return None if stage == self._stage else self._stream_of(stage)

    def _stream_of(self, stage: int) -> TrainingStream:
        return self.open_stages().stream(stage, self._placement().world_size)

    def _set_up(self, number: int, dataset: Dataset, for_training: bool) -> None:
        """A mistake in a late stage shows now, and not when its turn comes."""

        def try_out() -> None:
            steps = self._stream_of(number).steps_per_epoch
            if self.trainer and self._is_fitting():
                check_val_interval(self.trainer, steps)
            for split in dataset.splits.all():
                split.load(split.alone(split.records.indices[0]), 0, training=True)

        try:
            super()._set_up(number, dataset, for_training)
            if for_training and ranks.is_distributed():
                ranks.gather(try_out)
            elif for_training:
                try_out()
        except DataError as error:
            raise DataError(f"Stage {number}: {error}") from error

    def train_dataloader(self) -> TrainLoader:
        loader = super().train_dataloader()
        if not isinstance(loader, LightningTrainLoader):
            return loader  # for the tuner's trials
        return StagedLoader(loader, self.open_stages().at, self._loader_of, self._is_trained_on)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        stage: Any = self.stages[self._stage]
        if overridden(stage, [_AFTER_TRANSFER]):
            stage.trainer = self.trainer
            batch = stage.on_after_batch_transfer(batch, dataloader_idx)
        return super().on_after_batch_transfer(batch, dataloader_idx)

    def _loader_of(self, stage: int, loader: TrainLoader) -> tuple[TrainLoader, bool]:
        """(a loader of that stage, whether the epoch goes on in it)."""
        goes_on = True
        if stage != self._stage:
            goes_on = loader.progress.change_stage(self._stream_of(stage))
            self.teardown()
            self._stage = stage
        return super().train_dataloader(), goes_on

    def _is_trained_on(self, loader: TrainLoader) -> bool:
        """One that a callback makes, to look at the data, changes no stage."""
        return isinstance(loader.progress, OwnProgress) or (
            self.trainer is not None and self.trainer.train_dataloader is loader
        )

    def _go_on_from(
        self, state: Mapping[str, Any], saved_options: Mapping[str, Any], steps_taken: int | None
    ) -> None:
        stages, saved_in = self.open_stages(), state.get(STAGE, 0)
        self._stage = min(saved_in, len(stages.steps))
        if steps_taken is not None and ROSTER in state:
            self._stage = stages.at(steps_taken)
        for number, dataset in enumerate(stages.datasets):
            follow = (
                dataset.resumed if number == self._stage == saved_in else dataset.as_later_stage
            )
            stages.datasets[number] = follow(state, saved_options)


class StagedLoader(LightningTrainLoader):
    """It looks at the step count before each batch, which is after the last optimiser step."""

    def __init__(
        self,
        first: LightningTrainLoader,
        stage_at: Callable[[int], int],
        loader_of: Callable[[int, TrainLoader], tuple[TrainLoader, bool]],
        is_trained_on: Callable[[TrainLoader], bool],
    ) -> None:
        super().__init__(first.fetcher, first.stream, first.progress)
        self.after_loading = first.after_loading
        self._stage_at, self._loader_of, self._is_trained_on = stage_at, loader_of, is_trained_on

    def batches(self, skip: int = 0) -> Iterator[Batch]:
        if self._is_due():
            self._change_stage()
        while True:
            for batch in super().batches(skip):
                yield batch
                if self._is_due():
                    break
            else:
                return
            if not self._change_stage():
                return
            skip = 0

    def _is_due(self) -> bool:
        """Whether the next batch is of another stage."""
        stage = self._stage_at(self.progress.steps_taken())
        return stage != (self.stream.stage or 0) and self._is_trained_on(self)

    def _change_stage(self) -> bool:
        loader, goes_on = self._loader_of(self._stage_at(self.progress.steps_taken()), self)
        self.fetcher, self.stream = loader.fetcher, loader.stream
        return goes_on
