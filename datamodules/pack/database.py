"""What the first rank knows of every record and item. It is on disk, so memory stays flat."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.pack.items import DatasetItems, Item

TEXTS = -1  # in place of a bucket

_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -32000;
CREATE TABLE records (split, hashes);
CREATE INDEX in_order ON records (split);
CREATE TABLE items (split, record, number, key UNIQUE, bucket);
CREATE INDEX by_bucket ON items (bucket);
CREATE TABLE places (key PRIMARY KEY, file, row, problem) WITHOUT ROWID;
CREATE TABLE prompts (key UNIQUE, prompt);
"""


class Place(NamedTuple):
    """Where an item is stored, or why it could not be."""

    key: str
    file: str = ""
    row: int = -1
    problem: str | None = None


class PackDatabase:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["PackDatabase"]:
        # Only this process uses it, and not every shared file system has locks.
        address = f"{path.absolute().as_uri()}?nolock=1"
        try:
            with closing(sqlite3.connect(address, uri=True)) as database:
                database.executescript(_TABLES)
                yield cls(database)
        except sqlite3.OperationalError as error:  # a full disk, as a rule
            raise OSError(str(error)) from error

    def add_records(self, rows: Iterable[dict[str, Any]], items: DatasetItems) -> None:
        """Keeps each record's keys, and the first use of each item."""
        for row in rows:
            name, index = row["split"], row["index"]
            self._run("INSERT INTO records VALUES (?, ?)", (name, json.dumps(row)))
            buckets = items.buckets_of(row) if row["images"] else []
            for keys, kinds in ((row["images"], buckets), (row["texts"], repeat(TEXTS))):
                for number, (key, kind) in enumerate(zip(keys, kinds, strict=False)):
                    if key:  # or it is a reference that the record lacks
                        item = (name, index, number, key, kind)
                        self._run("INSERT OR IGNORE INTO items VALUES (?, ?, ?, ?, ?)", item)

    def add_places(self, places: Iterable[Iterable[Any]]) -> None:
        for place in places:
            self._run("INSERT OR IGNORE INTO places VALUES (?, ?, ?, ?)", tuple(place))

    def records(self, split: str) -> Iterator[dict[str, Any]]:
        rows = self._run("SELECT hashes FROM records WHERE split = ? ORDER BY rowid", (split,))
        return (json.loads(hashes) for (hashes,) in rows)

    def counts(self) -> dict[int, int]:
        """The number of items in each bucket, and of TEXTS."""
        return dict(self._run("SELECT bucket, count(*) FROM items GROUP BY bucket"))

    def lacking(self, bucket: int) -> Iterator[Item]:
        """The bucket's items that have no place yet, in the order of their records."""
        query = """SELECT split, record, number, key FROM items
                   WHERE bucket = ? AND key NOT IN (SELECT key FROM places) ORDER BY rowid"""
        return map(Item._make, self._run(query, (bucket,)))

    def place(self, key: str) -> Place:
        if not key:
            return Place("")
        return Place._make(self._run("SELECT * FROM places WHERE key = ?", (key,)).fetchone())

    def prompt_id(self, key: str, prompt: str | None) -> int:
        """The text's row in the store's prompts, which its first use decides."""
        self._run("INSERT OR IGNORE INTO prompts VALUES (?, ?)", (key, prompt))
        return self._run("SELECT rowid - 1 FROM prompts WHERE key = ?", (key,)).fetchone()[0]

    def prompts(self) -> Iterator[tuple[str | None, Place]]:
        for key, prompt in self._run("SELECT key, prompt FROM prompts ORDER BY rowid"):
            yield prompt, self.place(key)
