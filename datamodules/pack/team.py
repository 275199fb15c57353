"""The ranks of a pack. They meet through files, so none waits in a collective, which times out."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import torch.distributed as dist

from datamodules.errors import DataError
from datamodules.modules import ranks
from datamodules.sources.cache import map_file

T = TypeVar("T")


class Team:
    def __init__(self, scratch: Path) -> None:
        self.rank, self.size, self._scratch = 0, 1, scratch
        if ranks.is_distributed():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self._board = ranks.shared_store()

    def share(self, tasks: Sequence[T]) -> Sequence[T]:
        """This rank's tasks. In order of rank, the shares make up the whole."""
        count = len(tasks)
        return tasks[count * self.rank // self.size : count * (self.rank + 1) // self.size]

    def meet(self, name: str, *, wait: bool = True) -> None:
        if self.size == 1:
            return
        self._board.add(name, 1)
        while wait and self._board.add(name, 0) < self.size:
            self.check()
            time.sleep(0.05)
        self.check()

    def check(self) -> None:
        """Raises if another rank has failed, or if rank 0, which holds the board, is gone."""
        if self.size > 1 and self._board.check(["failure"]):
            raise DataError(self._board.get("failure").decode())

    def gather(self, name: str, schema: pa.Schema, rows: Iterator[list[dict]]) -> pa.Table:
        """Every rank's rows, in order of rank. They go through the disk, not through memory."""
        with pa.ipc.new_stream(str(self._scratch / f"{name}-{self.rank}"), schema) as stream:
            for piece in rows:
                stream.write_batch(pa.RecordBatch.from_pylist(piece, schema))
                self.check()
        self.meet(name)
        files = (map_file(self._scratch / f"{name}-{rank}") for rank in range(self.size))
        return pa.concat_tables(pa.ipc.open_stream(file).read_all() for file in files)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A failure on one rank ends the work on all."""
        try:
            yield
        except Exception as error:
            if self.size > 1:
                with suppress(dist.DistError):
                    self._board.compare_set("failure", "", f"On rank {self.rank}: {error}")
            raise
