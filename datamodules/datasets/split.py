"""A split: its records, and how a step of them becomes a batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from datamodules.errors import BadRecord, DataError
from datamodules.io.cache.arrays import kept, shared, state_of_arrays
from datamodules.load.collate import Buffers, Collator, FreshBuffers
from datamodules.load.context import Augmentation, BatchContext
from datamodules.load.readers.base import Reader
from datamodules.load.sample import Samples, make_samples, requests_for
from datamodules.plan.buckets import Buckets, Size
from datamodules.plan.dealing import BucketedRecords, Records
from datamodules.plan.draws import bits, key_of
from datamodules.plan.rows import groups_of, indices_of
from datamodules.plan.steps import Step
from datamodules.sources.account import Account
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
    left_out: Account = field(default_factory=Account)  # besides what its source leaves out

    @property
    def source(self) -> Source:
        return self.reader.source

    def reference_counts(self) -> tuple[int, int]:
        """(the fewest references that its batches can have, the most)."""
        if (forms := self.records.forms) is None:
            return 0, 0
        counts = forms.counts[np.unique(forms.form_of[self.records.indices])]
        return 0 if self.augmentation.null_reference_ratio else int(counts.min()), int(counts.max())

    @property
    def account(self) -> Account:
        account = Account()
        account.add(self.source.account)
        account.add(self.left_out)
        return account

    def without(self, is_left_out: np.ndarray) -> "Split":
        """`is_left_out` has an entry for each of its records."""
        indices = self.records.indices[~is_left_out] if is_left_out.any() else self.records.indices
        return replace(self, records=replace(self.records, indices=indices))

    def alone(self, index: int) -> Step:
        """A step of just this record, in its own bucket."""
        (bucket,) = self.records.bucket_ids(np.array([index])).tolist()
        size = self.records.sizes[bucket] if self.records.sizes else None
        return Step(np.array([[index]]), size, bucket, 0, 0)

    def context(self, step: Step, rank: int, training: bool) -> BatchContext:
        """A rank's batch has the references of its first row, unless chance drops them."""
        fields, forms = self.source.fields, self.records.forms
        sizes: dict[int, Size | None] = dict.fromkeys(range(len(fields.images)), step.size)
        context = BatchContext(step.size, step.epoch, training, self.augmentation, sizes)
        if forms is None:
            return context
        first, ratio = groups_of(step.rows_of(rank)[0][:1]), self.augmentation.null_reference_ratio
        are_dropped = training and ratio and context.draw("references", first)[0] < ratio
        of_references = [] if are_dropped else forms.sizes(int(indices_of(first)[0]), step.size)
        sizes.update(zip(fields.reference_slots, of_references, strict=False))
        for slot in fields.reference_slots[len(of_references) :]:
            del sizes[slot]
        return context

    def fetches(self, step: Step, rank: int, training: bool) -> list[Callable[[], None]]:
        """For each row of a batch, the reads that it needs, which any thread may make."""
        context = self.context(step, rank, training)
        choices = context.choices(step.rows_of(rank)[0])
        parts = (choices.part(slice(at, at + 1)) for at in range(len(choices.rows)))
        return [
            partial(self.reader.fetch, *requests_for(self.reader, own, context)) for own in parts
        ]

    def load(
        self,
        step: Step,
        rank: int,
        training: bool,
        buffers: Buffers | None = None,
        *,
        stand_ins: bool = True,
    ) -> LoadedBatch:
        """One rank's batch. Without `stand_ins`, a bad record is raised."""
        context = self.context(step, rank, training)
        planned, is_real = step.rows_of(rank)
        collator = Collator(self.reader, context, len(planned), buffers or FreshBuffers())
        choices, rows, problems = context.choices(planned), planned.copy(), dict[int, str]()
        is_by_record = self.reader.decodes or self.augmentation.image_transform
        at_once = 1 if is_by_record else len(rows)
        for at in range(0, len(rows), at_once):
            try:
                samples = make_samples(self.reader, choices.part(slice(at, at + at_once)), context)
            except BadRecord as error:
                if not stand_ins:
                    raise
                bad = int(indices_of(planned)[at])
                problems[bad] = str(error)
                rows[at], samples = self._stand_in(bad, step, context, problems)
            collator.add(samples)
        batch = collator.finish(rows)
        if training:
            batch["indices"] = torch.from_numpy(indices_of(rows))
            batch["valid"] = torch.from_numpy(is_real)
        else:  # an unreadable record keeps its place, so that the user can tell which it was
            batch["indices"] = torch.from_numpy(indices_of(planned))
            batch["valid"] = torch.from_numpy(is_real & (rows == planned))
        return LoadedBatch(batch, problems)

    def _stand_in(
        self, bad: int, step: Step, context: BatchContext, problems: dict[int, str]
    ) -> tuple[int, Samples]:
        for index in self._candidates(bad, step, context):
            if index not in problems:
                try:
                    return index, make_samples(
                        self.reader, context.choices(np.array([index])), context
                    )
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
        draws = bits(key_of(context.key("stand-in"), bad), np.arange(_TRIES))
        pools: list[tuple[int, Callable[[np.ndarray], np.ndarray]]] = [
            same_bucket,
            (len(records), records.indices.take),
        ]
        if (forms := records.forms) and len(forms.table) > 1:  # it needs as many references
            own, others = forms.form_of[bad], forms.form_of[records.indices]
            fit_ones = (others == own, forms.counts[others] >= forms.counts[own])
            pools = [(int(is_fit.sum()), records.indices[is_fit].take) for is_fit in fit_ones]
        for count, pick in pools:
            places = draws % np.uint64(count) if count > _TRIES else np.argsort(draws[:count])
            drawn = pick(places.astype(np.int64))
            in_step = np.isin(drawn, step.indices)
            yield from drawn[np.argsort(in_step, kind="stable")].tolist()


def all_records(source: Source, buckets: Buckets | None = None) -> Records:
    """With one bucket there is no choice to make, and no size is read."""
    sizes = source.sizes() if buckets and len(buckets.sizes) > 1 else None
    indices = np.arange(len(source), dtype=np.int32)[source.usable()]
    if buckets is None:
        return Records(indices)
    if sizes is None:
        return BucketedRecords(indices, buckets, shared(np.zeros(len(source), np.uint16)))
    bucket_of = kept("buckets", state_of_arrays(sizes), buckets, lambda: buckets.assign(sizes))
    return BucketedRecords(indices, buckets, shared(bucket_of))
