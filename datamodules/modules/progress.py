"""Keeps a Trainer's counters and the data's position the same thing.

This is the only file that knows Lightning's loop state, which is not public. Lightning saves its
counters in a different condition at each kind of stop, and resumes several of them wrongly: it
can repeat a batch, or lose the rest of an epoch. So on loading they are rewritten, before
Lightning reads them, into one of the two conditions that it does resume rightly: between two
epochs, or between two batches. From then on the loader simply follows them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from inspect import signature
from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.trainer.connectors import data_connector
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import combined_loader

from datamodules.datasets.stream import TrainingStream
from datamodules.errors import DataError
from datamodules.io.urls import hide_in_options
from datamodules.load.batch import Batch
from datamodules.plan.position import Position, find_state
from datamodules.runtime.loaders import TrainLoader

_COUNTS = ("ready", "started", "processed", "completed")
_STEPS = {"train": "training", "sanity_check": "validation", "validate": "validation"}

C = TypeVar("C")
GoOnFrom = Callable[[Mapping[str, Any], Mapping[str, Any], int], None]  # (state, options, steps)


def callbacks_of(trainer: Trainer, kind: type[C]) -> list[C]:
    return [each for each in trainer.callbacks if isinstance(each, kind)]  # type: ignore[attr-defined]


def has_batch_size_finder(trainer: Trainer) -> bool:
    return bool(callbacks_of(trainer, BatchSizeFinder))


def check_val_interval(trainer: Trainer, steps: int) -> None:
    """Lightning checks this only for the loader that a fit begins with."""
    interval, by_epoch = trainer.val_check_interval, trainer.check_val_every_n_epoch is not None
    if isinstance(interval, int) and interval > steps and by_epoch and trainer.limit_val_batches:
        raise DataError(
            f"val_check_interval={interval} is more than an epoch's {steps} batches. Lower it, or "
            "set check_val_every_n_epoch=None to count across epochs."
        )


def step_takes_iterator(trainer: Trainer) -> bool:
    """Whether the step of the stage that is running fetches its own batches."""
    stage = trainer.state.stage.value if trainer.state.stage else ""
    step = getattr(trainer.lightning_module, f"{_STEPS.get(stage, stage)}_step", None)
    return step is not None and "dataloader_iter" in signature(step).parameters


def as_for_a_step(trainer: Trainer, batch: Batch) -> Batch:
    """What Lightning does to a batch before the step, unless the step takes the iterator."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch)
    return trainer.strategy.batch_to_device(batch)


def has_ended_cleanly(trainer: Trainer) -> bool:
    """Whether the loop has run, and no exception broke off its last epoch."""
    epochs = trainer.fit_loop.epoch_progress.current
    return 0 < epochs.completed == epochs.ready


def cannot_follow_stages(caller: Any, loader: TrainLoader) -> bool:
    """Whether `caller` is an iterator of Lightning's that can't follow a change of length."""
    return isinstance(caller, combined_loader._ModeIterator) and (
        len(caller.iterables) > 1 or not isinstance(loader.progress, TrainerProgress)
    )


def is_cycled_by(caller: Any, loader: TrainLoader) -> bool:
    """Whether `caller` is a CombinedLoader's iterator that would start the loader over."""
    if type(caller).__name__ != "_MaxSizeCycle":
        return False
    others = (other for other in caller.iterables if other is not loader)
    if all(hasattr(other, "__len__") for other in others):
        return len(loader) < len(caller)
    return True


class TrainerProgress(Callback):
    """A DataModule adds one to its Trainer, since only callbacks are shown the whole checkpoint."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._open_stream: Callable[[], TrainingStream]
        self.go_on_from: GoOnFrom
        # Given the steps taken, the stream of a stage that begins with the next one.
        self.next_stage: Callable[[int], TrainingStream | None] | None = None
        self._trained_on: TrainingStream | None = None
        self._resumed, self._is_resuming = Position(), False
        self._epochs_behind = 0  # the data's epochs count from where it last started afresh
        # Batches of this epoch less Lightning's count of steps: a step may fetch several.
        self._extra_batches = 0
        # The position's step less the epoch's batches so far: a stage begins within its own epoch.
        self._offset = 0
        # The loggers' step of the next batch. Lightning's own count drifts at a resume.
        self._logger_step: int | None = 0

    @classmethod
    def of(cls, trainer: Trainer | None) -> "TrainerProgress | None":
        return next(iter(callbacks_of(trainer, cls)), None) if trainer else None

    @classmethod
    def attach(
        cls, trainer: Trainer, open_stream: Callable[[], TrainingStream], go_on_from: GoOnFrom
    ) -> None:
        if (progress := cls.of(trainer)) is None:
            trainer.callbacks.insert(0, progress := cls(trainer))  # type: ignore[attr-defined]
        progress.go_on_from, progress.next_stage = go_on_from, None
        progress.begin_fit(open_stream)

    def begin_fit(self, open_stream: Callable[[], TrainingStream]) -> None:
        """A second fit goes on like a resume, where Lightning would begin the next epoch."""
        earlier, self._trained_on, self._open_stream = self._trained_on, None, open_stream
        if earlier is None:
            return
        stream = open_stream()
        if earlier.fingerprint != stream.fingerprint and stream.on_data_change != "continue":
            return
        if (reached := self._reached()).step and not reached.finished:
            loop = self._trainer.fit_loop.state_dict()
            self._resume(loop, earlier.save(reached) | self._own_state())
            self._trainer.fit_loop.load_state_dict(loop)

    def start(self, stream: TrainingStream) -> Position:
        trainer, step = self._trainer, self._batches_done()
        if step >= trainer.num_training_batches and not trainer.fit_loop.epoch_loop.restarting:
            step = 0  # someone is looking at the data between two epochs
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            return Position(0, step)
        position = self._at(trainer.current_epoch, step)
        if (
            position.history or position.carried
        ) and stream.fingerprint != self._open_stream().fingerprint:
            return replace(position, history=(), carried=None)  # it is not of this loader's steps
        return position

    def limit(self) -> float:
        return self._trainer.num_training_batches + self._offset_in(self._trainer.current_epoch)

    def last_epoch(self, epoch: int) -> float:
        trainer: Any = self._trainer
        if trainer.reload_dataloaders_every_n_epochs or trainer.overfit_batches:
            return epoch
        return (
            math.inf
            if trainer.max_epochs in (None, -1)
            else trainer.max_epochs - 1 - self._epochs_behind
        )

    def note(self, position: Position) -> None:
        """Lightning does the counting."""

    def state(self) -> dict[str, Any]:
        """Of the stream that the last batch came from, whatever the options say now."""
        return (self._trained_on or self._open_stream()).save(self._reached(), names_folders=True)

    @property
    def stage(self) -> int:
        """The one that the last batch came from."""
        return (self._trained_on and self._trained_on.stage) or 0

    def steps_taken(self) -> int:
        return self._trainer.global_step

    def change_stage(self, stream: TrainingStream) -> bool:
        """Lightning's epoch and its count of batches go on, so accumulation stays in step."""
        reached, onward = self._reached(), stream.restore(self.state())
        assert onward is not None
        if onward.epoch > reached.epoch:  # nothing is left of this one
            onward = Position(reached.epoch, stream.steps_per_epoch)
        self._resumed, self._offset = onward, onward.step - self._batches_done()
        self._trained_on = stream
        self._trainer.fit_loop.epoch_loop.val_loop._combined_loader = None  # so it asks again
        self._set_epoch_length()
        return onward.step < stream.steps_per_epoch

    def _set_epoch_length(self) -> None:
        stream = self._trained_on or self._open_stream()
        if stream.stage is not None or self._offset:
            offset = self._offset_in(self._trainer.current_epoch)
            done = self._resumed.step - offset if offset else 0
            _resize(self._trainer, stream.steps_per_epoch - offset, done)

    def _offset_in(self, trainer_epoch: int) -> int:
        return self._offset if trainer_epoch - self._epochs_behind == self._resumed.epoch else 0

    def _batches_done(self) -> int:
        steps = self._trainer.fit_loop.epoch_loop.batch_progress.current.processed  # type: ignore[attr-defined]
        return steps and steps + self._extra_batches

    def _reached(self) -> Position:
        epochs = self._trainer.fit_loop.epoch_progress.current
        batches = self._trainer.fit_loop.epoch_loop.batch_progress
        if (step := self._batches_done()) == 0:
            return self._at(epochs.processed, 0)  # type: ignore[attr-defined]
        # Epochs *started*: one that max_steps cuts short counts as processed and completed.
        started = epochs.started  # type: ignore[attr-defined]
        is_between_steps = batches.current.processed == batches.current.ready  # type: ignore[attr-defined]
        finished = step >= self._trainer.num_training_batches
        finished |= batches.is_last_batch and is_between_steps
        return replace(self._at(started - 1, step), finished=finished)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Other DataModules' loaders that are combined with this one's follow the Trainer too."""
        for loader in getattr(trainer.fit_loop._combined_loader, "flattened", ()):
            if isinstance(loader, TrainLoader):
                loader.progress = self
        if isinstance(trainer.train_dataloader, TrainLoader):
            self._set_epoch_length()

    on_train_epoch_start = on_train_start

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if isinstance(trainer.train_dataloader, TrainLoader):
            self._trained_on = trainer.train_dataloader.stream
        is_resuming, self._is_resuming = self._is_resuming, False
        if is_resuming and self._logger_step is not None:
            trainer.fit_loop.epoch_loop._batches_that_stepped = self._logger_step
        if is_resuming and step_takes_iterator(trainer):
            fetcher: Any = trainer.fit_loop._data_fetcher
            fetcher.fetched = fetcher.combined_loader._iterator._idx = self._batches_done()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
        self._logger_step = loop._batches_that_stepped + (not loop._should_accumulate())
        if fetcher and step_takes_iterator(trainer):
            self._extra_batches = fetcher.fetched - loop.batch_progress.current.ready
        stream = self.next_stage and self.next_stage(trainer.global_step)
        if stream and not self._reached().finished and not stream.has_steps_after(self.state()):
            _end_epoch(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if state := find_state(checkpoint):
            state.update(self._own_state())
        key = LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY
        if key in checkpoint:  # a subclass's `save_hyperparameters` keeps them as they were given
            checkpoint[key] = hide_in_options(checkpoint[key])

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and "loops" in checkpoint:
            options = checkpoint.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY) or {}
            self.go_on_from(find_state(checkpoint) or {}, options, checkpoint["global_step"])
            self._resume(checkpoint["loops"]["fit_loop"], find_state(checkpoint))

    def _own_state(self) -> dict[str, Any]:
        state = {"epochs_behind": self._epochs_behind, "logger_step": self._logger_step}
        counts = {
            "extra_batches": self._extra_batches,
            "offset": self._offset_in(self._epoch_reached()),
        }
        return state | {name: count for name, count in counts.items() if count}

    def _epoch_reached(self) -> int:
        return self._reached().epoch + self._epochs_behind

    def _resume(self, loop: dict[str, Any], state: dict[str, Any] | None) -> None:
        """Takes over a saved state, and rewrites the loop's counters that were saved with it."""
        stream, self._offset = self._open_stream(), 0
        position, self._is_resuming = stream.restore(state), True
        self._logger_step, self._extra_batches = (state or {}).get("logger_step"), 0
        if state and position:
            self._resumed, self._epochs_behind = position, state.get("epochs_behind", 0)
            goes_on_counting = position.step == state["step"] or stream.follows_stage_of(state)
            if self._trainer.accumulate_grad_batches > 1:  # or one step would have too few batches
                goes_on_counting |= len(loop["state_dict"].get("combined_loader", ())) == 1
            if goes_on_counting and position.epoch == state["epoch"]:
                self._extra_batches = state.get("extra_batches", 0)
                self._offset = position.step - state["step"] + state.get("offset", 0)
        else:
            self._resumed = Position()
            self._epochs_behind = loop["epoch_progress"]["current"]["processed"]
        steps = self._resumed.step - self._offset - self._extra_batches
        _rewrite(loop, self._resumed.epoch + self._epochs_behind, steps)

    def _at(self, trainer_epoch: int, step: int) -> Position:
        epoch = trainer_epoch - self._epochs_behind
        if epoch == self._resumed.epoch:
            return replace(self._resumed, step=step + self._offset)
        return Position(epoch, step)


def _resize(trainer: Trainer, length: int, done: int) -> None:
    """What Lightning works out from a loader's length, for an epoch that has another."""
    loop = trainer.fit_loop
    batches = data_connector._parse_num_batches(
        RunningStage.TRAINING, length, trainer.limit_train_batches
    )
    if isinstance(trainer.limit_train_batches, float):  # a share of it may be less than is done
        batches = max(batches, min(length, done + 1))
    assert loop._combined_loader and loop._data_fetcher
    loop.max_batches = loop._data_fetcher.length = int(batches)
    loop._combined_loader.limits = [batches]
    if isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))
    if (bar := getattr(trainer.progress_bar_callback, "_train_progress_bar", None)) is not None:
        bar.total = batches


def _end_epoch(trainer: Trainer) -> None:
    """Makes the batch that has just been trained on the last, with all that follows from that."""
    loop = trainer.fit_loop.epoch_loop
    trainer.fit_loop.max_batches = done = loop.batch_progress.current.ready
    loop.batch_progress.is_last_batch = True
    if isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = done
    loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)


def _rewrite(loop: dict[str, Any], epoch: int, step: int) -> None:
    if len(loop["state_dict"].get("combined_loader", ())) == 1:  # its own copy of the position
        del loop["state_dict"]["combined_loader"]
    begun = epoch + (step > 0)
    epochs = dict(zip(_COUNTS, (begun, begun, epoch, epoch), strict=True))
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}

    batches = loop["epoch_loop.batch_progress"]
    total = batches["total"]["processed"]
    # In a checkpoint from on_train_batch_end, "completed" lags by one. Within an epoch Lightning
    # recognises that and catches up.
    lag = min(1, total - batches["total"]["completed"]) if step else 0
    if not step:
        loop["epoch_loop.val_loop.batch_progress"] = {
            **{name: dict.fromkeys(_COUNTS, 0) for name in ("total", "current")},
            "is_last_batch": False,
        }
    for name, count in (("total", total), ("current", step)):
        batches[name] = dict.fromkeys(_COUNTS, count) | {"completed": count - lag}
    batches["is_last_batch"] = False
