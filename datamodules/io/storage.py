"""The one way to users' data: list it, tell its version, and read it. Each waits out a failure."""

import fnmatch
import io
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import pyarrow as pa

from datamodules.io.failures import (
    RETRY_SECONDS,
    MissingFile,
    Outage,
    UnusableFile,
    failure,
    patiently,
    while_away,
)

T = TypeVar("T")

_HIDDEN_FOLDERS = (".", "__MACOSX")
_BUFFER_BYTES = 4096  # Python 3.14 would read 128 KB for each header or small image


@dataclass(frozen=True)
class Storage:
    """The user's settings for reaching data."""

    retry_seconds: float = RETRY_SECONDS


class TooLarge(Exception):
    """A file has more bytes than its reader allows, which knows what to say of that."""

    def __init__(self, size: int) -> None:
        self.size = size


class Version(NamedTuple):
    """Changes when a file is written, or a folder gains or loses an entry."""

    size: int
    modified: int
    changed: int  # unlike `modified`, no program can set it back


class Listing(NamedTuple):
    """A folder's entries by name, sorted, without the hidden ones."""

    files: list[str]
    folders: list[str]


@dataclass(frozen=True, order=True, slots=True)
class DataPath:
    """A file or folder of data. It is no `os.PathLike`, so nothing can read it by another way."""

    text: str
    storage: Storage = field(default=Storage(), compare=False, repr=False)

    @classmethod
    def of(cls, given: str | os.PathLike[str], storage: Storage | None = None) -> "DataPath":
        """From a path as the user wrote it."""
        return cls(os.path.abspath(os.path.expanduser(given)), storage or Storage())

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "DataPath":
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
        return DataPath(os.path.dirname(self.text), self.storage)

    def normalized(self) -> "DataPath":
        """Without any `..`."""
        return DataPath(os.path.normpath(self.text), self.storage)

    def exists(self) -> bool:
        return self._status() is not None

    def is_file(self) -> bool:
        return (status := self._status()) is not None and stat.S_ISREG(status.st_mode)

    def is_folder(self) -> bool:
        return (status := self._status()) is not None and stat.S_ISDIR(status.st_mode)

    def version(self) -> Version | None:
        """None if there is nothing there."""
        status = self._status()
        return status and Version(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def listing(self, *, hidden: bool = False) -> Listing:
        def entries() -> list[tuple[str, bool]]:
            return sorted((entry.name, entry.is_dir()) for entry in os.scandir(self.text))

        files, folders = [], []
        for name, is_folder in self.attempt("list", entries):
            if is_folder and (hidden or not name.startswith(_HIDDEN_FOLDERS)):
                folders.append(name)
            elif not is_folder and (hidden or not name.startswith(".")):
                files.append(name)
        return Listing(files, folders)

    def walk(self, *, keep_refused: bool = False) -> Iterator[str]:
        """The relative paths of the files below a folder: its own, then each sub-folder's.

        With `keep_refused`, a sub-folder that may not be listed is given itself, with a slash.
        """
        files, folders = self.listing()
        yield from files
        for folder in filter(self._leads_down, folders):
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
                listing = self.listing(hidden=first.startswith("."))
            except UnusableFile:
                return []
            files, folders = (fnmatch.filter(names, first) for names in listing)
            files += folders
        if first == "**":
            found = self.glob(rest) if rest else files
            folders, rest = list(filter(self._leads_down, folders)), pattern
        else:
            found = [] if rest else files
        for folder in folders if rest else ():
            found += [f"{folder}/{name}" for name in (self / folder).glob(rest)]
        return sorted(found)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_PatientFile(self), _BUFFER_BYTES)

    def read(self, offset: int = 0, length: int = -1, *, most: int | None = None) -> bytes:
        """A range of a file; by default, all of it. A file of over `most` bytes is TooLarge."""

        def read_range() -> bytes:
            file, size = _open(self.text)
            with file:
                if most is not None and size > most:
                    raise TooLarge(size)
                if offset:
                    file.seek(offset)
                return file.read(length)

        return self.attempt("read", read_range)

    def map(self) -> pa.Buffer:
        """A file's bytes, memory-mapped. Unlike Python's mmap, it holds no file handle open."""

        def map_file() -> pa.Buffer:
            with pa.memory_map(self.text) as file:
                return file.read_buffer()

        return self.attempt("read", map_file)

    def expecting(self, read: Callable[[], T]) -> T:
        """What `read` gives, for a file that is known to exist: its absence is waited out too."""
        return while_away(read, self.storage.retry_seconds, lambda: True)

    def attempt(self, verb: str, action: Callable[[], T]) -> T:
        """Runs a call to the system on this path, and turns its OSError into a StorageError."""

        def translated() -> T:
            try:
                if "\0" in self.text:
                    raise FileNotFoundError(0, "No such file or directory")
                return action()
            except OSError as error:
                raise failure(f"{verb} {self}", error) from error

        return patiently(translated, self.storage.retry_seconds)

    def _status(self) -> os.stat_result | None:
        try:
            return self.attempt("reach", lambda: os.stat(self.text))
        except (UnusableFile, UnicodeError):
            return None

    def _leads_down(self, folder: str) -> bool:
        """False for a link back up, which would be followed for ever."""
        here = Path(self.text).resolve()
        return not here.is_relative_to((here / folder).resolve())


def _open(path: str) -> tuple[Any, int]:
    """The file and its size. A device or a pipe is refused, since it may never end."""
    file = open(path, "rb", _BUFFER_BYTES, opener=_without_waiting)  # noqa: SIM115
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        file.close()
        raise UnusableFile(f"Cannot read {path}: it is not a plain file.", "not a plain file")
    return file, status.st_size


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


class _PatientFile(io.RawIOBase):
    """After a failure it opens the file again, and goes on where it was."""

    def __init__(self, path: DataPath) -> None:
        self._path, self._position = path, 0
        self._file: io.BufferedReader | None = None
        self._file, self._size = path.attempt("read", lambda: _open(path.text))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = patiently(lambda: self._read_into(buffer), self._path.storage.retry_seconds)
        self._position += count
        return count

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()

    def _read_into(self, buffer: Any) -> int:
        try:
            self._file = self._file or _open(self._path.text)[0]
            self._file.seek(self._position)
            return self._file.readinto(buffer)
        except OSError as error:
            self._file = None
            found = failure(f"read {self._path}", error)
            raise Outage(str(found), found.cause) from error
