"""Runs a function over a sequence of tasks, ahead of the consumer and in order."""

import gc
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from datamodules.errors import DataError
from datamodules.load import memory

_INHERITED: list[object] = []


@dataclass(eq=False)
class Workers:
    """`count` processes or threads; with none, the work is done in the caller's thread."""

    function: Callable[[Any], Any]
    count: int
    processes: bool = True
    pin_to: torch.device | None = None  # pins the results' tensors, for copies to this device

    def __post_init__(self) -> None:
        self._idle: list[DataLoader] = []
        self._started: list[DataLoader] = []
        self._mapped = deque[torch.Tensor](maxlen=4 * (memory.PREFETCH + 1) * self.count)
        # Held from outside any reference cycle: collected inside one, a DataLoader loses its
        # queues first, and then waits five seconds for each worker.
        weakref.finalize(self, _release, self._started, os.getpid())

    def map(self, tasks: Iterable[Any]) -> Iterator[Any]:
        if not self.count:
            return map(self._run_here, tasks)
        return self._in_processes(tasks) if self.processes else self._in_threads(tasks)

    def close(self) -> None:
        self._idle.clear()
        self._started.clear()
        self._mapped.clear()

    def _run_here(self, task: Any) -> Any:
        result = self.function(task)
        if self.pin_to is None:
            return result
        with torch.cuda.device(self.pin_to):
            return torch.utils.data._utils.pin_memory.pin_memory(result)

    def _in_threads(self, tasks: Iterable[Any]) -> Iterator[Any]:
        threads, pending = ThreadPoolExecutor(self.count), deque[Future[Any]]()
        try:
            for task in tasks:
                pending.append(threads.submit(self._run_here, task))
                if len(pending) > self.count + 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _in_processes(self, tasks: Iterable[Any]) -> Iterator[Any]:
        # Processes are kept from pass to pass. A second pass at the same time gets its own.
        if not self._idle:
            self._started.append(self._start())
        loader = self._idle.pop() if self._idle else self._started[-1]
        assert isinstance(loader.sampler, _Tasks)
        loader.sampler.tasks = tasks
        try:
            for result in loader:
                if isinstance(result, DataError):
                    raise result
                # Pinning has copied it already.
                yield result if loader.pin_memory else memory.receive(result, self._mapped)
        except GeneratorExit:
            pass
        if loader in self._started:
            self._idle.append(loader)

    def _start(self) -> DataLoader:
        return DataLoader(
            _Calls(self.function),
            sampler=_Tasks(),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.count,
            worker_init_fn=_prepare_worker,
            persistent_workers=True,
            prefetch_factor=memory.PREFETCH,
            pin_memory=self.pin_to is not None,
            generator=torch.Generator(),  # or it would take a number from the model's generator
        )


def _release(loaders: list[DataLoader], owner: int) -> None:
    if os.getpid() == owner:
        loaders.clear()
    else:  # a forked worker has collected its copy of the garbage; the processes are not its own
        _INHERITED.append(loaders)


class _Tasks:
    tasks: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        yield from self.tasks


@dataclass
class _Calls(Dataset):
    function: Callable[[Any], Any]

    def __getitem__(self, task: Any) -> Any:
        memory.begin_batch()
        try:
            return memory.send(self.function(task))
        except DataError as error:  # raised here, it would reach the user inside a traceback
            return error


def _prepare_worker(worker: int) -> None:
    gc.freeze()  # or the first full collection would stall it, and copy the pages that it inherited
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()


def _end_with(parent: int) -> None:
    """After a SIGKILL, torch's worker would wait for ever to hand over its last batch."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _unchanged(result: Any) -> Any:
    return result
