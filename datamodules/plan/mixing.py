"""Several sources in one epoch, by weight.

Each source is an endless line of shuffled passes over its records, cut into steps. An epoch takes
its share of steps from each line, and the next epoch goes on from there. With 10 records and a
global batch of 4:

    pass     0 0 0 0   0 0 0 0   0 0 1 1   1 1 1 1   1 1 1 1   2 2 2 2 ...
    step        0         1         2         3         4         5

Step 2 spans two passes. It holds the *tail* of pass 0, and is filled up with the *head* of pass 1:
the first records there that the tail does not hold. The rest of a pass is its *body*.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.errors import DataError
from datamodules.plan.batching import Batching
from datamodules.plan.draws import key_of, permutation
from datamodules.plan.rows import as_rows, indices_of, occurrences_of
from datamodules.plan.schedules import DealtSchedule, interleave, steps_in
from datamodules.plan.steps import Plan, join


@dataclass(frozen=True, eq=False)
class MixedSchedule(DealtSchedule):
    weights: Sequence[float]

    def step_count(self, batching: Batching) -> int:
        return sum(
            steps_in(own, batching.of_source(n), f"Source {n}")
            for n, own in enumerate(self.sources)
        )

    def epoch(self, epoch: int, batching: Batching) -> Plan:
        plans = []
        for source, share in enumerate(self._shares(batching)):
            own = batching.of_source(source)
            is_even = self.sources[source].has_full_steps and own.pixels_per_batch is None
            line = self._steps if is_even else self._whole_passes
            steps = line(source, epoch * share, (epoch + 1) * share, own)
            plans.append(steps.marked(source=source))
        return interleave(plans, key_of(self.seed, epoch, "mix"))

    def _due(self, epoch: int, plan: Plan, source: int) -> np.ndarray:
        return plan.of_source(source).delivered()

    def _still_due(self, epoch: int, plan: Plan, source: int, seen: np.ndarray) -> np.ndarray:
        """What is left of the source's share, taken from the records that have come least often."""
        records, steps = self.sources[source], plan.of_source(source)
        rows = records.rows(epoch)
        rows = rows[permutation(key_of(self.seed, epoch, "due", source), len(rows))]
        planned = indices_of(steps.delivered())  # these go first, so that the line goes on
        rows = rows[np.argsort(~np.isin(indices_of(rows), planned), kind="stable")]
        indices, share = indices_of(rows), len(planned)
        if 0 < share - len(rows) < steps.table["length"].max():  # one pass, but for rounding
            share = len(rows)
        lacking, due = share - int(seen[records.indices].sum()), [rows[:0]]
        occurrences, copies = occurrences_of(rows).astype(np.int64), np.bincount(indices)[indices]
        while lacking > 0:
            due.append(as_rows(indices, occurrences)[occurrences >= seen[indices]][:lacking])
            lacking, occurrences = lacking - len(due[-1]), occurrences + copies
        return np.concatenate(due)

    def _shares(self, batching: Batching) -> list[int]:
        """Each source's steps in an epoch. Those that lose most by rounding down get one more."""
        total = self.step_count(batching)
        exact = np.array(self.weights) / sum(self.weights) * total
        shares = exact.astype(np.int64)
        by_largest_loss = np.argsort(shares - exact, kind="stable")
        shares[by_largest_loss[: total - shares.sum()]] += 1
        if not shares.all():
            raise DataError(
                f"Source {shares.argmin()} would get none of an epoch's {total} steps. "
                "Raise its weight, or lower batch_size."
            )
        return shares.tolist()

    def _steps(self, source: int, start: int, stop: int, batching: Batching) -> Plan:
        """Steps `start` to `stop` of one source's line."""
        records, batch = self.sources[source], batching.global_batch
        first_pass = start * batch // len(records)
        last_pass = (stop * batch - 1) // len(records)

        plans = []
        _, earlier_tail = self._pass(source, first_pass - 1, batch)
        for number in range(first_pass, last_pass + 1):
            order, tail = self._pass(source, number, batch)
            free_places = -len(earlier_tail) % batch
            head = np.flatnonzero(~np.isin(order[:batch], earlier_tail))[:free_places]
            spanning, body = np.append(earlier_tail, order[head]), np.delete(order, head)
            # The spanning step has draws of its own, since it holds records of both passes.
            key = key_of(self.seed, "order", source, number)
            plans.append(records.deal(spanning, batching, key).marked(epoch=2 * number))
            plans.append(records.deal(body, batching, key).marked(epoch=2 * number + 1))
            earlier_tail = tail
        steps_before = first_pass * len(records) // batch
        return join(plans)[start - steps_before : stop - steps_before]

    def _whole_passes(self, source: int, start: int, stop: int, batching: Batching) -> Plan:
        """Steps `start` to `stop` of a source whose steps differ in length. It has no tails."""
        records = self.sources[source]
        length, plans = records.step_count(batching), []
        for number in range(start // length, (stop - 1) // length + 1):
            key = key_of(self.seed, "order", source, number)
            plans.append(records.whole_pass(number, batching, key).marked(epoch=number))
        return join(plans)[start % length :][: stop - start]

    def _pass(self, source: int, number: int, batch: int) -> tuple[np.ndarray, np.ndarray]:
        """One shuffle of a source: (its head and body, its tail)."""
        indices = self.sources[source].indices
        # Below two batches, only a shuffle that stays the same keeps a step free of repeats.
        shuffle = number if len(indices) >= 2 * batch else 0
        order = indices[permutation(key_of(self.seed, "pass", source, shuffle), len(indices))]
        records_so_far = (number + 1) * len(indices)
        tail_start = len(indices) - records_so_far % batch
        return order[:tail_start], order[tail_start:]
