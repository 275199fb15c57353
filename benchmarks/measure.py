"""Contenders take turns within one run, each at its best worker count."""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from datamodules.runtime.cores import core_count

Work = Callable[[], int]  # does one round, and says how many items that was
Contender = Mapping[str, Callable[[], Work]]  # ways to set it up, by label

OURS = "t2i-datamodules"


def one_pass(loader: Iterable[Any], passes: int = 1) -> Work:
    def size(batch: Any) -> int:
        if isinstance(batch, list):
            return sum(map(size, batch))
        return len(next(iter(batch.values())))

    return lambda: sum(size(batch) for _ in range(passes) for batch in loader)


def with_workers(make: Callable[[int], Iterable[Any]], *, from_zero: bool = False) -> Contender:
    """With decoding, fewer workers than cores never wins; with light work, none often does."""
    counts = [0, 1] * from_zero + [core_count(), core_count() + 1]
    return {f"{n} workers": lambda n=n: one_pass(make(n)) for n in counts}  # type: ignore[misc]


def by_default(data: Any, passes: int = 1) -> Contender:
    def work(loader: Any) -> int:
        loader.set_epoch(0)  # so what its workers loaded ahead, in another's turn, is thrown away
        return one_pass(loader, passes)()

    data.setup("fit")
    return {"defaults": lambda: partial(work, data.train_dataloader())}


def installed(peers: Mapping[str, Callable[[], Contender]]) -> dict[str, Contender]:
    """Those that can be set up here. It says so of each that cannot."""
    found = {}
    for name, set_up in peers.items():
        try:
            found[name] = set_up()
        except ModuleNotFoundError as error:
            print(f"\n{name} is left out, since {error.name} is not installed.")
    return found


def rate(work: Work) -> float:
    time.sleep(0.3)  # until the last contender's workers are idle
    began = time.perf_counter()
    return work() / (time.perf_counter() - began)


def compare(
    title: str,
    contenders: Mapping[str, Contender],
    seconds: float = 0,
    tidy: Callable[[], object] = tuple,
    first_is_baseline: bool = False,
) -> None:
    """Prints items per second, and the median over rounds of the first one's ratio to each.

    With `first_is_baseline`, it is each one's ratio to the first.
    There are three rounds, and more until `seconds` have passed.
    """
    best = {}
    for name, ways in contenders.items():
        tried = []
        for label, set_up in ways.items():
            work = set_up()
            speed = rate(work)  # it also starts workers and warms caches
            if "0 workers" in ways:
                speed = rate(work)  # or that start would count against workers, and for having none
            tried.append((speed, label, work))
        best[name] = max(tried, key=lambda each: each[0])[1:]
        del tried, work
        tidy()
        gc.collect()
    rates: dict[str, list[float]] = {name: [] for name in best}
    os.sync()  # or writing out the peers' copies of the data would slow the first rounds
    deadline = time.perf_counter() + seconds
    for number in takewhile(lambda n: n < 3 or time.perf_counter() < deadline, count()):
        for name in list(best)[:: -1 if number % 2 else 1]:
            rates[name].append(rate(best[name][1]))
            tidy()
    first = next(iter(rates.values()))
    print(f"\n{title}; {len(first)} rounds")
    for name, own in rates.items():
        pairs = zip(*((own, first) if first_is_baseline else (first, own)), strict=True)
        ratios = [ours / theirs for ours, theirs in pairs]
        ratio = f"{median(ratios):6.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        spread = f"({min(own):.5g} to {max(own):.5g})"
        line = f"  {name:28}{best[name][0]:11}{median(own):9.5g}/s {spread:24}"
        print(line + ("" if own is first else ratio), flush=True)


@contextmanager
def without_stderr(log: Path) -> Iterator[None]:
    """The peers' workers print tracebacks as they end. An error of this process is still shown."""
    terminal = os.dup(2)
    with log.open("wb") as file:
        os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        gc.collect()
        os.dup2(terminal, 2)
        os.close(terminal)


@contextmanager
def watching_memory() -> Iterator[list[int]]:
    """The bytes of this process that no file backs: at the start, and then every 10 ms."""

    def private() -> int:
        info: Any = psutil.Process().memory_info()
        return info.rss - info.shared

    def watch() -> None:
        while not is_done.wait(0.01):
            marks.append(private())

    marks, is_done = [private()], threading.Event()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield marks
    finally:
        is_done.set()
        thread.join()
