"""What every rank finds out alike is said by the first rank alone."""

import logging
import warnings

import torch.distributed as dist

log = logging.getLogger("datamodules.notices")


def notice(message: str, level: int = logging.WARNING) -> None:
    if _is_first_rank():
        log.log(level, message)


def warn(message: str) -> None:
    """For what a program may want to turn into an error."""
    if _is_first_rank():
        warnings.warn(message, stacklevel=1)


def _is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
