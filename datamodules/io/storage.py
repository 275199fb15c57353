"""The one way to users' data, on a disk or at a URL: list it, tell its version, and read it."""

import fnmatch
import os
import posixpath
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import unquote

import pyarrow as pa

from datamodules.io.failures import RETRY_SECONDS, MissingFile, UnusableFile, while_away
from datamodules.io.files.whole import publish, writing_whole
from datamodules.io.local import LocalFile
from datamodules.io.notices import notice
from datamodules.io.remote.client import Refused
from datamodules.io.remote.files import RemoteFile, Servers
from datamodules.io.threads import REQUESTS_AT_ONCE, map_in_threads
from datamodules.io.urls import Url, is_url, is_web_link
from datamodules.io.versions import Version

T = TypeVar("T")

_HIDDEN_FOLDERS = (".", "__MACOSX")
_MOST_LISTINGS, _DOWNLOADS_AT_ONCE = 100, 8


@dataclass(frozen=True, eq=False)
class Storage:
    """The user's settings for reaching data."""

    retry_seconds: float = RETRY_SECONDS
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    index_dir: str | None = field(default=None, repr=False)
    web_links: bool = False

    @cached_property
    def servers(self) -> Servers:
        return Servers(self.options, self.retry_seconds)

    @property
    def index_folder(self) -> "DataPath":
        """`index_dir`, which must be set."""
        assert self.index_dir is not None
        return DataPath.of(self.index_dir, self)


class Listing(NamedTuple):
    """A folder's entries by name, sorted, without the hidden ones."""

    files: list[str]
    folders: list[str]


@dataclass(frozen=True, order=True, slots=True)
class DataPath:
    """A file or folder of data. It is no `os.PathLike`, so nothing can read it by another way."""

    text: str  # it holds no secret
    storage: Storage = field(default=Storage(), compare=False, repr=False)
    url: Url | None = field(default=None, compare=False, repr=False)
    is_link: bool = field(default=False, compare=False, repr=False)  # to another web site

    @classmethod
    def of(cls, given: str | os.PathLike[str], storage: Storage | None = None) -> "DataPath":
        """From a path or a URL as the user wrote it."""
        text, storage = os.fspath(given), storage or Storage()
        if text.startswith("file://") and "::" not in text:
            text = unquote(text.removeprefix("file://"))
        if is_url(text):
            url = Url.parse(text)
            return cls(url.text, storage, url)
        return cls(os.path.abspath(os.path.expanduser(text)), storage)

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "DataPath":
        """`name` may be absolute, or a URL."""
        if is_url(name):
            own = DataPath.of(name, self.storage)
            is_near = self.url and own.url and self.url.origin == own.url.origin
            return DataPath(own.text, self.storage, own.url, is_web_link(name) and not is_near)
        if self.url and name and not name.startswith("/"):
            return self._at(posixpath.normpath(posixpath.join("/", self.url.path, name)))
        return DataPath(os.path.join(self.text, name), self.storage) if name else self

    @property
    def name(self) -> str:
        return os.path.basename(self.text)

    @property
    def stem(self) -> str:
        return os.path.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]

    @property
    def parent(self) -> "DataPath":
        if self.url:
            return self._at(posixpath.dirname(self.url.path))
        return DataPath(os.path.dirname(self.text), self.storage)

    @property
    def remote(self) -> RemoteFile | None:
        storage = self.storage
        if self.url is None:
            return None
        return RemoteFile(self.url, storage.servers, self.is_link, storage.web_links)

    @property
    def threads(self) -> int:
        """How many reads of files like this one are worth making at once."""
        if (remote := self.remote) is None:
            return 0
        return _DOWNLOADS_AT_ONCE if remote.is_downloaded else REQUESTS_AT_ONCE

    @property
    def is_read_by_range(self) -> bool:
        """Whether it stays on a server, which gives any part of it."""
        return (remote := self.remote) is not None and not remote.is_downloaded

    @property
    def lists_versions(self) -> bool:
        """Whether a folder's listing tells its files' versions. A web server's does not."""
        return not is_web_link(self.text)

    def seen_from(self, folder: "DataPath") -> str:
        """What `folder / ...` takes to get here: a relative path, where there is one."""
        is_near = not (self.url or folder.url) or self.text.startswith(f"{folder}/")
        return os.path.relpath(self.text, folder.text) if is_near else self.text

    def normalized(self) -> "DataPath":
        """Without any `..`."""
        return self if self.url else DataPath(os.path.normpath(self.text), self.storage)

    def exists(self) -> bool:
        return self._file.status() is not None

    def is_file(self) -> bool:
        return (status := self._file.status()) is not None and status.is_file

    def is_folder(self) -> bool:
        return (status := self._file.status()) is not None and status.is_folder

    def may_be_folder(self) -> bool:
        """A web server need not show its folders."""
        return is_web_link(self.text) or self.is_folder()

    def version(self) -> Version | None:
        """None if there is nothing there."""
        return status.version if (status := self._file.status()) else None

    def listing(self, *, hidden: bool = False, and_below: bool = False) -> Listing:
        files, folders = [], []
        for name, is_folder in sorted(self._file.entries(and_below=and_below)):
            if is_folder and (hidden or not name.startswith(_HIDDEN_FOLDERS)):
                folders.append(name)
            elif not is_folder and (hidden or not name.startswith(".")):
                files.append(name)
        return Listing(files, folders)

    def walk(self, *, keep_refused: bool = False) -> Iterator[str]:
        """The relative paths of the files below a folder: its own, then each sub-folder's.

        With `keep_refused`, a sub-folder that may not be listed is given itself, with a slash.
        """
        files, folders = self.listing(and_below=True)
        yield from files
        for folder in filter(self._file.leads_down, folders):
            try:
                inside = (self / folder).walk(keep_refused=keep_refused)
                yield from (f"{folder}/{name}" for name in inside)
            except UnusableFile as error:
                if isinstance(error, MissingFile) or not keep_refused:
                    raise
                yield f"{folder}/"

    def glob(self, pattern: str) -> list[str]:
        """The relative paths that match, sorted. Python's glob passes over a folder that fails."""
        first, _, rest = pattern.partition("/")
        if not any(mark in first for mark in "*?["):
            files, folders = [first] * (not rest and (self / first).exists()), [first]
        else:
            try:
                listing = self.listing(hidden=first.startswith("."), and_below=bool(rest))
            except UnusableFile as error:
                if not isinstance(error, MissingFile):
                    notice(f"{self} cannot be listed ({error.cause}), so nothing in it is taken.")
                return []
            files, folders = (fnmatch.filter(names, first) for names in listing)
            files += folders
        if first == "**":
            found = self.glob(rest) if rest else files
            folders, rest = list(filter(self._file.leads_down, folders)), pattern
        else:
            found = [] if rest else files
        for folder in folders if rest else ():
            found += [f"{folder}/{name}" for name in (self / folder).glob(rest)]
        return sorted(found)

    def open(self) -> IO[bytes]:
        return self._file.open()

    def read(self, offset: int = 0, length: int = -1, *, most: int | None = None) -> bytes:
        """A range of a file; by default, all of it. A file of over `most` bytes is TooLarge."""
        return self._file.read(offset, length, most)

    def read_with_version(self, offset: int, length: int) -> tuple[bytes, Version]:
        """A range of a file that `is_read_by_range`."""
        assert self.remote is not None
        return self.remote.get(offset, length)

    def read_of(self, version: Version | None, offset: int, length: int) -> bytes:
        """A range of a remote file, which must still have that version."""
        assert self.remote is not None
        return self.remote.read_of(version, offset, length)

    def receive(self, file: Path) -> None:
        """Moves a finished file here. It appears whole or not at all."""
        if remote := self.remote:
            remote.put(file)
        elif file.stat().st_dev == _folder_made_for(self).stat().st_dev:
            publish(file, Path(self.text))
        else:
            with file.open("rb") as original, writing_whole(Path(self.text)) as copy:
                shutil.copyfileobj(original, copy)
        file.unlink(missing_ok=True)

    def remove(self) -> None:
        if remote := self.remote:
            remote.client.remove(remote.url)
        else:
            os.unlink(self.text)

    def discard_copy(self) -> None:
        """Removes a remote file's copy from the cache."""
        if remote := self.remote:
            remote.discard_copy()

    def map(self) -> pa.Buffer:
        """A file's bytes, memory-mapped with no file handle open. A remote one is downloaded."""
        return self._file.map()

    def on_disk(self) -> "DataPath":
        """Itself, or a remote file's copy in the cache."""
        return DataPath(remote.local().path, self.storage) if (remote := self.remote) else self

    def expecting(self, read: Callable[[], T]) -> T:
        """What `read` gives, for a file that is known to exist. A mount's absence is waited out."""
        return while_away(read, self.storage.retry_seconds, lambda: self.url is None)

    @property
    def _file(self) -> LocalFile | RemoteFile:
        return self.remote or LocalFile(self.text, self.storage.retry_seconds)

    def _at(self, path: str) -> "DataPath":
        assert self.url is not None
        url = self.url.at(path.lstrip("/"))
        return DataPath(url.text, self.storage, url, self.is_link)


def _folder_made_for(file: DataPath) -> Path:
    (folder := Path(file.parent.text)).mkdir(parents=True, exist_ok=True)
    return folder


def list_folders_of(paths: Iterable[DataPath], *, pages_too: bool = False) -> None:
    """So that the versions of remote files need no request for each, where listings tell them."""
    remote = (path for path in paths if path.url and not path.is_link)
    folders = {path.parent for path in remote if pages_too or not is_web_link(path.text)}
    for folder in folders if len(folders) <= _MOST_LISTINGS else ():
        with suppress(UnusableFile, Refused):  # some credentials only allow reading
            assert folder.remote is not None
            folder.remote.listed()


def versions_of(paths: list[DataPath]) -> list[Version | None]:
    if len(paths) > 1:
        list_folders_of(paths)
    return list(
        map_in_threads(DataPath.version, paths, paths[0].threads if paths else 0, waits=True)
    )
