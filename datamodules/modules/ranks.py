"""The few times that ranks talk to each other. None of them is in the training loop."""

import socket
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from datamodules.errors import DataError
from datamodules.load.cores import core_count, own_cores


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_first() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def shared_store() -> Any:
    """The process group's key-value store. Using it makes no other rank wait."""
    return dist.PrefixStore("t2i", dist.distributed_c10d._get_default_store())


def agree(describe: Callable[[], dict[str, Any]]) -> int:
    """Raises on every rank if `describe` fails or differs on any. Returns this rank's cores."""
    if not is_distributed():
        describe()
        return core_count()
    try:
        own: Any = describe()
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
            raise DataError(
                f"The ranks do not see the same data:\n{found}\nOne node may have a stale copy. "
                "Give every rank the same files and settings."
            )
    here = [cores for _, host, cores in reports if host == socket.gethostname()]
    return max(1, core_count() // sum(bool(cores & own_cores()) for cores in here))


def differences(one: dict[str, Any], other: dict[str, Any], first: str, second: str) -> str:
    return "\n".join(
        f"  {name}: {one.get(name)} {first}, {other.get(name)} {second}"
        for name in {**one, **other}
        if one.get(name) != other.get(name)
    )
