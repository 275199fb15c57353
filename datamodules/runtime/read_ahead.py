"""Fetches the records of a worker's next steps while it decodes those of this one.

The plan says which bytes every future step needs, so exactly those are asked for. A worker holds
the undecoded records of a few steps, and nothing is written to a disk.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from itertools import count, islice
from threading import Lock
from typing import NamedTuple

from datamodules.errors import BadRecord
from datamodules.io.remote.files import Answers, remembering
from datamodules.io.threads import REQUESTS_AT_ONCE, Threads
from datamodules.plan.steps import Step

_RECORDS_AHEAD = 64  # of the step that is being loaded
_LOCKS: dict[int, Lock] = {}  # by process, since a fork may copy one that is held


class Task(NamedTuple):
    step: Step
    sweep: int = 0  # counts the passes of its loader
    # This step and the next ones that the same worker gets, by their numbers in the pass.
    window: dict[int, Step] | None = None


def tasks_with_windows(steps: Iterator[Step], sweep: int, workers: int) -> Iterator[Task]:
    numbered = enumerate(steps)
    coming = deque(islice(numbered, 1))
    while coming:
        window, rows = dict([coming[0]]), 0
        for at in count(workers, workers):
            coming.extend(islice(numbered, max(0, at + 1 - len(coming))))
            if at >= len(coming) or rows >= _RECORDS_AHEAD:
                break
            number, step = coming[at]
            window[number], rows = step, rows + step.indices.shape[1]
        yield Task(coming.popleft()[1], sweep, window)


class ReadAhead:
    """Each process has threads of its own, which it starts when it first needs them."""

    def __init__(self) -> None:
        self._process = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def take(self, task: Task, fetches: Callable[[Step], list[Callable[[], None]]]) -> Answers:
        """What was fetched for the task's own step. It starts on the rest of its window."""
        assert task.window is not None
        with _LOCKS.setdefault(os.getpid(), Lock()):
            if self._process != os.getpid():
                self._process, self._threads = os.getpid(), Threads(REQUESTS_AT_ONCE)
                self._waiting: dict[int, tuple[Answers, list[Future[None]]]] = {}
                self._sweep, self._furthest = task.sweep, -1
            if task.sweep != self._sweep:
                self._abandon()
                self._sweep, self._furthest = task.sweep, -1
            own = min(task.window)
            for number, step in task.window.items():
                if number > self._furthest or (number == own and own not in self._waiting):
                    answers: Answers = {}
                    futures = [self._threads.submit(_fetch, own, answers) for own in fetches(step)]
                    self._waiting[number] = answers, futures
            self._furthest = max(self._furthest, *task.window)
            answers, futures = self._waiting.pop(own)
        for future in futures:
            future.result()
        return answers

    def close(self) -> None:
        with _LOCKS.setdefault(os.getpid(), Lock()):
            if self._process == os.getpid():
                self._process = 0
                self._abandon()
                del self._threads

    def _abandon(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for _, futures in list(waiting.values()):
            for future in futures:
                future.cancel()


def _fetch(fetch: Callable[[], None], answers: Answers) -> None:
    with remembering(answers), suppress(BadRecord):  # loading meets that again, and stands in
        fetch()
