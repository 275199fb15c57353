"""The ranks of a pack. They meet through files, so none waits in a collective, which times out."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from datamodules.errors import DataError
from datamodules.runtime import ranks

T = TypeVar("T")


class RankGroup:
    def __init__(self, scratch: Path) -> None:
        (self.rank, self.size), self._scratch = ranks.place(), scratch
        if ranks.is_distributed():
            self._store = ranks.shared_store()

    def share(self, tasks: Sequence[T]) -> Sequence[T]:
        """This rank's tasks. In order of rank, the shares make up the whole."""
        count = len(tasks)
        return tasks[count * self.rank // self.size : count * (self.rank + 1) // self.size]

    def meet(self, name: str, *, wait: bool = True) -> None:
        if self.size == 1:
            return
        self._store.add(name, 1)
        while wait and self._store.add(name, 0) < self.size:
            self.check()
            time.sleep(0.05)
        self.check()

    def check(self) -> None:
        """Raises if another rank has failed, or if rank 0 is gone, and its store with it."""
        if self.size > 1 and self._store.check(["failure"]):
            raise DataError(self._store.get("failure").decode())

    def post(self, name: str, rows: Iterable[Any]) -> None:
        """Writes this rank's rows for all to read, and waits until all have written theirs."""
        with open(self._scratch / f"{name}-{self.rank}", "w") as file:
            checked = time.monotonic()
            for row in rows:
                file.write(json.dumps(row) + "\n")
                if time.monotonic() > checked + 1:
                    self.check()
                    checked = time.monotonic()
        self.meet(name)

    def read(self, name: str) -> Iterator[Any]:
        """What was posted, in order of rank."""
        for rank in range(self.size):
            with open(self._scratch / f"{name}-{rank}") as file:
                yield from map(json.loads, file)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A failure on one rank ends the work on all."""
        try:
            yield
        except Exception as error:
            if self.size > 1:
                with suppress(dist.DistError):
                    self._store.compare_set("failure", "", f"On rank {self.rank}: {error}")
            raise
