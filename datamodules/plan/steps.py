"""A plan: the steps of one epoch, held as two arrays however long it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import overload

import numpy as np

from datamodules.plan.buckets import Size
from datamodules.plan.rows import PADDING, indices_of

STEP = np.dtype(
    [
        *(("start", np.int64), ("length", np.int32), ("bucket", np.uint16)),
        *(("height", np.int32), ("width", np.int32), ("source", np.uint16), ("epoch", np.int64)),
    ]
)


@dataclass(frozen=True, eq=False)
class Step:
    rows: np.ndarray  # (ranks, batch size)
    size: Size | None  # None where records have no buckets
    bucket: int
    source: int  # in a mix, the source's position
    epoch: int  # keys the random draws; in a mix, it follows the source's own passes

    @property
    def indices(self) -> np.ndarray:
        """The record in each row, or -1 for padding."""
        return indices_of(self.rows)

    def rows_of(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """(a rank's rows, with repeats of the step's own in place of padding; which are real)."""
        rows, is_real = self.rows[rank].copy(), self.rows[rank] != PADDING
        if not is_real.all():
            real = rows[is_real] if is_real.any() else self.rows[self.rows != PADDING][:1]
            rows[~is_real] = np.resize(real, np.count_nonzero(~is_real))
        return rows, is_real


@dataclass(frozen=True, eq=False)
class Plan(Sequence[Step]):
    rows: np.ndarray
    table: np.ndarray  # a STEP for each step, pointing into `rows`
    world_size: int

    def __len__(self) -> int:
        return len(self.table)

    @overload
    def __getitem__(self, at: int) -> Step: ...
    @overload
    def __getitem__(self, at: slice | np.ndarray) -> "Plan": ...
    def __getitem__(self, at: int | slice | np.ndarray) -> "Step | Plan":
        if isinstance(at, slice | np.ndarray):
            return replace(self, table=self.table[at])
        start, length, bucket, height, width, source, epoch = self.table[at].item()
        rows = np.array(self.rows[start : start + length], np.int64)
        size = (height, width) if height else None
        return Step(among_ranks(rows, self.world_size), size, bucket, source, epoch)

    def delivered(self) -> np.ndarray:
        """The rows of all steps, end to end, without padding."""
        rows = self._all_rows()
        return rows[rows != PADDING] if rows.min(initial=0) == PADDING else rows

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """For each row of `delivered`, the value of its step."""
        return np.repeat(values, self.table["length"], 0)[self._all_rows() != PADDING]

    def delivered_sizes(self) -> np.ndarray:
        return self.by_row(np.stack([self.table["height"], self.table["width"]], 1))

    def places(self) -> int:
        """The rows that all ranks load, padding included."""
        return int((-(-self.table["length"] // self.world_size)).sum()) * self.world_size

    def _all_rows(self) -> np.ndarray:
        starts, lengths = self.table["start"], self.table["length"]
        if len(self) and (lengths == lengths[0]).all() and not (starts % lengths[0]).any():
            whole = self.rows[: len(self.rows) // lengths[0] * lengths[0]]
            return whole.reshape(-1, lengths[0])[starts // lengths[0]].ravel()
        shifts = starts - (np.cumsum(lengths) - lengths)
        return self.rows[np.repeat(shifts, lengths) + np.arange(lengths.sum())]

    def of_source(self, source: int) -> "Plan":
        return self[self.table["source"] == source]

    def marked(self, **fields: int) -> "Plan":
        """The same plan with these fields of every step set."""
        table = self.table.copy()
        for name, value in fields.items():
            table[name] = value
        return replace(self, table=table)


def among_ranks(rows: np.ndarray, world_size: int) -> np.ndarray:
    """(ranks, batch size). If they do not divide evenly, the last ranks end in padding."""
    each, more = divmod(len(rows), world_size)
    if more:
        ends = more * (each + 1) + each * np.arange(1, world_size - more + 1)
        rows = np.insert(rows, ends, PADDING)
    return rows.reshape(world_size, -1)


def cut_into_steps(
    rows: np.ndarray, buckets: np.ndarray, lengths: np.ndarray, world_size: int
) -> Plan:
    """Steps of these buckets and lengths, with no size yet."""
    table = np.zeros(len(buckets), STEP)
    table["start"], table["length"] = np.cumsum(lengths) - lengths, lengths
    table["bucket"] = buckets
    return Plan(rows, table, world_size)


def join(plans: Sequence[Plan]) -> Plan:
    """One plan after another."""
    if len(plans) == 1:
        return plans[0]
    table = np.concatenate([plan.table for plan in plans])
    offsets = np.cumsum([0] + [len(plan.rows) for plan in plans[:-1]])
    table["start"] += np.repeat(offsets, [len(plan) for plan in plans])
    return Plan(np.concatenate([plan.rows for plan in plans]), table, plans[0].world_size)
