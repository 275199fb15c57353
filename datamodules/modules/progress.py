"""Keeps a Trainer's counters and the data's position the same thing.

This is the only file that knows Lightning's loop state, which is not public. Lightning saves its
counters in a different condition at each kind of stop, and resumes several of them wrongly: it
can repeat a batch, or lose the rest of an epoch. So on loading they are rewritten, before
Lightning reads them, into one of the two conditions that it does resume rightly: between two
epochs, or between two batches. From then on the loader simply follows them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.datasets.stream import TrainingStream
from datamodules.plan.position import Position, find_state
from datamodules.runtime.loaders import TrainLoader

_COUNTS = ("ready", "started", "processed", "completed")

C = TypeVar("C", bound=Callback)


def callbacks_of(trainer: Trainer, kind: type[C]) -> list[C]:
    return [each for each in trainer.callbacks if isinstance(each, kind)]  # type: ignore[attr-defined]


class TrainerProgress(Callback):
    """A DataModule adds one to its Trainer, since only callbacks are shown the whole checkpoint."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._open_stream: Callable[[], TrainingStream]
        self._trained_on: TrainingStream | None = None
        self._resumed = Position()
        self._epochs_behind = 0  # the data's epochs count from where it last started afresh
        # The loggers' step of the next batch. Lightning's own count drifts at a resume.
        self._logger_step: int | None = 0

    @classmethod
    def of(cls, trainer: Trainer | None) -> "TrainerProgress | None":
        return next(iter(callbacks_of(trainer, cls)), None) if trainer else None

    @classmethod
    def attach(cls, trainer: Trainer, open_stream: Callable[[], TrainingStream]) -> None:
        if (progress := cls.of(trainer)) is None:
            trainer.callbacks.insert(0, progress := cls(trainer))  # type: ignore[attr-defined]
        progress.begin_fit(open_stream)

    def begin_fit(self, open_stream: Callable[[], TrainingStream]) -> None:
        self._open_stream, self._trained_on = open_stream, None

    def start(self, stream: TrainingStream) -> Position:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        step = loop.batch_progress.current.ready
        if step >= trainer.num_training_batches and not loop.restarting:
            step = 0  # someone is looking at the data between two epochs
        position = self._at(trainer.current_epoch, step)
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            return Position(0, step)
        return position

    def limit(self) -> float:
        return self._trainer.num_training_batches

    def note(self, position: Position) -> None:
        """Lightning does the counting."""

    def state(self) -> dict[str, Any]:
        """Of the stream that the last batch came from, whatever the options say now."""
        return (self._trained_on or self._open_stream()).save(self._reached())

    def _reached(self) -> Position:
        epochs = self._trainer.fit_loop.epoch_progress.current
        batches = self._trainer.fit_loop.epoch_loop.batch_progress
        step = batches.current.processed  # type: ignore[attr-defined]
        if step == 0:
            return self._at(epochs.processed, 0)  # type: ignore[attr-defined]
        # Epochs *started*: one that max_steps cuts short counts as processed and completed.
        started = epochs.started  # type: ignore[attr-defined]
        finished = step >= self.limit() or (batches.is_last_batch and step == batches.current.ready)
        return replace(self._at(started - 1, step), finished=finished)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if isinstance(trainer.train_dataloader, TrainLoader):
            self._trained_on = trainer.train_dataloader.stream
        if trainer.fit_loop.is_resuming and self._logger_step is not None:
            trainer.fit_loop.epoch_loop._batches_that_stepped = self._logger_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        loop = trainer.fit_loop.epoch_loop
        self._logger_step = loop._batches_that_stepped + (not loop._should_accumulate())

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if state := find_state(checkpoint):
            state.update(epochs_behind=self._epochs_behind, logger_step=self._logger_step)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        loop, state = checkpoint["loops"]["fit_loop"], find_state(checkpoint)
        position = self._open_stream().restore(state)
        self._logger_step = (state or {}).get("logger_step")
        if state and position:
            self._resumed, self._epochs_behind = position, state.get("epochs_behind", 0)
        else:
            self._resumed = Position()
            self._epochs_behind = loop["epoch_progress"]["current"]["processed"]
        _rewrite(loop, self._resumed.epoch + self._epochs_behind, self._resumed.step)

    def _at(self, trainer_epoch: int, step: int) -> Position:
        epoch = trainer_epoch - self._epochs_behind
        if epoch == self._resumed.epoch:
            return replace(self._resumed, step=step)
        return Position(epoch, step)


def _rewrite(loop: dict[str, Any], epoch: int, step: int) -> None:
    loop["state_dict"].pop("combined_loader", None)  # the loader's own copy of the position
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
