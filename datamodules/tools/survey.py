"""What `t2i check` has found out."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from datamodules.datasets.split import Split
from datamodules.tools.inspection import SEEN, prompt_unit

PERCENTILES = (0, 5, 25, 50, 75, 95, 100)


class Problem(NamedTuple):
    severity: str  # an "error" cannot be trained on; a "warning" can
    kind: str
    message: str  # names the record, the cause and the remedy
    split: str | None = None
    record: int | None = None
    file: str | None = None
    slot: int = 0


class Copy(NamedTuple):
    """One of several files that show the same."""

    split: str
    record: int
    slot: int
    file: str
    is_spare: bool  # excluding all that are spare leaves one of each, and none of them leaked


@dataclass
class SplitSurvey:
    split: Split
    images: np.ndarray = field(default_factory=lambda: np.zeros(0, SEEN))
    prompt_lengths: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))

    @cached_property
    def files(self) -> list[pa.ChunkedArray]:
        return self.split.source.files()

    def file(self, record: int, slot: int) -> str | None:
        return self.files[slot][record].as_py() if self.files else None

    @property
    def sizes(self) -> np.ndarray:
        """(height, width) of each image whose size is known."""
        return self.images["size"][self.images["size"].all(1)]

    def percentiles(self) -> dict[str, dict[str, float]]:
        heights, widths = self.sizes.T
        measures = {
            "width": widths,
            "height": heights,
            "aspect ratio": widths / heights,
            f"prompt {prompt_unit(self.split)}": self.prompt_lengths,
        }
        return {name: _percentiles(values) for name, values in measures.items() if len(values)}

    def as_json(self) -> dict[str, Any]:
        source = self.split.source
        account = source.account
        return {
            "source": source.name,
            "layout": source.layout,
            "records": len(self.split.records),
            "left_out": account.counts,
            "left_out_examples": {why: own.examples for why, own in account.left_out.items()},
            "notes": account.notes,
            "percentiles": self.percentiles(),
        }


@dataclass
class Survey:
    splits: dict[str, SplitSurvey] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    duplicates: list[list[Copy]] = field(default_factory=list)
    worst_pooled_crop: float | None = None

    @property
    def errors(self) -> int:
        return sum(problem.severity == "error" for problem in self.problems)

    @property
    def warnings(self) -> int:
        return len(self.problems) - self.errors

    def by_kind(self) -> dict[tuple[str, str], list[Problem]]:
        """By (severity, kind), errors first."""
        kinds: dict[tuple[str, str], list[Problem]] = {}
        for problem in self.problems:
            kinds.setdefault((problem.severity, problem.kind), []).append(problem)
        return dict(sorted(kinds.items()))

    def files_to_exclude(self, also: list[str]) -> list[str]:
        """The files with errors, and with `also`, the blank ones and the spare duplicates."""
        kinds = ["blank"] if "blank" in also else []
        listed = (own for own in self.problems if own.severity == "error" or own.kind in kinds)
        files = [problem.file for problem in listed if problem.file]
        if "duplicates" in also:
            files += [copy.file for group in self.duplicates for copy in group if copy.is_spare]
        return files

    def as_json(self) -> dict[str, Any]:
        return {
            "splits": {name: own.as_json() for name, own in self.splits.items()},
            "worst_pooled_crop": self.worst_pooled_crop,
            "errors": self.errors,
            "warnings": self.warnings,
            "problems": [problem._asdict() for problem in self.problems],
            "duplicates": [[copy._asdict() for copy in group] for group in self.duplicates],
        }


def is_trained_on(split: str) -> bool:
    """In a mix, a split's name ends in its source's number."""
    return split.partition(" ")[0] == "train"


def _percentiles(values: np.ndarray) -> dict[str, float]:
    found = np.percentile(values, PERCENTILES, method="nearest").round(2).tolist()
    return dict(zip(map(str, PERCENTILES), found, strict=True))
