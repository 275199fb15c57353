"""Where a run is in its data, and how checkpoints hold that."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import DataError
from datamodules.plan.batching import Batching
from datamodules.plan.encoding import counts_as_text, counts_from_text

FORMAT, VERSION = "t2i-datamodules", 2

Fingerprint = Mapping[str, str | int]  # all that a plan depends on, by name
CAPTIONS = "files and captions"  # one of those names
FORMS = "forms of references"
EXTRA = "extra "  # begins the name of an entry that only counts where both fingerprints have it


Seen = Sequence[np.ndarray]
_DIGEST = re.compile("[0-9a-f]{12}")


class EpochPart(NamedTuple):
    """An earlier part of an epoch, which ran with another batching."""

    batching: Batching
    stop: int  # the step that it stopped at


@dataclass(frozen=True, eq=False)
class Position:
    """A point in the data: after `step` steps of an epoch."""

    epoch: int = 0
    step: int = 0
    history: tuple[EpochPart, ...] = ()
    finished: bool = False  # the epoch ended there, be it by limit_train_batches
    # For each source, how often each record had come in this epoch before its plan was made anew.
    carried: Seen | None = None
    gone: tuple[
        Any, ...
    ] = ()  # rosters of what had come in this epoch, and has left the data since

    def onward(self) -> "Position":
        return Position(self.epoch + 1) if self.finished else self


def write_state(position: Position, batching: Batching, fingerprint: Fingerprint) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "fingerprint": dict(fingerprint),
        "epoch": position.epoch,
        "step": position.step,
        "finished": position.finished,
        "batching": batching.as_list(),
        "history": [[part.batching.as_list(), part.stop] for part in position.history],
        "carried": None
        if position.carried is None
        else list(map(counts_as_text, position.carried)),
        "gone": list(position.gone),
    }


def read_state(state: Mapping[str, Any]) -> tuple[Position, Batching, Fingerprint]:
    if state["version"] not in range(1, VERSION + 1):
        raise DataError(
            f"The checkpoint's data state is of version {state['version']}, and this release reads "
            f"up to version {VERSION}. Upgrade t2i-datamodules."
        )
    history = tuple(
        EpochPart(Batching.from_list(batching), stop) for batching, stop in state["history"]
    )
    carried = list(map(counts_from_text, state["carried"])) if state.get("carried") else None
    gone = tuple(state.get("gone", ()))
    position = Position(state["epoch"], state["step"], history, state["finished"], carried, gone)
    return position, Batching.from_list(state["batching"]), state["fingerprint"]


def is_state(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("format") == FORMAT


def find_state(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Lightning files it under the DataModule's class name, which may have changed since."""
    return next(filter(is_state, checkpoint.values()), None)


def differences(one: Fingerprint, other: Fingerprint, first: str, second: str) -> str:
    """A line for each entry that differs, or that only one of them has."""
    return "\n".join(
        f"  {name}: not the same {first} as {second}"
        if _DIGEST.match(str(one.get(name) or other.get(name))) and name != "seed"
        else f"  {name}: {one.get(name)} {first}, {other.get(name)} {second}"
        for name in {**one, **other}
        if one.get(name) != other.get(name)
        and (not name.startswith(EXTRA) or name in one.keys() & other)
    )
