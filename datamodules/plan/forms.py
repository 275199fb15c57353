"""A record's *form*: the number and the sizes of its references."""

from dataclasses import dataclass

import numpy as np

from datamodules.plan.buckets import Buckets, Size

ABSENT, LIKE_TARGET = -2, -1  # in a form, where there is else the id of a reference's bucket


@dataclass(frozen=True, eq=False)
class Forms:
    buckets: Buckets
    table: np.ndarray  # [form, reference]
    form_of: np.ndarray  # for every position in the source

    @classmethod
    def of(cls, buckets: Buckets, by_record: np.ndarray) -> "Forms":
        """`by_record` has a form for each record."""
        numbers = np.zeros(len(by_record), np.int64)
        for column in by_record.T:
            numbers = numbers * (len(buckets.sizes) + 2) + column - ABSENT
            _, firsts, numbers = np.unique(numbers, return_index=True, return_inverse=True)
        return cls(buckets, by_record[firsts], numbers.astype(np.int32))

    def sizes(self, index: int, target: Size | None) -> list[Size | None]:
        """Of a record's references, in a step of the size `target`."""
        form = self.table[self.form_of[index]].tolist()
        return [target if n == LIKE_TARGET else self.buckets.sizes[n] for n in form if n != ABSENT]

    @property
    def counts(self) -> np.ndarray:
        """Of references, for each form."""
        return np.count_nonzero(self.table != ABSENT, axis=1)
