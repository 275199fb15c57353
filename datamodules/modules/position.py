"""Where a run is in its data, and the state that checkpoints hold."""

import hashlib
import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from datamodules.errors import DataError
from datamodules.load.split import Split
from datamodules.modules import ranks
from datamodules.plan.pool import Batching
from datamodules.plan.schedules import Schedule, Stretch
from datamodules.plan.steps import Plan

log = logging.getLogger(__name__)

FORMAT, VERSION = "t2i-datamodules", 1


@dataclass(frozen=True)
class Position:
    """A point in the data: after `step` steps of an epoch."""

    epoch: int = 0
    step: int = 0
    history: tuple[Stretch, ...] = ()  # this epoch's earlier parts, if the batching has changed
    finished: bool = False  # the epoch ended there, be it by limit_train_batches

    def onward(self) -> "Position":
        return Position(self.epoch + 1) if self.finished else self


def fingerprint(splits: Sequence[Split]) -> dict[str, Any]:
    """All that the plan takes from these splits, and nothing that depends on where they lie."""

    def digest(*parts: Any) -> str:
        return hashlib.sha256(b"".join(map(bytes, parts))).hexdigest()[:16]

    pools = [split.pool for split in splits]
    columns = {
        "records": [str(len(pool.records)) for pool in pools],
        "files and captions": [
            digest(s.source.digest.encode(), s.pool.records.data) for s in splits
        ],
        "buckets": [" ".join(f"{h}x{w}" for h, w in p.buckets.sizes if h) for p in pools],
        "bucket of each record": [digest(p.bucket_of[p.records].data) for p in pools],
    }
    return {name: " + ".join(values) for name, values in columns.items()}


@dataclass(frozen=True)
class Run:
    """The training stream as this process group takes it."""

    schedule: Schedule
    batching: Batching
    fingerprint: dict[str, Any]
    restart_on_change: bool

    @property
    def steps_per_epoch(self) -> int:
        return self.schedule.count(self.batching)

    def rest(self, position: Position) -> Plan:
        """The steps from `position` to the end of its epoch."""
        plan = self.schedule.after(position.epoch, position.history, self.batching)
        return plan[max(0, position.step - self.steps_per_epoch + len(plan)) :]

    def save(self, position: Position) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "fingerprint": self.fingerprint,
            "epoch": position.epoch,
            "step": position.step,
            "finished": position.finished,
            "batching": list(astuple(self.batching)),
            "history": [[list(astuple(batching)), stop] for batching, stop in position.history],
        }

    def restore(self, state: Mapping[str, Any] | None) -> Position | None:
        """Where to go on from, with this run's batching. None means from the beginning."""
        if not is_state(state):
            return _afresh("The checkpoint has no position in the data")
        assert state is not None
        position, batching = read_state(state)
        position = position.onward()
        if found := ranks.differences(state["fingerprint"], self.fingerprint, "then", "now"):
            if self.restart_on_change:
                return _afresh("The data, buckets or seed have changed since the checkpoint")
            raise DataError(
                f"The data, buckets or seed have changed since the checkpoint:\n{found}\nUndo "
                'that, or pass on_data_change="restart" (--data.on_data_change restart) to keep '
                "the weights and start the data afresh. If the checkpoint is of another run, give "
                "this one a folder of its own."
            )
        if self.schedule.same_steps(batching, self.batching):
            return position
        if not position.step and not position.history:
            return position
        history = (*position.history, (batching, position.step))
        rest = self.schedule.after(position.epoch, history, self.batching)
        if ranks.is_first():
            log.warning(
                f"The global batch has changed from {batching} to {self.batching}. The rest of "
                f"epoch {position.epoch} is {len(rest)} steps of the records not yet seen."
            )
        if not rest:
            return Position(position.epoch + 1)
        return Position(position.epoch, self.steps_per_epoch - len(rest), history)


def is_state(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("format") == FORMAT


def find_state(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Lightning files it under the DataModule's class name, which may have changed since."""
    return next(filter(is_state, checkpoint.values()), None)


def read_state(state: Mapping[str, Any]) -> tuple[Position, Batching]:
    if state["version"] != VERSION:
        raise DataError(
            f"The checkpoint's data state is of version {state['version']}, and this release reads "
            f"version {VERSION}. Upgrade t2i-datamodules."
        )
    history = tuple((Batching(*batching), stop) for batching, stop in state["history"])
    position = Position(state["epoch"], state["step"], history, state["finished"])
    return position, Batching(*state["batching"])


def _afresh(reason: str) -> Position | None:
    if ranks.is_first():
        warnings.warn(f"{reason}, so the data starts afresh.", stacklevel=1)
    return None
