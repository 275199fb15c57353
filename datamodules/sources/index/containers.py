"""Where images lie that have no file of their own."""

from dataclasses import dataclass
from typing import Protocol

from datamodules.imaging.headers import Picture
from datamodules.io.failures import UnusableFile, as_bad_record
from datamodules.io.storage import DataPath
from datamodules.io.versions import Version
from datamodules.sources.reading import ImageRef


class Outdated(Exception):
    """The index may no longer say where the images are."""


class Container(Protocol):
    def read(self, ref: ImageRef) -> Picture: ...


@dataclass(frozen=True)
class FileContainer:
    """A tar shard, or the cache's copy of embedded images."""

    path: DataPath
    watched: DataPath  # the offsets are right while this file has this version
    version: Version | None

    def read(self, ref: ImageRef) -> bytes:
        if self.path.threads:  # it is not indexed again in mid-run: every worker would download it
            try:
                return self.path.read_of(self.version, ref.offset, ref.length)
            except UnusableFile as error:
                raise as_bad_record(error) from error
        try:
            content = self.path.read(ref.offset, ref.length)
        except UnusableFile as error:
            raise Outdated from error
        if self.watched.version() != self.version:  # afterwards, to see a change during the read
            raise Outdated
        return content
