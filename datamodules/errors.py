"""Errors caused by the user's data or settings."""

from collections.abc import Iterable
from difflib import get_close_matches

from t2i_tokenizers.errors import DataError, gist, require

__all__ = ["BadRecord", "DataError", "gist", "nearest", "require"]


class BadRecord(DataError):
    """One record cannot be read. It is the only error that loading carries on from."""

    def __init__(self, message: str, kind: str = "damaged", slot: int = 0) -> None:
        super().__init__(message)
        self.kind, self.slot = kind, slot  # the slot tells the images of a pair apart

    def at(self, where: object, slot: int = 0) -> "BadRecord":
        """A copy of this error, with the record's name in front."""
        return BadRecord(f"{where}: {self}", self.kind, slot)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    return next(iter(get_close_matches(word, list(choices), n=1)), None)
