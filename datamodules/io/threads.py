"""Work on threads: for reads that mostly wait, and for copies that release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

REQUESTS_AT_ONCE, SHARDS_AT_ONCE = 48, 8  # by one process


class Threads:
    """Unlike ThreadPoolExecutor's, they never keep a process from ending while they wait."""

    def __init__(self, count: int) -> None:
        self._count, self._started = count, 0
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def __del__(self) -> None:
        for _ in range(self._started):
            self._queue.put(None)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        self._queue.put((future := Future[Result](), lambda: function(*arguments)))
        if self._started < self._count:
            self._started += 1
            Thread(target=_serve, args=(self._queue,), daemon=True).start()
        return future


def _serve(queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]) -> None:
    while job := queue.get():
        if job[0].set_running_or_notify_cancel():
            try:
                job[0].set_result(job[1]())
            except BaseException as error:
                job[0].set_exception(error)
        del job


def map_in_threads(
    function: Callable[[Task], Result], tasks: Iterable[Task], count: int, *, waits: bool = False
) -> Iterator[Result]:
    """In order. With no threads, the work is done in the caller's.

    Work that `waits` for storage is abandoned at exit. Any other is finished, since torch aborts
    the process if one of its calls is cut off.
    """
    if not count:
        yield from map(function, tasks)
        return
    threads = Threads(count) if waits else ThreadPoolExecutor(count)
    pending = deque[Future[Result]]()
    try:
        for task in tasks:
            pending.append(threads.submit(function, task))
            if len(pending) > count + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
