"""What every source offers."""

from typing import Protocol

import numpy as np
import pyarrow as pa

from datamodules.sources.account import Account
from datamodules.sources.fields import Fields


class Source(Protocol):
    """Records by position, with what is known of them without decoding any."""

    fields: Fields
    name: str  # for messages
    layout: str
    digest: str  # of the records; it does not change when the data set moves
    # Changes whenever its files or groups may. What is slow to work out from those is kept in the
    # cache under it, unless it is None.
    state: str | None = None

    def __len__(self) -> int: ...

    @property
    def account(self) -> Account:
        """What of the user's data is not used, and why."""

    def usable(self) -> np.ndarray:
        """For each record, False if it is known to be absent, or a filter leaves it out."""

    def describe(self, index: int, slot: int = 0) -> str:
        """Where the user finds this record, or one image of a pair."""

    def files(self) -> list[pa.ChunkedArray]:
        """Columns of the full names of each record's files, as `exclude` lists them."""

    def groups(self) -> np.ndarray:
        """A number for each record. Records that share one must not be split by `val_fraction`."""

    def sizes(self) -> np.ndarray | None:
        """The upright (height, width) of each record's image; 0 where that cannot be read."""
