"""Datasets one after another, each for a number of optimiser steps."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import accumulate
from numbers import Integral
from typing import Literal, NamedTuple

from datamodules.datasets.base import Dataset, Options
from datamodules.datasets.options import with_options
from datamodules.datasets.stream import TrainingStream
from datamodules.errors import require
from datamodules.plan.position import Position
from datamodules.plan.steps import Plan


@with_options
class StagedOptions(Options):
    """DataModules one after another. Any other option that is set here applies to all of them.

    Args:
        stages: The DataModules.
        steps: The optimiser steps of each stage but the last.
    """

    stages: Sequence[Options]
    steps: Sequence[int]
    _: KW_ONLY
    batch_size: int | None = None  # type: ignore[assignment]
    seed: int | None = None  # type: ignore[assignment]
    null_text_ratio: float | None = None  # type: ignore[assignment]
    val_fraction: float | None = None  # type: ignore[assignment]
    max_bad_fraction: float | None = None  # type: ignore[assignment]
    on_data_change: Literal["refuse", "continue", "restart"] | None = None  # type: ignore[assignment]
    replication: int | None = None  # type: ignore[assignment]
    retry_seconds: float | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        are_lists = isinstance(self.stages, Sequence) and len(self.stages) > 0
        require(are_lists, "stages", self.stages, "a list of DataModules")
        for stage in self.stages:
            is_sound = isinstance(stage, Options) and not isinstance(stage, StagedOptions)
            require(is_sound, "Each stage", stage, "a DataModule of this package, with no stages")
        count = len(self.stages) - 1
        is_sound = isinstance(self.steps, Sequence) and len(self.steps) == count
        is_sound = is_sound and all(isinstance(own, Integral) and own > 0 for own in self.steps)
        wanted = (
            f"a list with a whole number above 0 for each stage but the last, so {count} in all"
        )
        require(is_sound, "steps", self.steps, wanted)

    def parts(self) -> Sequence[Options]:
        return [part for stage in self.stages for part in stage.parts()]

    def open_stages(self) -> "Stages":
        values = {name: own for name, own in self.option_values().items() if own is not None}
        del values["stages"], values["steps"]
        datasets = [stage.snapshot(**values).open_dataset() for stage in self.stages]
        return Stages(datasets, tuple(map(int, self.steps)))


class Stretch(NamedTuple):
    """Steps of one stage and one epoch."""

    stream: TrainingStream
    start: Position
    first: int  # the steps before it in the whole run
    length: int

    @property
    def plan(self) -> Plan:
        return self.stream.rest(self.start)[: self.length]


@dataclass(frozen=True, eq=False)
class Stages:
    """Data that has no stages is the only one."""

    datasets: list[Dataset]
    steps: tuple[int, ...] = ()

    def at(self, steps_taken: int) -> int:
        """The stage that the next step belongs to."""
        return bisect_right(list(accumulate(self.steps)), steps_taken)

    def stream(self, stage: int, world_size: int) -> TrainingStream:
        stream = self.datasets[stage].stream(world_size)
        return replace(stream, stage=stage) if self.steps else stream

    def stretches(self, world_size: int) -> Iterator[Stretch]:
        """The endless run, if each batch is an optimiser step."""
        position, taken, earlier = Position(), 0, None
        for stage, stop in enumerate((*accumulate(self.steps), math.inf)):
            stream = self.stream(stage, world_size)
            position = (earlier and stream.restore(earlier.save(position))) or position
            while taken < stop:
                length = int(min(stream.steps_per_epoch - position.step, stop - taken))
                yield Stretch(stream, position, taken, length)
                taken, step = taken + length, position.step + length
                position = replace(position, step=step, finished=step == stream.steps_per_epoch)
                position = position.onward()
            earlier = stream
