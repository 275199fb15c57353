"""What became of the files and rows that are not records."""

from dataclasses import dataclass, field, replace
from typing import Any

from datamodules.io.urls import hide_in_text

EXAMPLES = 3  # that are kept for each reason
NAMES = "\0"


@dataclass
class LeftOut:
    count: int = 0
    examples: list[str] = field(default_factory=list)
    remedy: str = ""  # there is one where the user may not have meant it


@dataclass
class Account:
    left_out: dict[str, LeftOut] = field(default_factory=dict)  # by reason
    # What else the user should know, with examples to stand in place of any NAMES in it.
    remarks: dict[str, list[str]] = field(default_factory=dict)
    other_splits: list[str] = field(default_factory=list)  # that lie beside the one that was read

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Account":
        left_out = {reason: LeftOut(**own) for reason, own in content["left_out"].items()}
        return replace(cls(**content), left_out=left_out)

    @property
    def counts(self) -> dict[str, int]:
        return {reason: own.count for reason, own in self.left_out.items()}

    def leave_out(self, reason: str, *examples: str, remedy: str = "", count: int = 1) -> None:
        """The reason follows a number, as in "3 without a caption"."""
        if count:
            own = self.left_out.setdefault(reason, LeftOut(remedy=remedy))
            own.count += count
            own.examples += map(hide_in_text, examples[: EXAMPLES - len(own.examples)])

    def note(self, text: str, *examples: str) -> None:
        """A sentence is said once, however many files it is true of."""
        _add(known := self.remarks.setdefault(text, []), *examples)
        del known[EXAMPLES + 1 :]

    @property
    def notes(self) -> list[str]:
        return [
            text.replace(NAMES, ", ".join(names[:EXAMPLES]) + " and more" * (len(names) > EXAMPLES))
            for text, names in self.remarks.items()
        ]

    def found_split(self, name: str) -> None:
        _add(self.other_splits, name)

    def add(self, other: "Account") -> None:
        for reason, own in other.left_out.items():
            self.leave_out(reason, *own.examples, remedy=own.remedy, count=own.count)
        for text, examples in other.remarks.items():
            self.note(text, *examples)
        _add(self.other_splits, *other.other_splits)


def _add(texts: list[str], *more: str) -> None:
    texts += [text for text in more if text not in texts]
