"""What all clients share."""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, TypeVar

from fsspec.asyn import reset_lock

from datamodules.errors import DataError, gist
from datamodules.io.failures import MissingFile, Outage, StorageError, patiently
from datamodules.io.urls import HIDDEN, Url, hide_in_text, secrets_in
from datamodules.io.versions import Status, TooLarge, Version

T = TypeVar("T")

Entries = dict[str, Status]  # by path below a folder

# By process. A child must neither use nor collect its parent's, whose sockets it shares.
_CONNECTIONS: dict[Hashable, Any] = {}
_LOCKS: dict[int, Lock] = {}
if hasattr(os, "register_at_fork"):  # nor has it the thread of fsspec's event loop
    os.register_at_fork(after_in_child=reset_lock)


class Piece(NamedTuple):
    content: bytes
    version: Version  # of the whole file


class Answer(Exception):
    """A server's answer that is no success."""

    def __init__(
        self, status: int, text: str = "", headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(f"the server answered {status} {text}".strip())
        self.status, self.retry_after = status, _seconds_to_wait(status, headers or {})


class Refused(StorageError):
    """The server refused the request's credentials."""


class IgnoresRanges(Exception): ...


class Client(ABC):
    lists_cheaply = True  # a listing tells the versions of its files

    def __init__(self, options: Mapping[str, Any], retry_seconds: float) -> None:
        self.options, self.retry_seconds = dict(options), retry_seconds
        self.timeout = min(15.0, max(2.0, retry_seconds / 4))  # for a server that says nothing

    @abstractmethod
    def status(self, url: Url) -> Status | None: ...

    @abstractmethod
    def entries(self, url: Url, deep: bool) -> tuple[Entries, bool]:
        """(a folder's entries, whether they are all that lie below it). `deep` asks for those."""

    @abstractmethod
    def get(self, url: Url, offset: int = 0, length: int = -1, most: int | None = None) -> Piece:
        """A range, which the end of the file may cut short. A length of -1 is the whole file."""

    def put(self, url: Url, file: Path) -> None:
        raise StorageError(f"Cannot write {url.text}: {url.scheme}:// is read-only.")

    def remove(self, url: Url) -> None:
        raise StorageError(f"Cannot delete {url.text}: {url.scheme}:// is read-only.")

    def meaning(self, error: Exception) -> Exception:
        """A library's exception as an Answer, if it is one."""
        return error

    def request(self, verb: str, url: Url, action: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return action()
            except (DataError, TooLarge):
                raise
            except Exception as error:
                failure = self._failure(f"Cannot {verb} {url.text}", self.meaning(error), url)
            raise failure  # from nothing, since a library's error may hold the URL's secrets

        return patiently(attempt, self.retry_seconds)

    def connection(self, make: Callable[[], T]) -> T:
        """One for each process and set of options."""
        if (found := _CONNECTIONS.get(self._key)) is None:
            with _LOCKS.setdefault(os.getpid(), Lock()):
                if (found := _CONNECTIONS.get(self._key)) is None:
                    found = _CONNECTIONS[self._key] = make()
        return found

    def disconnect(self) -> None:
        _CONNECTIONS.pop(self._key, None)

    @property
    def _key(self) -> Hashable:
        return os.getpid(), type(self), repr(self.options), self.timeout

    def _failure(self, start: str, error: Exception, url: Url) -> StorageError:
        cause = hide_in_text(gist(error) if str(error) else type(error).__name__)
        for secret in (*secrets_in(self.options), url.query, *url.login.split(":")):
            cause = cause.replace(secret, HIDDEN) if len(secret) > 3 else cause
        status = error.status if isinstance(error, Answer) else 0
        if isinstance(error, IgnoresRanges):
            return StorageError(
                f"{start}: the server ignores requests for a range of bytes. Use one that honours "
                "them, such as nginx or an object store, or copy the data to a disk."
            )
        if status in (404, 410) or isinstance(error, FileNotFoundError):
            return MissingFile(f"{start}: there is no such file.", "no such file")
        if status in (401, 403) or isinstance(error, PermissionError):
            advice = "Check the credentials, and storage_options."
            return Refused(f"{start}: access was refused ({cause}). {advice}", cause)
        is_lasting = isinstance(error, ImportError | TypeError | ValueError | NotImplementedError)
        if is_lasting or (status and status < 500 and status not in (408, 429)):
            return StorageError(f"{start}: {cause}. Check the URL, and storage_options.", cause)
        outage = Outage(f"{start}: {cause}.", cause)
        outage.retry_after = error.retry_after if isinstance(error, Answer) else 0.0
        return outage


def _seconds_to_wait(status: int, headers: Mapping[str, str]) -> float:
    """By Retry-After, or by the Hub's `RateLimit: "api";r=0;t=55`."""
    asked = headers.get("retry-after", "").strip()
    if date := parsedate_tz(asked):
        return max(0.0, mktime_tz(date) - time.time())
    window = re.search(r"\bt=(\d+)", headers.get("ratelimit", "")) if status == 429 else None
    return float(asked if asked.isdecimal() else window[1] if window else 0)


def range_header(offset: int, length: int) -> str:
    return f"bytes={offset}-{offset + length - 1}"


def is_compressed(headers: Mapping[str, str]) -> bool:
    return headers.get("content-encoding", "identity") != "identity"


def extent(headers: Mapping[str, str], offset: int, most: int | None) -> tuple[Version, int | None]:
    """(the whole file's version, the bytes that are to come), from an answer to a GET."""
    ranged = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", headers.get("content-range", ""))
    if (int(ranged[1]) if ranged else 0) != offset:
        raise IgnoresRanges
    if ranged:
        size, coming = int(ranged[3].replace("*", "-1")), int(ranged[2]) - offset + 1
    else:
        size = coming = -1 if is_compressed(headers) else int(headers.get("content-length", -1))
    if most is not None and size > most:
        raise TooLarge(size)
    tag = headers.get("etag") or headers.get("last-modified")
    return Version.tagged(size, tag), coming if coming >= 0 else None


async def body(stream: Any, length: int, coming: int | None, most: int | None) -> bytes:
    """No more than `length` bytes, unless that is -1, even if the server sends the whole file."""
    wanted = min(
        (each for each in (length, coming) if each is not None and each >= 0), default=None
    )
    parts, count = [], 0
    while count != wanted and (
        part := await stream.read(1 << 24 if wanted is None else wanted - count)
    ):
        parts.append(part)
        count += len(part)
        if most is not None and count > most:
            raise TooLarge(count)
    if coming is not None and count != wanted:
        raise ConnectionError(f"the answer was cut after {count:,} bytes")
    return b"".join(parts)
