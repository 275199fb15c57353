"""Counts unreadable records, warns of each once, and stops the job when there are too many."""

import math
import warnings
from dataclasses import dataclass, field

from datamodules.datasets.split import Split
from datamodules.errors import DataError
from datamodules.runtime import ranks


def allowance(split: Split) -> int:
    return math.ceil(round(split.max_bad_fraction * len(split.source), 9))


def too_many_bad(split: Split, count: int, examples: list[str]) -> DataError:
    return DataError(
        f"{count} of the {len(split.source)} records of {split.source.name} are bad, and "
        f"max_bad_fraction={split.max_bad_fraction} allows {allowance(split)}:\n"
        + "".join(f"  {example}\n" for example in examples[-5:])
        + "Mend them, raise max_bad_fraction, or list them with `t2i check --write-exclude FILE` "
        "and pass exclude=FILE."
    )


@dataclass
class BadRecordCounter:
    _seen: dict[str, dict[int, str]] = field(default_factory=dict)  # by source, then record

    @property
    def count(self) -> int:
        """The bad records that this rank has met."""
        return sum(map(len, self._seen.values()))

    def add(self, split: Split, number: int, problems: dict[int, str]) -> None:
        """`number` is the source's in a mix, where two may have the same manifest."""
        key = f"bad/{number}/{split.source.digest}"
        seen = self._seen.setdefault(key, {})
        for index, problem in problems.items():
            new = index not in seen
            seen[index] = problem
            total = len(seen)
            if ranks.is_distributed():  # each rank meets only its share, so they count together
                store = ranks.shared_store()
                new = new and store.add(f"{key}/{index}", 1) == 1
                total = store.add(key, int(new))
            if total > allowance(split):
                raise too_many_bad(split, total, list(seen.values()))
            if new:
                warnings.warn(f"Skipping a bad record. {problem}", stacklevel=1)
