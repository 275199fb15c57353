"""The processor cores that this process may use."""

import math
import os
from pathlib import Path


def own_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def core_count() -> int:
    """Within any container's quota."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(len(own_cores()), math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return len(own_cores())
