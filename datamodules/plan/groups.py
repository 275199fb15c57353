"""`group_size`: each record fills that many rows in a row, across ranks and across steps.

Records are dealt into *blocks*, the fewest whose groups fill whole steps. A block has one bucket.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from datamodules.errors import DataError
from datamodules.plan.batching import Batching
from datamodules.plan.position import EpochPart, Position, Seen
from datamodules.plan.schedules import Schedule
from datamodules.plan.steps import Plan


@dataclass(frozen=True, eq=False)
class GroupedSchedule(Schedule):
    blocks: Schedule
    group_size: int

    def step_count(self, batching: Batching) -> int:
        try:
            blocks = self.blocks.step_count(self._of_blocks(batching))
        except DataError as error:
            raise DataError(
                f"With group_size={self.group_size}, batches count groups. {error}"
            ) from None
        return blocks * self._steps_in_block(batching)

    def epoch(self, epoch: int, batching: Batching) -> Plan:
        return self.after(Position(epoch), batching)

    def same_steps(self, one: Batching, other: Batching) -> bool:
        return one.global_batch == other.global_batch

    def after(self, position: Position, batching: Batching) -> Plan:
        self.step_count(batching)  # refuses too little data
        plan = self.blocks.after(self._in_blocks(position, batching), self._of_blocks(batching))
        steps, table = self._steps_in_block(batching), plan.table
        cuts = table["length"][:, None].astype(np.int64) * self.group_size * np.arange(steps + 1)
        cuts //= steps
        table = table.repeat(steps)
        table["start"] = table["start"] * self.group_size + cuts[:, :-1].ravel()
        table["length"] = np.diff(cuts).ravel()
        return Plan(plan.rows, table, batching.world_size, group_size=self.group_size)

    def seen(self, position: Position, batching: Batching, lengths: Sequence[int]) -> Seen:
        in_blocks = self._in_blocks(position, batching)
        return self.blocks.seen(in_blocks, self._of_blocks(batching), lengths)

    def _in_blocks(self, position: Position, batching: Batching) -> Position:
        """A block that was cut short counts as not seen, so that its groups come again whole."""
        history = tuple(
            EpochPart(self._of_blocks(own), stop // self._steps_in_block(own))
            for own, stop in position.history
        )
        return replace(
            position, step=position.step // self._steps_in_block(batching), history=history
        )

    def _of_blocks(self, batching: Batching) -> Batching:
        return Batching(math.lcm(batching.global_batch, self.group_size) // self.group_size)

    def _steps_in_block(self, batching: Batching) -> int:
        return math.lcm(batching.global_batch, self.group_size) // batching.global_batch
