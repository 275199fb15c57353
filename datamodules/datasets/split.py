"""A split: its records, and how a step of them becomes a batch."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from datamodules.errors import BadRecord, DataError
from datamodules.io.arrays import shared
from datamodules.load.collate import Buffers, Collator, FreshBuffers
from datamodules.load.context import Augmentation, BatchContext
from datamodules.load.readers import Reader, Record
from datamodules.load.sample import Sample, make_sample
from datamodules.plan.buckets import Buckets
from datamodules.plan.dealing import BucketedRecords, Records
from datamodules.plan.draws import bits, key_of
from datamodules.plan.short_steps import CropLimitedRecords
from datamodules.plan.steps import PADDING, Step
from datamodules.sources.source import Source

_TRIES = 16  # stand-ins from the step's bucket, and as many again from anywhere


class LoadedBatch(NamedTuple):
    batch: dict[str, Any]
    problems: dict[int, str]  # why a record could not be read, by its index


@dataclass(frozen=True, eq=False)
class Split:
    reader: Reader
    records: Records
    augmentation: Augmentation
    max_bad_fraction: float

    @property
    def source(self) -> Source:
        return self.reader.source

    def only(self, indices: np.ndarray) -> "Split":
        return replace(self, records=replace(self.records, indices=indices))

    def alone(self, index: int) -> Step:
        """A step of just this record, in its own bucket."""
        (bucket,) = self.records.bucket_ids(np.array([index])).tolist()
        size = self.records.sizes[bucket] if self.records.sizes else None
        return Step(np.array([[index]]), size, bucket, 0, 0)

    def fetches(self, step: Step, rank: int, training: bool) -> list[Callable[[], Record]]:
        """For each row of a batch, the reading of its record, which any thread may do."""
        context = BatchContext(step.size, step.epoch, training, self.augmentation)
        planned = _planned(step, rank)
        return [
            partial(self.reader.fetch, index, step.size, choices.view, choices.caption)
            for index, choices in zip(planned.tolist(), context.choices(planned), strict=True)
        ]

    def load(
        self,
        step: Step,
        rank: int,
        training: bool,
        buffers: Buffers | None = None,
        *,
        stand_ins: bool = True,
        fetched: Sequence[Future[Record]] = (),
    ) -> LoadedBatch:
        """One rank's batch. Without `stand_ins`, a bad record is raised.

        `fetched` are the results of `fetches`, if those were made ahead.
        """
        context = BatchContext(step.size, step.epoch, training, self.augmentation)
        is_real, planned = step.indices[rank] != PADDING, _planned(step, rank)
        collator = Collator(self.reader, context, len(planned), buffers or FreshBuffers())
        drawn, indices, problems = context.choices(planned), planned.copy(), dict[int, str]()
        if rows := self.reader.rows(planned, context, drawn):
            collator.add_rows(rows)
        for row, index in enumerate(() if rows else planned.tolist()):
            try:
                record = fetched[row].result() if fetched else None
                sample = make_sample(self.reader, index, context, drawn[row], record)
            except BadRecord as error:
                if not stand_ins:
                    raise
                problems[index] = str(error)
                indices[row], sample = self._stand_in(index, step, context, problems)
            collator.add(sample)

        batch = collator.finish(indices)
        if training:
            batch["indices"] = torch.from_numpy(indices)
        else:  # an unreadable record keeps its place, so that the user can tell which it was
            batch["indices"] = torch.from_numpy(planned)
            batch["valid"] = torch.from_numpy(is_real & (indices == planned))
        return LoadedBatch(batch, problems)

    def _stand_in(
        self, bad: int, step: Step, context: BatchContext, problems: dict[int, str]
    ) -> tuple[int, Sample]:
        for index in self._candidates(bad, step, context):
            if index not in problems:
                (choices,) = context.choices(np.array([index]))
                try:
                    return index, make_sample(self.reader, index, context, choices)
                except BadRecord as error:
                    problems[index] = str(error)
        raise DataError(
            f"{len(problems)} records failed with none that could stand in, so the data set seems "
            "to be unreachable or broken. `t2i check` lists all faults.\n"
            + "\n".join(list(problems.values())[:5])
        )

    def _candidates(self, bad: int, step: Step, context: BatchContext) -> Iterator[int]:
        """They depend on the step, and not on who loads it. Those that it holds come last."""
        records = self.records
        same_bucket = (records.counts[step.bucket], partial(records.in_bucket, step.bucket))
        lots = bits(key_of(context.key("stand-in"), bad), np.arange(_TRIES))
        for count, pick in (same_bucket, (len(records), records.indices.take)):
            places = lots % np.uint64(count) if count > _TRIES else np.argsort(lots[:count])
            drawn = pick(places.astype(np.int64))
            in_step = np.isin(drawn, step.indices)
            yield from drawn[np.argsort(in_step, kind="stable")].tolist()


def _planned(step: Step, rank: int) -> np.ndarray:
    return np.where(step.indices[rank] == PADDING, step.indices[0, 0], step.indices[rank])


def all_records(
    source: Source, buckets: Buckets | None = None, max_crop: float | None = None
) -> Records:
    """With one bucket there is no choice to make, and no size is read."""
    sizes = source.sizes() if buckets and len(buckets.sizes) > 1 else None
    indices = np.arange(len(source), dtype=np.int32)[source.usable()]
    if buckets is None:
        return Records(indices)
    bucket_of = np.zeros(len(source), np.uint16) if sizes is None else buckets.assign(sizes)
    return limited(BucketedRecords(indices, buckets, shared(bucket_of)), source, max_crop)


def limited(records: BucketedRecords, source: Source, max_crop: float | None) -> BucketedRecords:
    if max_crop is None:
        return records
    sizes = source.sizes() if len(records.sizes) > 1 else None
    return CropLimitedRecords(
        **vars(records),
        max_crop=float(max_crop),
        image_sizes=shared(np.zeros((len(source), 2), np.int8)) if sizes is None else sizes,
    )
