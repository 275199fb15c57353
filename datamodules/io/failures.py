"""How storage fails, and waiting for it. A passing failure must never change what is trained on."""

import errno
import logging
import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import tenacity

from datamodules.errors import BadRecord, DataError

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 60.0
_LONGEST_PAUSE = 2.0
_CHANCE = random.SystemRandom()  # so that readers which failed together do not return together
_last_warning = -math.inf
_ABSENT = {errno.ENOENT, errno.ENOTDIR}
_REFUSED = {errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}


class StorageError(DataError):
    """Storage did not give a file, which may well be there and sound."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


class Outage(StorageError):
    """It may pass, so it is waited for."""


class UnusableFile(StorageError):
    """Storage answered that this one file cannot be had."""


class MissingFile(UnusableFile):
    """Storage answered that there is no such file."""


class Changed(StorageError):
    @classmethod
    def at(cls, where: object) -> "Changed":
        return cls(
            f"{where} has changed since this run began. Put the earlier one back and resume, or "
            "start again, which reads the new one."
        )


def failure(action: str, error: OSError) -> StorageError:
    """What an error of the system means. `action` is as in "read /data/1.jpg"."""
    kind: type[StorageError] = Outage
    if error.errno in _ABSENT or isinstance(error, FileNotFoundError):
        kind = MissingFile
    elif error.errno in _REFUSED or isinstance(error, PermissionError):
        kind = UnusableFile
    cause = error.strerror or str(error)
    return kind(f"Cannot {action}: {cause}.", cause)


def as_bad_record(error: UnusableFile) -> BadRecord:
    """What it means for the record whose file it was."""
    if isinstance(error, MissingFile):
        return BadRecord("no such file. Restore it, or exclude it.", "missing")
    return BadRecord(f"cannot be read ({error.cause}). Mend that, or exclude it.")


def patiently(action: Callable[[], T], seconds: float) -> T:
    """Repeats the action while it raises Outage, with longer and longer pauses."""
    with suppress(Outage):  # nearly always, and it costs far less than tenacity's first attempt
        return action()

    def warn(state: tenacity.RetryCallState) -> None:
        if state.outcome and (state.seconds_since_start or 0) > 1:
            _warn_now_and_then(f"{state.outcome.exception()} Trying again for up to {seconds:g} s.")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Outage),
        wait=_pause,
        stop=tenacity.stop_after_delay(seconds),
        before_sleep=warn,
        reraise=True,
    )
    try:
        return retrying(action)
    except Outage as outage:
        # No longer an Outage, or a caller that is patient too would wait all over again.
        raise StorageError(
            f"{outage} It has been unreachable for {seconds:g} s. Mend the storage and resume, or "
            "raise retry_seconds to wait longer.",
            outage.cause,
        ) from outage


def _pause(state: tenacity.RetryCallState) -> float:
    longest = tenacity.wait_exponential(0.01, max=_LONGEST_PAUSE)(state)
    return longest * _CHANCE.uniform(0.5, 1)


def _warn_now_and_then(message: str) -> None:
    """Dozens of reads may be waiting for the same thing."""
    global _last_warning
    if time.monotonic() > _last_warning + 20:
        _last_warning = time.monotonic()
        log.warning(message)


def while_away(action: Callable[[], T], seconds: float, is_away: Callable[[], bool]) -> T:
    """The same, where "no such file" may only mean that a whole folder or mount is away."""

    def attempt() -> T:
        for _ in range(2):  # it may have come back between the failure and the question
            try:
                return action()
            except UnusableFile as error:
                if is_away():
                    message = f"{error} It, or its folder, was there at set-up."
                    raise Outage(message, error.cause) from error
        return action()

    return patiently(attempt, seconds)
