"""Epoch after epoch, and the rest of an epoch whose batch size has changed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.errors import DataError
from datamodules.plan.batching import Batching
from datamodules.plan.dealing import Records
from datamodules.plan.draws import key_of, permutation
from datamodules.plan.position import EpochPart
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
    def _due(self, plan: Plan, source: int) -> np.ndarray:
        """The records that a source owes the epoch that `plan` is the whole of."""

    def same_steps(self, one: Batching, other: Batching) -> bool:
        return all(records.same_steps(one, other) for records in self.sources)

    def after(self, epoch: int, history: Sequence[EpochPart], batching: Batching) -> Plan:
        """The end of an epoch that began with other batchings: what `history` left unseen.

        Its last step stands for the epoch's last, so step numbers count back from `step_count`.
        """
        batchings = [*(part.batching for part in history), batching]
        plan = self.epoch(epoch, batchings[0])
        due = [self._due(plan, source) for source in range(len(self.sources))] if history else []
        for change, part in enumerate(history):
            first_step = self.step_count(part.batching) - len(plan)
            seen = plan[: max(0, part.stop - first_step)]
            following, rests = batchings[change + 1], []
            for source, records in enumerate(self.sources):
                due[source] = _without(due[source], seen.of_source(source))
                key = key_of(self.seed, epoch, "rest", change, source)
                last_pass = plan.of_source(source).table["epoch"].max(initial=epoch)
                rest = records.deal(due[source], following, key)
                rests.append(rest.marked(source=source, epoch=last_pass))
            plan = interleave(rests, key_of(self.seed, epoch, "rest", change))
            plan = plan[: self.step_count(following)]
        return plan


class SingleSchedule(Schedule):
    """One source: an epoch is one shuffle of it."""

    def step_count(self, batching: Batching) -> int:
        return steps_in(self.sources[0], batching, "The training data")

    def epoch(self, epoch: int, batching: Batching) -> Plan:
        self.step_count(batching)  # refuses too little data
        (records,) = self.sources
        plan = records.deal(records.indices, batching, key_of(self.seed, epoch, "order"))
        return plan.marked(epoch=epoch)

    def _due(self, plan: Plan, source: int) -> np.ndarray:
        return self.sources[0].indices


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


def _without(indices: np.ndarray, seen: Plan) -> np.ndarray:
    """`indices` less one copy of each record in `seen`."""
    counts = np.bincount(indices)
    counts -= np.bincount(seen.delivered(), minlength=len(counts))
    return np.repeat(np.arange(len(counts), dtype=indices.dtype), counts)
