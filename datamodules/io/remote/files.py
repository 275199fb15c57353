"""Files at URLs. While data is being opened, each folder is listed only once."""

import io
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa

from datamodules.errors import DataError
from datamodules.io.failures import Changed, MissingFile, Outage, StorageError, UnusableFile
from datamodules.io.local import LocalFile
from datamodules.io.remote import downloads
from datamodules.io.remote.any_fsspec import FsspecClient
from datamodules.io.remote.client import Client, Entries, Piece, Refused
from datamodules.io.remote.http import HttpClient, is_header
from datamodules.io.remote.hub import HubClient
from datamodules.io.remote.s3 import S3Client
from datamodules.io.seekable import SeekableFile
from datamodules.io.urls import HIDDEN, Url, secrets_in
from datamodules.io.versions import REMOTE_FOLDER, Status, TooLarge, Version

WEB_LINKS = (
    "Download them first, with img2dataset for example, or pass web_links=True to fetch each "
    "whenever it is needed."
)
_CLIENTS: dict[str, type[Client]] = {
    **dict.fromkeys(("http", "https"), HttpClient),
    **dict.fromkeys(("s3", "s3a"), S3Client),
    "hf": HubClient,
}
_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 14, 1 << 23


Answers = dict[tuple[Url, int, int], Piece]  # by (URL, offset, length)
_ANSWERS = ContextVar[Answers | None]("answers", default=None)


@contextmanager
def remembering(answers: Answers | None) -> Iterator[None]:
    """In here, this thread takes what `answers` has instead of asking, and adds what it fetches."""
    earlier = _ANSWERS.set(answers)
    try:
        yield
    finally:
        _ANSWERS.reset(earlier)


class Servers:
    """The clients for one set of options, and what they have said of files so far."""

    def __init__(self, options: Mapping[str, Any], retry_seconds: float) -> None:
        self._options, self._retry_seconds = options, retry_seconds
        self._clients: dict[tuple[str, str], Client] = {}
        self.listings: dict[str, Entries] = {}
        self.statuses: dict[Url, Status | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"listings": {}, "statuses": {}}

    def forget(self) -> None:
        self.listings, self.statuses = {}, {}

    def client(self, url: Url, is_link: bool) -> Client:
        """A link to another site gets none of the options, which may hold a token."""
        key = ("link", "") if is_link else (url.scheme, url.login + url.outer)
        if key not in self._clients:
            kind = FsspecClient if url.outer else _CLIENTS.get(url.scheme, FsspecClient)
            options = {} if is_link else self._options_for(url, kind)
            self._clients.setdefault(key, kind(options, self._retry_seconds))
        return self._clients[key]

    def _options_for(self, url: Url, kind: type[Client]) -> Mapping[str, Any]:
        """They may be given by protocol, as in {"s3": {...}, "https": {...}}."""
        from fsspec import available_protocols

        options, protocols = self._options, set(available_protocols())
        if HIDDEN in secrets_in(options):
            raise DataError("The secrets in storage_options were not saved. Give them again.")
        if url.outer or "::" in url.scheme:
            return options
        if options and options.keys() <= protocols:
            options = options.get(url.scheme, {})
        if kind is not HttpClient:
            options = {name: value for name, value in options.items() if not is_header(name)}
        if kind is S3Client and url.login:
            key, _, secret = map(unquote, url.login.partition(":"))
            options = {**options, "key": key, "secret": secret}
        return options


@dataclass(slots=True)
class RemoteFile:
    url: Url
    servers: Servers
    is_link: bool = False  # from a manifest, to another site
    may_follow_links: bool = False

    @property
    def client(self) -> Client:
        if self.is_link and not self.may_follow_links:
            raise UnusableFile(f"{self.url.text} is a web link. {WEB_LINKS}", "it is a web link")
        return self.servers.client(self.url, self.is_link)

    @property
    def is_downloaded(self) -> bool:
        return self.url.scheme == "hf"

    def status(self) -> Status | None:
        url, servers = self.url, self.servers
        if servers.listings.get(url.text):
            return REMOTE_FOLDER
        parent, name = posixpath.split(url.text)
        if (siblings := servers.listings.get(parent)) is not None and not url.version_id:
            own = siblings.get(name)
            if self.client.lists_cheaply or own is REMOTE_FOLDER:
                return own
        if url not in servers.statuses:
            try:
                with self._as_a_link():
                    servers.statuses[url] = self.client.status(url)
            except UnusableFile:
                return None
        return servers.statuses[url]

    def listed_version(self) -> Version | None:
        """By its folder's listing alone, which for a web server is less than `status` knows."""
        parent, name = posixpath.split(self.url.text)
        status = self.servers.listings.get(parent, {}).get(name)
        return status.version if status else None

    def entries(self, *, and_below: bool = False) -> list[tuple[str, bool]]:
        """`and_below` says that its folders will be listed too, which one listing may then do."""
        return [(name, status.is_folder) for name, status in self.listed(and_below).items()]

    def listed(self, and_below: bool = False) -> Entries:
        text, listings = self.url.text, self.servers.listings
        if text not in listings:
            found, is_deep = self.client.entries(self.url, and_below)
            listings.update(_by_folder(text, found) if is_deep else {text: found})
        return listings[text]

    def leads_down(self, folder: str) -> bool:
        return folder not in ("", ".", "..")

    def read(self, offset: int, length: int, most: int | None) -> bytes:
        if not self.is_downloaded:
            return self.get(offset, length, most).content
        if most is not None and (size := self.version().size) > most:
            raise TooLarge(size)
        return self.local().read(offset, length, most)

    def get(self, offset: int, length: int, most: int | None = None) -> Piece:
        answers, request = _ANSWERS.get(), (self.url, offset, length)
        if answers is not None and request in answers:
            return answers[request]
        with self._as_a_link():
            piece = self.client.get(self.url, offset, length, most)
        if answers is not None:
            answers[request] = piece
        return piece

    def read_of(self, version: Version | None, offset: int, length: int) -> bytes:
        """A range of the file, which must still have that version."""
        if self.is_downloaded or not length:
            return self.local().read(offset, length, None) if length else b""
        content, now = self.get(offset, length)
        if now != version or len(content) != length:
            raise Changed.at(self.url.text)
        return content

    def open(self) -> IO[bytes]:
        return self.local().open() if self.is_downloaded else io.BufferedReader(_Blocks(self), 4096)

    def map(self) -> pa.Buffer:
        return self.local().map()

    def version(self) -> Version:
        if (status := self.status()) is None or not status.is_file:
            raise MissingFile(
                f"Cannot read {self.url.text}: there is no such file.", "no such file"
            )
        return status.version

    def local(self) -> LocalFile:
        """Its copy in the cache."""
        path = downloads.download(self.client, self.url, self.version())
        return LocalFile(str(path), self.client.retry_seconds)

    def put(self, file: Path) -> None:
        self.client.put(self.url, file)
        parent, name = posixpath.split(self.url.text)
        self.servers.listings.get(parent, {})[name] = Status(Version(-1, 0, 0), is_file=True)
        self.servers.statuses.pop(self.url, None)

    def discard_copy(self) -> None:
        downloads.discard(self.url, self.version())

    @contextmanager
    def _as_a_link(self) -> Iterator[None]:
        """That another site forbids an image says nothing of credentials, unless it is signed."""
        try:
            yield
        except StorageError as error:
            if isinstance(error, Refused) and "sig" in self.url.query.lower():
                raise Refused(f"{error} Its signature may have expired.", error.cause) from None
            is_outage = isinstance(error.__cause__, Outage)
            if self.is_link and not is_outage and not isinstance(error, UnusableFile):
                raise UnusableFile(str(error), error.cause) from None
            raise


def _by_folder(top: str, entries: Entries) -> dict[str, Entries]:
    listings: dict[str, Entries] = {top: {}}
    for path, status in entries.items():
        folder, _, name = f"{top}/{path}".rpartition("/")
        if status.is_folder:
            listings.setdefault(f"{folder}/{name}", {})
        while folder not in listings:
            listings[folder] = {name: status}
            (folder, _, name), status = folder.rpartition("/"), REMOTE_FOLDER
        listings[folder][name] = status
    return listings


class _Blocks(SeekableFile):
    """Reads ever larger blocks, so that a header costs few bytes, and a whole file few requests."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._length = file, _FIRST_BLOCK
        first, self._version = file.get(0, _FIRST_BLOCK)
        size = self._version.size if len(first) == _FIRST_BLOCK else len(first)
        if size < 0:  # the server makes it up as it goes
            size = len(first := file.get(0, -1).content)
        super().__init__(size)
        self._blocks = [(0, first)]  # the last two, since readers step back a little

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        held = (own for own in self._blocks if 0 <= self._position - own[0] < len(own[1]))
        start, block = next(held, None) or self._fetch()
        part = memoryview(block)[self._position - start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _fetch(self) -> tuple[int, bytes]:
        self._length = min(8 * self._length, _LARGEST_BLOCK)
        length = min(self._length, self._size - self._position)
        block = (self._position, self._file.read_of(self._version, self._position, length))
        self._blocks = [self._blocks[-1], block]
        return block
