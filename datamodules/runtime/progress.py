"""Who keeps a training loader's position: a Trainer, or else the DataModule itself."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

from datamodules.datasets.stream import TrainingStream
from datamodules.plan.position import Position

BATCHES = "batches"  # a key of a state


class Progress(Protocol):
    def start(self, stream: TrainingStream) -> Position:
        """Where the pass that is asking for its first batch begins."""

    def limit(self) -> float:
        """The step at which an epoch is cut short."""

    def last_epoch(self, epoch: int) -> float:
        """The last one that is expected of the loader which begins this one."""

    def note(self, position: Position) -> None:
        """A batch is handed out, which ends at this position."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint should hold now."""

    def steps_taken(self) -> int:
        """Optimiser steps since training began."""

    def change_stage(self, stream: TrainingStream) -> bool:
        """Goes on in another stage's stream. Gives whether the epoch has any steps left there."""


class OwnProgress:
    """The position when there is no Trainer to follow."""

    def __init__(self, stream: TrainingStream) -> None:
        self._stream = stream  # whose steps the positions count
        self._reached = self._next = Position()
        self._batches = 0  # since training began
        self._has_ended_an_epoch = False

    def load(self, state: Mapping[str, Any], stream: TrainingStream) -> None:
        self._reached = self._next = stream.restore(state) or Position()
        self._stream, self._batches = stream, state.get(BATCHES, 0)

    def follow(self, stream: TrainingStream) -> None:
        """Goes on under changed options. Inside an epoch, that is a resume like any other."""
        if self._next.step and stream is not self._stream:
            self.load(self._state_at(self._next), stream)
        elif not self._reached.step or self._reached.finished:
            self._stream = stream

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._next.epoch:
            self._reached = self._next = Position(epoch)

    def start(self, stream: TrainingStream) -> Position:
        self.follow(stream)
        self._stream = stream
        self._reached, self._next = self._next, Position(self._next.epoch + 1)
        return self._reached

    def limit(self) -> float:
        return math.inf

    def last_epoch(self, epoch: int) -> float:
        """Nothing is read for a second pass until it is known that there is one."""
        return math.inf if self._has_ended_an_epoch else epoch

    def note(self, position: Position) -> None:
        self._reached, self._batches = position, self._batches + 1
        self._has_ended_an_epoch |= position.finished

    def state(self) -> dict[str, Any]:
        return self._state_at(self._reached)

    def steps_taken(self) -> int:
        """With no optimiser in sight, each batch counts as one."""
        return self._batches

    def change_stage(self, stream: TrainingStream) -> bool:
        epoch = self._reached.epoch
        self.load(self.state(), stream)
        return self._next.epoch == epoch

    def _state_at(self, position: Position) -> dict[str, Any]:
        count = {} if self._stream.stage is None else {BATCHES: self._batches}
        return self._stream.save(position) | count
