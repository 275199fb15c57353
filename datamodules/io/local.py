"""Files on a local or mounted disk. Each call waits out a failure."""

import io
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import pyarrow as pa

from datamodules.io.failures import Outage, UnusableFile, failure, patiently
from datamodules.io.seekable import SeekableFile
from datamodules.io.versions import Status, TooLarge, Version

T = TypeVar("T")

_BUFFER_BYTES = 4096  # Python 3.14 would read 128 KB for each header or small image


@dataclass(slots=True)
class LocalFile:
    path: str
    retry_seconds: float

    def status(self) -> Status | None:
        try:
            own = self.attempt("reach", lambda: os.stat(self.path))
        except (UnusableFile, UnicodeError):
            return None
        version = Version(own.st_size, own.st_mtime_ns, own.st_ctime_ns)
        return Status(version, stat.S_ISREG(own.st_mode), stat.S_ISDIR(own.st_mode))

    def entries(self, *, and_below: bool = False) -> list[tuple[str, bool]]:
        """(name, whether it is a folder)."""
        return self.attempt("list", lambda: [(e.name, e.is_dir()) for e in os.scandir(self.path)])

    def leads_down(self, folder: str) -> bool:
        """False for a link back up, which would be followed for ever."""
        here = Path(self.path).resolve()
        return not here.is_relative_to((here / folder).resolve())

    def read(self, offset: int, length: int, most: int | None) -> bytes:
        def read_range() -> bytes:
            file, size = _open(self.path)
            with file:
                if most is not None and size > most:
                    raise TooLarge(size)
                if offset:
                    file.seek(offset)
                return file.read(length)

        return self.attempt("read", read_range)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_PatientFile(self), _BUFFER_BYTES)

    def map(self) -> pa.Buffer:
        def map_file() -> pa.Buffer:
            with pa.memory_map(self.path) as file:
                return file.read_buffer()

        return self.attempt("read", map_file)

    def attempt(self, verb: str, action: Callable[[], T]) -> T:
        """Runs a call to the system on this path, and turns its OSError into a StorageError."""

        def translated() -> T:
            try:
                if "\0" in self.path:
                    raise FileNotFoundError(0, "No such file or directory")
                return action()
            except OSError as error:
                raise failure(f"{verb} {self.path}", error) from error

        return patiently(translated, self.retry_seconds)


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


class _PatientFile(SeekableFile):
    """After a failure it opens the file again, and goes on where it was."""

    def __init__(self, path: LocalFile) -> None:
        self._path = path
        self._file: io.BufferedReader | None = None
        self._file, size = path.attempt("read", lambda: _open(path.path))
        super().__init__(size)

    def readinto(self, buffer: Any) -> int:
        count = patiently(lambda: self._read_into(buffer), self._path.retry_seconds)
        self._position += count
        return count

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()

    def _read_into(self, buffer: Any) -> int:
        try:
            self._file = self._file or _open(self._path.path)[0]
            self._file.seek(self._position)
            return self._file.readinto(buffer)
        except OSError as error:
            self._file = None
            found = failure(f"read {self._path.path}", error)
            raise Outage(str(found), found.cause) from error
