"""A split: its source, its records, and how a step of them becomes a batch."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from datamodules.load.rows import Rows
from datamodules.plan.buckets import Buckets
from datamodules.plan.pool import NO_BUCKETS, Pool
from datamodules.plan.steps import Step
from datamodules.sources.source import Source


class Builder(Protocol):
    """Makes the keys of a batch that depend on the kind of data."""

    # Whether it decodes or unpickles. If it only copies, handing a batch over from a worker
    # process would be most of the cost, and threads do the work.
    heavy: ClassVar[bool]

    def __call__(self, rows: Rows) -> dict[str, Any]: ...

    def meanings(self) -> dict[str, object]:
        """What is known of how its numbers came about. Sources in a mix must agree on that."""


class Loaded(NamedTuple):
    batch: dict[str, Any]
    problems: dict[int, str]  # by record


@dataclass(frozen=True, eq=False)
class Split:
    source: Source
    pool: Pool
    build: Builder
    seed: int = 0
    null_text_ratio: float = 0.0
    max_bad_fraction: float = 0.0

    @classmethod
    def of(cls, source: Source, build: Builder, buckets: Buckets = NO_BUCKETS) -> "Split":
        """All of a source. With one bucket there is no choice to make, and no size is read."""
        sizes = source.sizes() if len(buckets.sizes) > 1 else None
        bucket_of = np.zeros(len(source), np.uint16) if sizes is None else buckets.assign(sizes)
        records = np.arange(len(source), dtype=np.int32)[source.usable()]
        return cls(source, Pool(records, bucket_of, buckets), build)

    def only(self, records: np.ndarray) -> "Split":
        return replace(self, pool=replace(self.pool, records=records))

    def alone(self, index: int) -> Step:
        """A step of just this record, in its own bucket."""
        bucket = int(self.pool.bucket_of[index])
        size = self.pool.buckets.sizes[bucket]
        return Step(np.array([[index]]), size if size[0] else None, bucket, 0, 0)

    def load(self, step: Step, rank: int, training: bool, *, stand_ins: bool = True) -> Loaded:
        rows = Rows(step, rank, training, self.pool, self.seed, self.null_text_ratio, stand_ins)
        batch = self.build(rows)
        batch["text_dropped"] = rows.dropped(rows.indices)
        if training:
            batch["indices"] = rows.indices
        else:  # an unreadable record keeps its place, so that the user can tell which it was
            batch |= {"indices": rows.planned, "valid": rows.valid}
        return Loaded(batch, rows.problems)
