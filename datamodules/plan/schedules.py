"""Epoch after epoch, for one source or a mix of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.errors import DataError
from datamodules.plan.draws import key_of, permutation
from datamodules.plan.pool import Batching, Pool
from datamodules.plan.steps import Plan, join

# An earlier part of an epoch: the batching that it ran with, and the step that it stopped at.
Stretch = tuple[Batching, int]


@dataclass(frozen=True, eq=False)
class Schedule(ABC):
    pools: Sequence[Pool]
    seed: int

    @abstractmethod
    def count(self, batching: Batching) -> int:
        """Steps in every epoch."""

    @abstractmethod
    def epoch(self, epoch: int, batching: Batching) -> Plan:
        """The whole epoch."""

    @abstractmethod
    def _due(self, plan: Plan, source: int) -> np.ndarray:
        """What a source owes the epoch that `plan` is the whole of."""

    def same_steps(self, one: Batching, other: Batching) -> bool:
        return all(
            np.array_equal(one.global_sizes(pool.buckets), other.global_sizes(pool.buckets))
            for pool in self.pools
        )

    def after(self, epoch: int, history: Sequence[Stretch], batching: Batching) -> Plan:
        """The end of an epoch that began with other batchings: what `history` left unseen.

        Its last step stands for the epoch's last, so step numbers count back from `count`.
        """
        batchings = [*(earlier for earlier, _ in history), batching]
        plan = self.epoch(epoch, batchings[0])
        due = [self._due(plan, source) for source in range(len(self.pools))] if history else []
        for change, (earlier, stop) in enumerate(history):
            seen = plan[: max(0, stop - self.count(earlier) + len(plan))]
            parts = []
            for source, pool in enumerate(self.pools):
                due[source] = _without(due[source], seen[seen.table["source"] == source])
                key = key_of(self.seed, epoch, "rest", change, source)
                last_pass = plan.table["epoch"][plan.table["source"] == source].max(initial=epoch)
                part = pool.deal(due[source], batchings[change + 1], key)
                parts.append(part.marked(source=source, epoch=last_pass))
            plan = _interleave(parts, key_of(self.seed, epoch, "rest", change))
            plan = plan[: self.count(batchings[change + 1])]
        return plan


class SingleSchedule(Schedule):
    """One source: an epoch is one shuffle of it."""

    def count(self, batching: Batching) -> int:
        return _count(self.pools[0], batching, "The training data")

    def epoch(self, epoch: int, batching: Batching) -> Plan:
        self.count(batching)
        (pool,) = self.pools
        plan = pool.deal(pool.records, batching, key_of(self.seed, epoch, "order"))
        return plan.marked(epoch=epoch)

    def _due(self, plan: Plan, source: int) -> np.ndarray:
        return self.pools[0].records


@dataclass(frozen=True, eq=False)
class MixedSchedule(Schedule):
    """Each source is an endless run of shuffled passes, and an epoch takes its share of each."""

    weights: Sequence[float]

    def count(self, batching: Batching) -> int:
        return sum(_count(pool, batching, f"Source {n}") for n, pool in enumerate(self.pools))

    def epoch(self, epoch: int, batching: Batching) -> Plan:
        parts = []
        for source, steps in enumerate(self._shares(batching)):
            part = self._steps(source, epoch * steps, (epoch + 1) * steps, batching)
            parts.append(part.marked(source=source))
        return _interleave(parts, key_of(self.seed, epoch, "mix"))

    def _due(self, plan: Plan, source: int) -> np.ndarray:
        return plan[plan.table["source"] == source].delivered()

    def _shares(self, batching: Batching) -> list[int]:
        """Steps for each source, by largest remainder."""
        total = self.count(batching)
        exact = np.array(self.weights) / sum(self.weights) * total
        steps = exact.astype(np.int64)
        steps[np.argsort(steps - exact, kind="stable")[: total - steps.sum()]] += 1
        if not steps.all():
            raise DataError(
                f"Source {steps.argmin()} would get none of an epoch's {total} steps. "
                "Raise its weight, or lower batch_size."
            )
        return steps.tolist()

    def _steps(self, source: int, start: int, stop: int, batching: Batching) -> Plan:
        """Steps of one source's run. No record is left out: a step may span two passes."""
        pool, size = self.pools[source], batching.batch_size * batching.world_size
        count = len(pool.records)

        def cut(number: int) -> tuple[np.ndarray, np.ndarray]:
            """A pass's shuffle, and apart from it, its tail, which shares a step with the next."""
            # Below two batches, only a shuffle that stays the same keeps a step free of repeats.
            key = key_of(self.seed, "pass", source, number * (count >= 2 * size))
            order = pool.records[permutation(key, count)]
            end = count - (number + 1) * count % size
            return order[:end], order[end:]

        passes = range(start * size // count, (stop * size - 1) // count + 1)
        parts, tail = [], cut(passes[0] - 1)[1]
        for number in passes:
            order, own_tail = cut(number)
            head = np.flatnonzero(~np.isin(order[:size], tail))[: -len(tail) % size]
            key = key_of(self.seed, "order", source, number)
            # The spanning step has draws of its own, since both passes' hold some of its records.
            for n, records in enumerate((np.append(tail, order[head]), np.delete(order, head))):
                parts.append(pool.deal(records, batching, key).marked(epoch=2 * number + n))
            tail = own_tail
        first = passes[0] * count // size
        return join(parts)[start - first : stop - first]


def _count(pool: Pool, batching: Batching, name: str) -> int:
    if steps := pool.count(batching):
        return steps
    size = batching.global_sizes(pool.buckets).max()
    raise DataError(
        f"{name} has {len(pool.records)} records, fewer than one global batch of {size} "
        f"({size // batching.world_size} per rank x {batching.world_size} ranks). "
        "Lower batch_size, use fewer ranks, or add data."
    )


def _interleave(parts: list[Plan], key: int) -> Plan:
    """The steps of all parts in a random order that keeps each part's own."""
    plan = join(parts)
    turns = plan.table["source"][permutation(key, len(plan))]
    return plan[np.argsort(np.argsort(turns, kind="stable"))]


def _without(records: np.ndarray, seen: Plan) -> np.ndarray:
    """`records` less one copy of each record in `seen`."""
    counts = np.bincount(records)
    counts -= np.bincount(seen.delivered(), minlength=len(counts))
    return np.repeat(np.arange(len(counts), dtype=records.dtype), counts)
