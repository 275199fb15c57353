"""How ranks talk to each other.

They meet in a collective only at set-up. In the training loop they share nothing but the count of
bad records, through a key-value store, which makes no rank wait for another.
"""

import socket
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from tqdm import tqdm

from datamodules.datasets.base import Dataset
from datamodules.errors import DataError
from datamodules.io.cache.indexes import bundled
from datamodules.io.threads import SHARDS_AT_ONCE, map_in_threads
from datamodules.plan.position import CAPTIONS, differences
from datamodules.runtime.cores import core_count, own_cores
from datamodules.runtime.torch_private import default_store
from datamodules.sources.index.building import FileToIndex
from datamodules.sources.index.first_reading import announce

T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def place() -> tuple[int, int]:
    """(this rank, the number of ranks)."""
    return (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)


def shared_store() -> dist.Store:
    """The process group's key-value store. Using it makes no other rank wait."""
    return dist.PrefixStore("t2i", default_store())


def gather(work: Callable[[], T]) -> list[T]:
    """Each rank's result. If it raises DataError on any, it does on all."""
    own: T | DataError
    try:
        own = work()
    except DataError as error:
        own = error
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, (own, socket.gethostname()))
    if isinstance(own, DataError):
        raise own
    for rank, (report, host) in enumerate(reports):
        if isinstance(report, DataError):
            raise DataError(f"On rank {rank} ({host}): {report}")
    return [report for report, _ in reports]


def agree(dataset: Dataset) -> int:
    """Raises on every rank if the data fails to open, or differs, on any. Gives its cores."""
    if not is_distributed():
        dataset.identity()
        return core_count()
    _index_together(dataset)
    reports = gather(lambda: (dataset.identity(), socket.gethostname(), own_cores()))
    for rank, (report, host, _) in enumerate(reports):
        if found := differences(reports[0][0], report, "on rank 0", f"on rank {rank} ({host})"):
            cause = dataset.why_captions_may_differ if CAPTIONS in found else ""
            cause = (
                cause
                or "One node may have a stale copy. Give every rank the same files and settings."
            )
            raise DataError(f"The ranks do not see the same data:\n{found}\n{cause}")
    here = [cores for _, host, cores in reports if host == socket.gethostname()]
    return max(1, core_count() // sum(bool(cores & own_cores()) for cores in here))


def _index_together(dataset: Dataset) -> None:
    """Each shard that can be shared is read by one rank, which passes its index on.

    It goes in short rounds, so that no rank waits in a collective for long.
    """
    (rank, world_size), shards = place(), list[FileToIndex]()

    def look() -> tuple[list[str], list[bool]]:
        shards.extend(dataset.shards_to_share())
        announce(shards)
        entries = [shard.entry for shard in shards]
        return [f"{own.parent.name}/{own.name}" for own in entries], list(map(Path.is_dir, entries))

    names, have = zip(*gather(look), strict=True)
    if any(own != names[0] for own in names):
        return
    lacking = [n for n in range(len(shards)) if not all(own[n] for own in have)]
    shares: list[list[int]] = [[] for _ in range(world_size)]
    for turn, number in enumerate(lacking):
        owners = (other for other in range(world_size) if have[other][number])
        shares[next(owners, turn % world_size)].append(number)

    def bundle(number: int) -> tuple[int, bytes | None]:
        shards[number].index()
        return number, bundled(shards[number].entry)

    def bundles(numbers: list[int]) -> list[tuple[int, bytes | None]]:
        return list(map_in_threads(bundle, numbers, SHARDS_AT_ONCE, waits=True))

    with tqdm(
        desc="Indexing", total=len(lacking), unit="shard", disable=bool(rank or not lacking)
    ) as progress:
        for start in range(0, max(map(len, shares)), SHARDS_AT_ONCE):
            own = shares[rank][start : start + SHARDS_AT_ONCE]
            for number, content in chain.from_iterable(gather(partial(bundles, own))):
                if content:
                    shards[number].adopt(content)
                progress.update()
    for storage in {shards[number].path.storage for number in lacking}:
        storage.servers.forget()  # since the others have added to index_dir
