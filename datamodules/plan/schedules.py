"""Epoch after epoch, and the rest of an epoch whose batch size has changed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from datamodules.errors import DataError
from datamodules.plan.batching import Batching
from datamodules.plan.dealing import Records
from datamodules.plan.draws import key_of, permutation
from datamodules.plan.position import EpochPart, Position, Seen
from datamodules.plan.rows import indices_of, occurrences_of
from datamodules.plan.steps import Plan, join


@dataclass(frozen=True, eq=False)
class Schedule(ABC):
    sources: Sequence[Records]
    seed: int

    @abstractmethod
    def step_count(self, batching: Batching) -> int:
        """Steps in every epoch."""

    @abstractmethod
    def epoch(self, epoch: int, batching: Batching) -> Plan:
        """The whole epoch."""

    @abstractmethod
    def same_steps(self, one: Batching, other: Batching) -> bool:
        """Whether the two batchings give steps of the same rows."""

    @abstractmethod
    def after(self, position: Position, batching: Batching) -> Plan:
        """The steps of a position's epoch that follow its last change, or else all of them.

        The last step stands for the epoch's last, so step numbers count back from `step_count`.
        """

    @abstractmethod
    def seen(self, position: Position, batching: Batching, lengths: Sequence[int]) -> Seen:
        """How often each record has come in the position's epoch. `lengths` are the sources'."""


class DealtSchedule(Schedule):
    """Each step is dealt from one source. After a change, what is still due is dealt anew."""

    @abstractmethod
    def _due(self, epoch: int, plan: Plan, source: int) -> np.ndarray:
        """The rows that a source owes the epoch that `plan` is the whole of."""

    def _still_due(self, epoch: int, plan: Plan, source: int, seen: np.ndarray) -> np.ndarray:
        """The rows that it owes, if its records have come `seen` times."""
        rows = self.sources[source].rows(epoch)
        return rows[occurrences_of(rows) >= seen[indices_of(rows)]]

    def same_steps(self, one: Batching, other: Batching) -> bool:
        return all(
            records.same_steps(one.of_source(source), other.of_source(source))
            for source, records in enumerate(self.sources)
        )

    def after(self, position: Position, batching: Batching) -> Plan:
        return self._parts(position, batching)[-1]

    def seen(self, position: Position, batching: Batching, lengths: Sequence[int]) -> Seen:
        counts = [np.zeros(length, np.uint8) for length in lengths]
        counts = counts if position.carried is None else [own.copy() for own in position.carried]
        if not position.step and not position.history:
            return counts
        parts = (*position.history, EpochPart(batching, position.step))
        for part, plan in zip(parts, self._parts(position, batching), strict=True):
            for source, rows in enumerate(self._rows_before(part, plan)):
                counts[source] = _counted(counts[source], indices_of(rows))
        return counts

    def _parts(self, position: Position, batching: Batching) -> list[Plan]:
        """The plan that each part of the epoch began with. Every save asks again, so it is kept."""
        asked = (position.epoch, position.history, batching, id(position.carried))
        if asked not in self._last_parts:
            self._last_parts.clear()
            self._last_parts[asked] = self._new_parts(position, batching), position.carried
        return self._last_parts[asked][0]

    @cached_property
    def _last_parts(self) -> dict[object, tuple[list[Plan], Seen | None]]:
        return {}

    def _new_parts(self, position: Position, batching: Batching) -> list[Plan]:
        epoch, history, sources = position.epoch, position.history, range(len(self.sources))
        batchings = [*(part.batching for part in history), batching]
        plans = [self.epoch(epoch, batchings[0])]
        if position.carried is not None:
            due = [self._still_due(epoch, plans[0], n, position.carried[n]) for n in sources]
            plans = [self._dealt(due, plans[0], batchings[0], epoch, "carried")]
        elif history:
            due = [self._due(epoch, plans[0], source) for source in sources]
        for change, part in enumerate(history):
            due = list(map(_without, due, self._rows_before(part, plans[-1])))
            plans.append(self._dealt(due, plans[-1], batchings[change + 1], epoch, change))
        return plans

    def _rows_before(self, part: EpochPart, plan: Plan) -> list[np.ndarray]:
        """What each source has delivered of a part's plan."""
        done = plan[: max(0, part.stop - (self.step_count(part.batching) - len(plan)))]
        return [done.of_source(source).delivered() for source in range(len(self.sources))]

    def _dealt(
        self, due: list[np.ndarray], earlier: Plan, batching: Batching, epoch: int, change: object
    ) -> Plan:
        rests = []
        for source, records in enumerate(self.sources):
            key = key_of(self.seed, epoch, "rest", change, source)
            last_pass = earlier.of_source(source).table["epoch"].max(initial=epoch)
            rest = records.deal(due[source], batching.of_source(source), key)
            rests.append(rest.marked(source=source, epoch=last_pass))
        return interleave(rests, key_of(self.seed, epoch, "rest", change))[
            : self.step_count(batching)
        ]


class SingleSchedule(DealtSchedule):
    """One source: an epoch is one shuffle of it."""

    def step_count(self, batching: Batching) -> int:
        return steps_in(self.sources[0], batching, "The training data")

    def epoch(self, epoch: int, batching: Batching) -> Plan:
        self.step_count(batching)  # refuses too little data
        plan = self.sources[0].whole_pass(epoch, batching, key_of(self.seed, epoch, "order"))
        return plan.marked(epoch=epoch)

    def _due(self, epoch: int, plan: Plan, source: int) -> np.ndarray:
        return self.sources[0].rows(epoch)


def steps_in(records: Records, batching: Batching, name: str) -> int:
    """The number of steps that the records fill, which must be one or more."""
    if steps := records.step_count(batching):
        return steps
    size = records.global_batches(batching).max()
    raise DataError(
        f"{name} has {len(records)} records, fewer than one global batch of {size} "
        f"({size // batching.world_size} per rank x {batching.world_size} ranks). "
        "Lower batch_size, use fewer ranks, or add data."
    )


def interleave(plans: list[Plan], key: int) -> Plan:
    """The steps of one plan for each source, in a random order that keeps each plan's own."""
    joined = join(plans)
    turns = joined.table["source"][permutation(key, len(joined))]  # whose turn each step is
    place_of_step = np.argsort(turns, kind="stable")
    return joined[np.argsort(place_of_step)]


def _without(rows: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """`rows`, sorted, less one copy of each row in `seen`."""
    distinct, counts = np.unique(rows, return_counts=True)
    gone, times = np.unique(seen, return_counts=True)
    counts[distinct.searchsorted(gone)] -= times
    return distinct.repeat(counts)


def _counted(counts: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`counts` with one more for each of these records. It stays a byte each where it can."""
    is_among = np.zeros(len(counts), bool)
    is_among[indices] = True
    if np.count_nonzero(is_among) == len(indices) and counts.max(initial=0) < 255:
        return counts + is_among
    return (counts + np.bincount(indices, minlength=len(counts))).astype(np.uint32)
