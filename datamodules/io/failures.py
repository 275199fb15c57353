"""How storage fails, and waiting for it. A passing failure must never change what is trained on."""

import errno
import logging
import math
import random
import time
from collections.abc import Callable
from itertools import chain, repeat
from typing import TypeVar

import tenacity

from datamodules.errors import BadRecord, DataError

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 60.0
_MOST_ASKED_FOR = 900.0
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

    retry_after = 0.0  # seconds, if the server has said when to come back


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
    """Repeats the action while it raises Outage, with longer and longer pauses.

    A pause that the server asks for does not count against `seconds`, up to a quarter of an hour.
    """
    try:  # it nearly always succeeds, and costs far less so than through tenacity
        return action()
    except Outage as outage:
        first, asked_for = outage, 0.0

    def failed_already() -> T:
        raise first

    def pause(state: tenacity.RetryCallState) -> float:
        nonlocal asked_for
        latest = state.outcome.exception() if state.outcome else None
        asked = min(getattr(latest, "retry_after", 0.0), _MOST_ASKED_FOR - asked_for) * bool(
            seconds
        )
        asked_for += asked
        if asked > 1 or (state.seconds_since_start or 0) > 1:
            _warn_now_and_then(f"{latest} Trying again for up to {seconds + asked_for:g} s.")
        longest = tenacity.wait_exponential(0.01, max=_LONGEST_PAUSE)(state)
        return asked + longest * _CHANCE.uniform(0.5, 1)

    def is_time_up(state: tenacity.RetryCallState) -> bool:
        return state.attempt_number > 1 and (state.seconds_since_start or 0) >= seconds + asked_for

    attempts = chain([failed_already], repeat(action))
    retry = tenacity.retry_if_exception_type(Outage)
    retrying = tenacity.Retrying(retry=retry, wait=pause, stop=is_time_up, reraise=True)
    try:
        return retrying(lambda: next(attempts)())
    except Outage as outage:
        # No longer an Outage, or a caller that is patient too would wait all over again.
        raise StorageError(
            f"{outage} It has been unreachable for {seconds + asked_for:g} s. Mend the storage and "
            "resume, or raise retry_seconds to wait longer.",
            outage.cause,
        ) from outage


def _warn_now_and_then(message: str) -> None:
    """Dozens of reads may be waiting for the same thing."""
    global _last_warning
    if time.monotonic() > _last_warning + 20:
        _last_warning = time.monotonic()
        log.warning(message)


def while_away(action: Callable[[], T], seconds: float, is_away: Callable[[], bool]) -> T:
    """Like `patiently`, where "no such file" may only mean that a folder or mount is away."""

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
