"""A dataset's training steps as one group of ranks takes them, and the way back into them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datamodules.datasets.released import (
    RELEASED,
    ReleasedRules,
    as_of_now,
    describe_rules,
    ignoring_forms,
)
from datamodules.datasets.roster import Roster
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

ROSTER, STAGE = "roster", "stage"  # keys of a state
_CONTINUE = (
    'If you meant that, pass on_data_change="continue" (--data.on_data_change continue) to go on '
    "with the records not yet seen."
)
_WITHOUT_ROSTER = (
    "The checkpoint does not say which records were seen, since its data state is of version 1. "
    'Resume it once on the unchanged data and save, and on_data_change="continue" will work.'
)
_RESTART = (
    'on_data_change="restart" keeps the weights and starts the data afresh. If the checkpoint is '
    "of another run, give this one a folder of its own."
)


@dataclass(frozen=True)
class TrainingStream:
    schedule: Schedule
    batching: Batching
    fingerprint: Fingerprint
    roster: Roster
    on_data_change: str
    why_captions_may_differ: str
    released: list[ReleasedRules] | None
    stage: int | None = None  # its number, if it is one of several

    @property
    def steps_per_epoch(self) -> int:
        return self.schedule.step_count(self.batching)

    def rest(self, position: Position) -> Plan:
        """The steps from `position` to the end of its epoch."""
        plan = self.schedule.after(position, self.batching)
        first_step = self.steps_per_epoch - len(plan)
        return plan[max(0, position.step - first_step) :]

    def save(self, position: Position, *, names_folders: bool = False) -> dict[str, Any]:
        seen = self.schedule.seen(position.onward(), self.batching, self.roster.lengths)
        state = write_state(position, self.batching, self.fingerprint)
        state |= {
            ROSTER: self.roster.saved(
                seen, position.gone, whole_paths=self.stage is not None, names=names_folders
            )
        }
        state |= {} if self.stage is None else {STAGE: self.stage}
        return state | {RELEASED: list(map(list, self.released))} if self.released else state

    def follows_stage_of(self, state: Mapping[str, Any]) -> bool:
        """Whether this is another stage than the one that the state was saved in."""
        return self.stage not in (None, state.get(STAGE, 0))

    def has_steps_after(self, state: Mapping[str, Any]) -> bool:
        """Whether anything would be left of an earlier stage's epoch."""
        position = read_state(state)[0]
        seen = self.roster.changes_since(state[ROSTER], position.gone).seen
        return self._carrying(position, seen).epoch == position.epoch

    def restore(self, state: Mapping[str, Any] | None) -> Position | None:
        """Where to go on from, with this stream's batching. None means from the beginning."""
        if state is None or not is_state(state):
            warn("The checkpoint has no position in the data, so the data starts afresh.")
            return None
        position, batching, fingerprint = read_state(state)
        position = position.onward()
        if self.follows_stage_of(state):
            return self._with_unseen(position, state, f"Stage {self.stage} begins")
        fingerprint = as_of_now(fingerprint, self.fingerprint, state["version"])
        if found := differences(fingerprint, self.fingerprint, "then", "now"):
            return self._after_change(position, state, found)
        if self.released and state["version"] == 1:
            notice(describe_rules(self.released))
        if state["version"] == 1 and (earlier := ignoring_forms(self.schedule)):
            return self._carrying(position, earlier.seen(position, batching, self.roster.lengths))
        return self._rebatched(position, batching)

    def _after_change(
        self, position: Position, state: Mapping[str, Any], found: str
    ) -> Position | None:
        changed = "The data, buckets or seed have changed since the checkpoint"
        if self.on_data_change == "restart":
            warn(f"{changed}, so the data starts afresh.")
            return None
        if self.why_captions_may_differ and CAPTIONS in found:
            found += f"\n{self.why_captions_may_differ}"
        if ROSTER not in state:
            raise DataError(f"{changed}:\n{found}\n{_WITHOUT_ROSTER} {_RESTART}")
        if self.on_data_change == "continue":
            return self._with_unseen(position, state, changed)
        changes = self.roster.changes_since(state[ROSTER], ())
        raise DataError(f"{changed}, with {changes}:\n{found}\n{_CONTINUE} {_RESTART}")

    def _with_unseen(self, position: Position, state: Mapping[str, Any], event: str) -> Position:
        changes = self.roster.changes_since(state[ROSTER], position.gone)
        onward = self._carrying(replace(position, gone=changes.gone), changes.seen)
        left = sum(
            np.count_nonzero(seen[records.indices] == 0)
            for seen, records in zip(changes.seen, self.schedule.sources, strict=True)
        )
        notice(
            f"{event}: {changes}. Epoch {position.epoch} has {left:,} left that it has not seen."
        )
        return onward

    def _carrying(self, position: Position, seen: Seen) -> Position:
        """Where the rest of the epoch begins, as a new plan of the records not yet seen."""
        start = Position(position.epoch, gone=position.gone)
        if not any(counts.any() for counts in seen):
            return start
        return self._at_start_of_rest(replace(start, carried=seen))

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
