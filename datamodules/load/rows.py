"""One rank's share of a step as it is being loaded: its records, draws and failures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from datamodules.errors import BadRecord, DataError
from datamodules.plan.draws import bits, key_of, uniform
from datamodules.plan.pool import Pool
from datamodules.plan.steps import PADDING, Step

_TRIES = 16  # stand-ins from the step's bucket, and as many again from anywhere


@dataclass
class Rows:
    step: Step
    rank: int
    training: bool
    pool: Pool
    seed: int
    null_text_ratio: float
    stand_ins: bool = True  # without them, a bad record is raised
    problems: dict[int, str] = field(default_factory=dict)  # why a record could not be read

    def __post_init__(self) -> None:
        planned = self.step.indices[self.rank]
        self.valid = planned != PADDING
        self.planned = np.where(self.valid, planned, self.step.indices[0, 0])
        self.indices = self.planned.copy()  # `read_each` puts stand-ins here

    def __len__(self) -> int:
        return len(self.indices)

    def key(self, purpose: str) -> int:
        return key_of(self.seed, self.step.epoch, purpose)

    def draw(self, purpose: str, indices: np.ndarray | int) -> np.ndarray:
        """A number in [0, 1) for each record."""
        return uniform(self.key(purpose), np.atleast_1d(indices))

    def chance(self, purpose: str, probability: float, indices: np.ndarray | int) -> np.ndarray:
        """For each record, whether it happens. Outside training, nothing does."""
        if not self.training or not probability:
            return np.zeros(np.size(indices), bool)
        return self.draw(purpose, indices) < probability

    def dropped(self, indices: np.ndarray | int) -> np.ndarray:
        return self.chance("drop", self.null_text_ratio, indices)

    def caption(
        self, indices: np.ndarray | int, counts: np.ndarray | int, fixed: int
    ) -> np.ndarray:
        """Which of its `counts` captions each record gets; outside training, number `fixed`."""
        if not self.training:
            return np.atleast_1d(fixed % counts)
        return (self.draw("caption", indices) * counts).astype(np.int64)

    def read_each(self, read: Callable[[int, int], None]) -> None:
        """Calls `read(row, index)` for each row, with a stand-in wherever it raises BadRecord."""
        for row, planned in enumerate(self.planned.tolist()):
            for index in self._candidates(planned):
                if index not in self.problems:
                    try:
                        read(row, index)
                        break
                    except BadRecord as error:
                        if not self.stand_ins:
                            raise
                        self.problems[index] = str(error)
            else:
                raise DataError(
                    f"{len(self.problems)} records failed with none that could stand in, so the "
                    "data set seems to be unreachable or broken. `t2i check` lists all faults.\n"
                    + "\n".join(list(self.problems.values())[:5])
                )
            self.indices[row] = index
            self.valid[row] &= index == planned

    def _candidates(self, planned: int) -> Iterator[int]:
        """The record, then its stand-ins. They depend on the step, not on who loads it."""
        yield planned
        records = self.pool.records
        lots = bits(key_of(self.key("stand-in"), planned), np.arange(_TRIES))
        for among in (records[self.pool.bucket_of[records] == self.step.bucket], records):
            if len(among) > _TRIES:
                among = among[lots % np.uint64(len(among))]
            else:
                among = among[np.argsort(lots[: len(among)])]
            in_step = np.isin(among, self.step.indices)
            yield from among[np.argsort(in_step, kind="stable")].tolist()
