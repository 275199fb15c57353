"""The processor cores that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def own_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def core_count(root: Path = Path("/")) -> int:
    """Within any container's quota. `root` is where to look for /proc and /sys."""
    return min([len(own_cores()), *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """In cores: of this process's control groups, and of all those above them."""
    try:
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in groups):
        if not controllers:  # version 2
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container sees its own group at the top, whatever name it has outside.
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            with suppress(OSError, ValueError):  # "max" is no limit, and so is -1
                paths = (root / "sys/fs/cgroup" / mount / folder / name for name in files)
                quota, period = map(int, " ".join(map(Path.read_text, paths)).split())
                if quota > 0:
                    yield math.ceil(quota / period)
