"""A plan: the steps of one epoch, held as two arrays however long it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import overload

import numpy as np

from datamodules.plan.buckets import Size
from datamodules.plan.rows import PADDING, in_groups, indices_of, places_in_runs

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
    beside: tuple["Step", ...] = ()  # in a mix with `rows`, the other sources' parts of the batch

    @property
    def parts(self) -> list["Step"]:
        """One for each source that has rows in it."""
        return [replace(self, beside=()), *self.beside] if self.beside else [self]

    @property
    def indices(self) -> np.ndarray:
        """The record in each row, or -1 for padding."""
        return np.concatenate([indices_of(part.rows) for part in self.parts], axis=1)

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
    beside: tuple["Plan", ...] = ()  # in a mix with `rows`: the other sources, step for step
    least_width: int = 0  # each rank's rows are padded to this many
    group_size: int = 1  # `table` counts as if each of `rows` came so many times

    def __len__(self) -> int:
        return len(self.table)

    @overload
    def __getitem__(self, at: int) -> Step: ...
    @overload
    def __getitem__(self, at: slice | np.ndarray) -> "Plan": ...
    def __getitem__(self, at: int | slice | np.ndarray) -> "Step | Plan":
        if isinstance(at, slice | np.ndarray):
            return replace(self, table=self.table[at], beside=tuple(own[at] for own in self.beside))
        start, length, bucket, height, width, source, epoch = self.table[at].item()
        rows = in_groups(self.rows, np.arange(start, start + length), self.group_size)
        rows = among_ranks(rows, self.world_size)
        if (lacking := self.least_width - rows.shape[1]) > 0:
            rows = np.pad(rows, ((0, 0), (0, lacking)), constant_values=PADDING)
        size = (height, width) if height else None
        return Step(rows, size, bucket, source, epoch, tuple(own[at] for own in self.beside))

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
        widths = np.maximum(-(-self.table["length"] // self.world_size), self.least_width)
        return int(widths.sum()) * self.world_size

    def with_steps(self, count: int, keeps_ranks: bool) -> "Plan":
        """The plan with its longest steps halved, or its shortest left out, until it has so many.

        With `keeps_ranks` a row stays on its rank, and the other half's rows become padding.
        """
        plan = self
        while len(plan) < count:
            sizes = np.bincount(plan.by_row(np.arange(len(plan))))
            longest = np.argsort(-sizes, kind="stable")[: count - len(plan)]
            plan = plan.halved(np.sort(longest[sizes[longest] > 1]), keeps_ranks)
        if len(plan) > count:
            return plan[np.sort(np.argsort(-plan.table["length"], kind="stable")[:count])]
        return plan

    def halved(self, steps: np.ndarray, keeps_ranks: bool) -> "Plan":
        table, seconds, rows = self.table.copy(), self.table[steps], [self.rows.copy()]
        end = len(self.rows)
        for at, (start, length) in enumerate(seconds[["start", "length"]].tolist()):
            first = rows[0][start : start + length]
            real = np.flatnonzero(first != PADDING)
            cut = real[len(real) // 2]
            if keeps_ranks:
                rows.append(np.where(np.arange(length) < cut, PADDING, first))
                first[cut:], seconds["start"][at], end = PADDING, end, end + length
            else:
                table["length"][steps[at]] = cut
                seconds["start"][at], seconds["length"][at] = start + cut, length - cut
        return replace(self, rows=np.concatenate(rows), table=np.insert(table, steps + 1, seconds))

    def _all_rows(self) -> np.ndarray:
        starts, lengths = self.table["start"], self.table["length"]
        if self.group_size > 1:
            return in_groups(
                self.rows, starts.repeat(lengths) + places_in_runs(lengths), self.group_size
            )
        if len(self) and (lengths == lengths[0]).all() and not (starts % lengths[0]).any():
            whole = self.rows[: len(self.rows) // lengths[0] * lengths[0]]
            return whole.reshape(-1, lengths[0])[starts // lengths[0]].ravel()
        shifts = starts - (np.cumsum(lengths) - lengths)
        return self.rows[np.repeat(shifts, lengths) + np.arange(lengths.sum())]

    def of_source(self, source: int) -> "Plan":
        if self.beside:
            return (replace(self, beside=()), *self.beside)[source]
        return self[self.table["source"] == source]

    def marked(self, **fields: int) -> "Plan":
        """A copy of the plan, with these fields of every step set."""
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
