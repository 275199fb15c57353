"""Runs a function over a sequence of tasks, ahead of the consumer and in order."""

import gc
import multiprocessing
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from datamodules.errors import DataError
from datamodules.io.threads import map_in_threads
from datamodules.load.collate import Buffers
from datamodules.runtime.buffers import (
    PREFETCH,
    PrivateBuffers,
    Receiver,
    SharedBuffers,
    has_room_in_shm,
    map_leaves,
)
from datamodules.runtime.worker_signals import deaf_to_schedulers, end_with_trainer

Task = TypeVar("Task")
Result = TypeVar("Result")

_INHERITED: list[object] = []


@dataclass(eq=False)
class Workers(Generic[Task, Result]):
    """`count` processes or threads. The function gets a task, and the memory to build in."""

    function: Callable[[Task, Buffers], Result]
    count: int
    processes: bool = True
    pin_to: torch.device | None = None  # pins the results' tensors, for copies to this device
    may_use_threads: bool = True  # not if it seeds the global generators, which the model uses

    def __post_init__(self) -> None:
        self._idle: list[DataLoader] = []
        self._started: list[DataLoader] = []
        self._buffers = PrivateBuffers()
        self._receiver = Receiver(self._buffers, self.count)
        # Held from outside any reference cycle: collected inside one, a DataLoader loses its
        # queues first, and then waits five seconds for each worker.
        weakref.finalize(self, _release, self._started, os.getpid())

    def process_count(self) -> int:
        """They take the tasks in turn. It is 0 if the work is done in this one."""
        # Even with no batch in /dev/shm, processes keep their locks there.
        is_possible = self.count and self.processes and (self._started or has_room_in_shm(1 << 20))
        return self.count if is_possible else 0

    def map(self, tasks: Iterable[Task]) -> Iterator[Result]:
        if self.process_count():
            return self._in_processes(tasks)
        if not self.count or not self.may_use_threads:
            return map(self._run_here, tasks)
        work = partial(self._run_on_a_thread, torch.get_num_threads())
        return map_in_threads(work, tasks, self.count)

    def close(self) -> None:
        self._idle.clear()
        self._started.clear()
        self._buffers.release()

    def _run_here(self, task: Task) -> Result:
        return self._pinned(self.function(task, self._buffers))

    def _run_on_a_thread(self, usual_threads: int, task: Task) -> Result:
        if torch.get_num_threads() > 1:  # each copy, and the pinning, would take all cores
            torch.set_num_threads(1)
            # That is for this thread, but also for any that starts later. Another puts it back.
            (other := threading.Thread(target=torch.set_num_threads, args=(usual_threads,))).start()
            other.join()
        return self._run_here(task)

    def _pinned(self, result: Result) -> Result:
        if self.pin_to is None:
            return result
        with torch.cuda.device(self.pin_to):
            return map_leaves(torch.Tensor, torch.Tensor.pin_memory, result)

    def _in_processes(self, tasks: Iterable[Task]) -> Iterator[Result]:
        # Processes are kept from pass to pass. A second pass at the same time gets its own.
        if not self._idle:
            self._started.append(self._start())
        loader = self._idle.pop() if self._idle else self._started[-1]
        assert isinstance(loader.sampler, _Tasks)
        loader.sampler.tasks = tasks
        with deaf_to_schedulers():
            results = iter(loader)
        try:
            for result in results:
                if isinstance(result, DataError):
                    raise result
                yield self._pinned(self._receiver.receive(result, copied=loader.pin_memory))
        except GeneratorExit:
            pass
        if loader in self._started:
            self._idle.append(loader)

    def _start(self) -> DataLoader:
        # Where workers come from a fork server, as from Python 3.14 on, it imports torch for all.
        multiprocessing.set_forkserver_preload(["__main__", "lightning", __name__])
        return DataLoader(
            _Calls(self.function),
            sampler=_Tasks(),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.count,
            worker_init_fn=_prepare_worker,
            persistent_workers=True,
            prefetch_factor=PREFETCH,
            pin_memory=self.pin_to is not None,
            generator=torch.Generator(),  # or it would take a number from the model's generator
        )


def _release(loaders: list[DataLoader], owner: int) -> None:
    if os.getpid() == owner:
        loaders.clear()
    else:  # a forked worker has collected its copy of the garbage; the processes are not its own
        _INHERITED.append(loaders)


class _Tasks:
    tasks: Iterable[object] = ()

    def __iter__(self) -> Iterator[object]:
        yield from self.tasks


@dataclass
class _Calls(Dataset, Generic[Task, Result]):
    """Each worker process gets a copy, and so buffers of its own."""

    function: Callable[[Task, Buffers], Result]
    buffers: SharedBuffers = field(default_factory=SharedBuffers)

    def __getitem__(self, task: Task) -> Result | DataError:
        self.buffers.begin_batch()
        try:
            return self.buffers.send(self.function(task, self.buffers))
        except DataError as error:  # raised here, it would reach the user inside a traceback
            return error


def _prepare_worker(worker: int) -> None:
    gc.freeze()  # or the first full collection would stall it, and copy the pages that it inherited
    end_with_trainer()
    if sys.platform == "linux":  # the other strategy would copy each batch into /dev/shm
        torch.multiprocessing.set_sharing_strategy("file_descriptor")


def _unchanged(result: Result) -> Result:
    return result
