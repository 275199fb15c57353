"""How ranks talk to each other.

They meet in a collective only at set-up. In the training loop they share nothing but the count of
bad records, through a key-value store, which makes no rank wait for another.
"""

import socket
from typing import Any

import torch.distributed as dist

from datamodules.datasets.base import Dataset
from datamodules.errors import DataError
from datamodules.plan.position import CAPTIONS, Fingerprint, differences
from datamodules.runtime.cores import core_count, own_cores
from datamodules.runtime.torch_private import default_store


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def place() -> tuple[int, int]:
    """(this rank, the number of ranks)."""
    return (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)


def shared_store() -> dist.Store:
    """The process group's key-value store. Using it makes no other rank wait."""
    return dist.PrefixStore("t2i", default_store())


def agree(dataset: Dataset) -> int:
    """Raises on every rank if the data fails to open, or differs, on any. Gives its cores."""
    if not is_distributed():
        dataset.identity()
        return core_count()
    own: Fingerprint | DataError
    try:
        own = dataset.identity()
    except DataError as error:
        own = error
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, (own, socket.gethostname(), own_cores()))
    if isinstance(own, DataError):
        raise own
    for rank, (report, host, _) in enumerate(reports):
        if isinstance(report, DataError):
            raise DataError(f"On rank {rank} ({host}): {report}")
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
