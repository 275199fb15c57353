"""A dataset's training steps as one group of ranks takes them, and the way back into them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from datamodules.datasets.released import (
    RELEASED,
    ReleasedRules,
    as_of_now,
    describe_rules,
    ignoring_forms,
)
from datamodules.errors import DataError
from datamodules.io.notices import notice, warn
from datamodules.plan.batching import Batching
from datamodules.plan.position import (
    CAPTIONS,
    EpochPart,
    Fingerprint,
    Position,
    Seen,
    differences,
    is_state,
    read_state,
    write_state,
)
from datamodules.plan.schedules import Schedule
from datamodules.plan.steps import Plan


@dataclass(frozen=True)
class TrainingStream:
    schedule: Schedule
    batching: Batching
    fingerprint: Fingerprint
    restart_on_change: bool
    why_captions_may_differ: str
    lengths: Sequence[int]  # of the sources
    released: list[ReleasedRules] | None

    @property
    def steps_per_epoch(self) -> int:
        return self.schedule.step_count(self.batching)

    def rest(self, position: Position) -> Plan:
        """The steps from `position` to the end of its epoch."""
        plan = self.schedule.after(position, self.batching)
        first_step = self.steps_per_epoch - len(plan)
        return plan[max(0, position.step - first_step) :]

    def save(self, position: Position) -> dict[str, Any]:
        state = write_state(position, self.batching, self.fingerprint)
        return state | {RELEASED: list(map(list, self.released))} if self.released else state

    def restore(self, state: Mapping[str, Any] | None) -> Position | None:
        """Where to go on from, with this stream's batching. None means from the beginning."""
        if state is None or not is_state(state):
            warn("The checkpoint has no position in the data, so the data starts afresh.")
            return None
        position, batching, fingerprint = read_state(state)
        fingerprint = as_of_now(fingerprint, self.fingerprint, state["version"])
        if found := differences(fingerprint, self.fingerprint, "then", "now"):
            changed = "The data, buckets or seed have changed since the checkpoint"
            if self.restart_on_change:
                warn(f"{changed}, so the data starts afresh.")
                return None
            if self.why_captions_may_differ and CAPTIONS in found:
                found += f"\n{self.why_captions_may_differ}"
            raise DataError(
                f'{changed}:\n{found}\nUndo that, or pass on_data_change="restart" '
                "(--data.on_data_change restart) to keep the weights and start the data afresh. "
                "If the checkpoint is of another run, give this one a folder of its own."
            )
        if self.released and state["version"] == 1:
            notice(describe_rules(self.released))
        if state["version"] == 1 and (earlier := ignoring_forms(self.schedule)):
            return self._carrying(
                position.onward(), earlier.seen(position.onward(), batching, self.lengths)
            )
        return self._rebatched(position.onward(), batching)

    def _carrying(self, position: Position, seen: Seen) -> Position:
        """Where the rest of the epoch begins, as a new plan of the records not yet seen."""
        if not any(counts.any() for counts in seen):
            return Position(position.epoch)
        return self._at_start_of_rest(Position(position.epoch, carried=seen))

    def _at_start_of_rest(self, position: Position) -> Position:
        if rest := self.schedule.after(position, self.batching):
            return replace(position, step=self.steps_per_epoch - len(rest))
        return Position(position.epoch + 1)

    def _rebatched(self, position: Position, earlier: Batching) -> Position:
        """A position that was reached with another batching, in this one's steps."""
        is_start_of_epoch = not position.step and not position.history and position.carried is None
        if is_start_of_epoch or self.schedule.same_steps(earlier, self.batching):
            return position
        history = (*position.history, EpochPart(earlier, position.step))
        onward = self._at_start_of_rest(replace(position, history=history))
        steps = (self.steps_per_epoch - onward.step) * (onward.epoch == position.epoch)
        notice(
            f"The global batch has changed from {earlier} to {self.batching}. The rest of "
            f"epoch {position.epoch} is {steps} steps of the records not yet seen."
        )
        return onward
