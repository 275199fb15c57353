"""Lets workers go on from one pass into the next, so that no epoch begins with a wait."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from datamodules.plan.steps import Plan, Step

Result = TypeVar("Result")


class Pass(NamedTuple):
    name: Hashable  # two of one name have the same steps
    plan: Callable[[], Plan]


class Passes(Generic[Result]):
    """Keeps the results of later passes coming, until another pass than the next is asked for."""

    def __init__(self) -> None:
        self._paused: tuple[Iterator[Result], deque[tuple[Hashable, Plan]]] | None = None

    def results(
        self,
        wanted: Pass,
        later: Iterable[Pass],
        load: Callable[[Iterator[Step]], Iterator[Result]],
    ) -> Iterator[tuple[Step, Result]]:
        """`later` are the passes that are likely to follow. It must not refer to the loader."""
        if self._paused and self._paused[1] and self._paused[1][0][0] == wanted.name:
            (results, begun), self._paused = self._paused, None
        else:
            self.close()
            begun = deque([(wanted.name, wanted.plan())])
            results = load(chain(begun[0][1], _steps_of(later, begun)))
        _, plan = begun.popleft()
        for number, (step, result) in enumerate(zip(plan, results, strict=False), 1):
            if number == len(plan):  # now, since Lightning never asks for more than there is
                self._paused = results, begun
            yield step, result

    def close(self) -> None:
        paused, self._paused = self._paused, None
        if paused and isinstance(paused[0], Generator):
            paused[0].close()


def _steps_of(passes: Iterable[Pass], begun: deque[tuple[Hashable, Plan]]) -> Iterator[Step]:
    for name, plan in passes:
        begun.append((name, steps := plan()))
        if not steps:
            return
        yield from steps
