"""The one way to users' data: list it, tell its version, and read it."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa

from datamodules.errors import BadRecord, DataError

_HIDDEN_FOLDERS = (".", "__MACOSX")


class StorageError(DataError):
    """Storage did not give a file, which may well be there and sound."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


class MissingFile(StorageError):
    """Storage answered that there is no such file."""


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

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> "DataPath":
        """From a path as the user wrote it."""
        return cls(os.path.abspath(os.path.expanduser(given)))

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "DataPath":
        return DataPath(os.path.join(self.text, name)) if name else self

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
        return DataPath(os.path.dirname(self.text))

    def normalized(self) -> "DataPath":
        """Without any `..`."""
        return DataPath(os.path.normpath(self.text))

    def exists(self) -> bool:
        return os.path.exists(self.text)

    def is_file(self) -> bool:
        return os.path.isfile(self.text)

    def is_folder(self) -> bool:
        return os.path.isdir(self.text)

    def version(self) -> Version | None:
        """None if there is nothing there."""
        try:
            stat = os.stat(self.text)
        except (OSError, ValueError):
            return None
        return Version(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def listing(self) -> Listing:
        files, folders = [], []
        try:
            for entry in os.scandir(self.text):
                if entry.is_dir():
                    if not entry.name.startswith(_HIDDEN_FOLDERS):
                        folders.append(entry.name)
                elif not entry.name.startswith("."):
                    files.append(entry.name)
        except OSError as error:
            raise self._failure("list", error) from error
        return Listing(sorted(files), sorted(folders))

    def walk(self) -> Iterator[str]:
        """The relative paths of the files below a folder: its own, then each sub-folder's."""
        files, folders = self.listing()
        yield from files
        here = Path(self.text).resolve()
        for folder in folders:
            leads_back_up = here.is_relative_to((here / folder).resolve())
            if not leads_back_up:
                yield from (f"{folder}/{name}" for name in (self / folder).walk())

    def glob(self, pattern: str) -> list[str]:
        """The relative paths below a folder that match, sorted."""
        return sorted(glob.glob(pattern, root_dir=self.text, recursive=True))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            if "\0" in self.text:
                raise FileNotFoundError(0, "No such file or directory")
            with open(self.text, "rb") as file:
                yield file
        except OSError as error:
            raise self._failure("read", error) from error

    def read(self, offset: int = 0, length: int = -1) -> bytes:
        """A range of a file; by default, all of it."""
        with self.open() as file:
            if offset:
                file.seek(offset)
            return file.read(length)

    def map(self) -> pa.Buffer:
        """A file's bytes, memory-mapped. Unlike Python's mmap, it holds no file handle open."""
        try:
            with pa.memory_map(self.text) as file:
                return file.read_buffer()
        except OSError as error:
            raise self._failure("read", error) from error

    def _failure(self, action: str, error: OSError) -> StorageError:
        is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        cause = error.strerror or str(error)
        kind = MissingFile if is_missing else StorageError
        return kind(f"Cannot {action} {self}: {cause}.", cause)


def as_bad_record(error: StorageError) -> BadRecord:
    """What the failure means for the record whose file it was."""
    if isinstance(error, MissingFile):
        return BadRecord("no such file. Restore it, or exclude it.", "missing")
    return BadRecord(f"cannot be read ({error.cause}). Mend that, or exclude it.")
