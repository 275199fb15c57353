"""Turns the steps of a plan into one rank's batches."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch

from datamodules.datasets.base import Dataset
from datamodules.datasets.split import LoadedBatch, Split
from datamodules.errors import DataError
from datamodules.io.cache.arrays import mark_arrays_used
from datamodules.io.remote.files import remembering
from datamodules.load.batch import Batch
from datamodules.load.collate import Buffers, converted
from datamodules.load.references import LISTS, gather_references
from datamodules.load.rows import concatenated, group_keys
from datamodules.plan.steps import Step
from datamodules.runtime import ranks
from datamodules.runtime.bad_records import BadRecordCounter
from datamodules.runtime.passes import Pass, Passes
from datamodules.runtime.read_ahead import ReadAhead, Task, tasks_with_windows
from datamodules.runtime.workers import Workers

_MOST_PROCESSES, _MOST_THREADS = 16, 4


@dataclass(frozen=True)
class Placement:
    """Where a loader runs."""

    rank: int
    world_size: int  # of the ranks that get different data
    cores: int  # this rank's share
    pin_to: torch.device | None  # the device that batches will be copied to, if pinning helps
    # What Lightning would cast floats to, on the main thread and out of their pinned memory.
    float_type: torch.dtype | None = None


class _LoadedStep(NamedTuple):
    batch: dict[str, Any]
    problems: list[dict[int, str]]  # of each of the step's parts


@dataclass(frozen=True)
class _LoadStep:
    """The function that workers run."""

    splits: Mapping[int, Split]
    rank: int
    training: bool
    is_mix: bool
    read_ahead: ReadAhead
    float_type: torch.dtype | None
    group_seed: int | None  # if batches are to have groups and seeds

    def __call__(self, task: Task, buffers: Buffers) -> _LoadedStep:
        parts = task.step.parts
        with remembering(self.read_ahead.take(task, self._fetches) if task.window else None):
            loaded = [self._load(part, None if parts[1:] else buffers) for part in parts]
        batch = (
            concatenated([own.batch for own in loaded], buffers) if parts[1:] else loaded[0].batch
        )
        for key, value in batch.items():
            if self.float_type and torch.is_tensor(value) and value.is_floating_point():
                batch[key] = converted(value, self.float_type, buffers)
        return _LoadedStep(batch, [own.problems for own in loaded])

    def _load(self, step: Step, buffers: Buffers | None) -> LoadedBatch:
        loaded = self.splits[step.source].load(step, self.rank, self.training, buffers)
        if self.is_mix:
            loaded.batch["source"] = torch.full_like(loaded.batch["indices"], step.source)
        if self.group_seed is not None:
            loaded.batch.update(group_keys(step, self.rank, self.group_seed, self.is_mix))
        return loaded

    def _fetches(self, step: Step) -> list[Callable[[], None]]:
        return [
            fetch
            for part in step.parts
            if (split := self.splits[part.source]).source.is_remote
            for fetch in split.fetches(part, self.rank, self.training)
        ]


class BatchFetcher:
    """Has workers turn the steps of a plan into this rank's batches."""

    def __init__(
        self,
        dataset: Dataset,
        splits: Mapping[int, Split],
        training: bool,
        placement: Placement,
        bad_records: BadRecordCounter,
        deliver: Callable[[Batch, Step], Batch],
    ) -> None:
        """`deliver` is applied to each batch, in the consumer's thread."""
        has_transforms = any(split.augmentation.has_transforms for split in splits.values())
        self._is_remote = any(split.source.is_remote for split in splits.values())
        count, processes = dataset.options.num_workers, True
        if count is None:
            decodes = any(split.reader.decodes for split in splits.values())
            processes = has_transforms or decodes or self._is_remote
            count = min(placement.cores, _MOST_PROCESSES if processes else _MOST_THREADS)
        self._read_ahead, self._sweeps, self._passes = ReadAhead(), 0, Passes[_LoadedStep]()
        load = _LoadStep(
            splits,
            placement.rank,
            training,
            dataset.is_mix,
            self._read_ahead,
            placement.float_type,
            dataset.options.seed if dataset.options.group_size else None,
        )
        self.workers = Workers(load, count, processes, placement.pin_to, not has_transforms)
        self.bad_records, self.seconds_waited = bad_records, 0.0
        self._splits, self._knows_ranks = splits, ranks.is_distributed()
        self.record_count = sum(len(split.records) for split in splits.values())
        self._deliver, self.placement = deliver, placement
        self.batch_size = dataset.options.batching(1).batch_size
        images = [image for split in dataset.splits.all() for image in split.source.fields.images]
        self._lists = [n for n in LISTS if any(own.is_reference and own.gives(n) for own in images)]

    def close(self) -> None:
        self._passes.close()
        self.workers.close()
        self._read_ahead.close()

    def batches(self, wanted: Pass, later: Iterable[Pass] = ()) -> Iterator[Batch]:
        if ranks.place()[1] > 1 and not self._knows_ranks:
            raise DataError(
                "This loader was made before the ranks were started, so all of them would get the "
                "same batches. Pass the DataModule: trainer.fit(model, datamodule=data)."
            )
        asked = time.perf_counter()
        for step, (batch, problems) in self._passes.results(wanted, later, self._load):
            for part, own in zip(step.parts, problems, strict=True):
                self.bad_records.add(self._splits[part.source], part.source, own)
            mark_arrays_used()
            gather_references(batch, self._lists)
            self.seconds_waited += time.perf_counter() - asked
            yield self._deliver(cast(Batch, batch), step)
            asked = time.perf_counter()

    def _load(self, steps: Iterator[Step]) -> Iterator[_LoadedStep]:
        if not self._is_remote:
            return self.workers.map(map(Task, steps))
        self._sweeps += 1
        return self.workers.map(
            tasks_with_windows(steps, self._sweeps, self.workers.process_count() or 1)
        )
