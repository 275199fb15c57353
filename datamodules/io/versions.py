"""What any storage tells of a file."""

import hashlib
from typing import NamedTuple

from tqdm import tqdm


class Version(NamedTuple):
    """Changes when a file is written, or a local folder gains or loses an entry."""

    size: int  # -1 if a server does not say
    modified: int
    changed: int  # unlike `modified`, no program can set it back

    @classmethod
    def tagged(cls, size: int, tag: object) -> "Version":
        """From what a server knows the content by, such as an ETag."""
        text = str(tag).removeprefix("W/").strip('"')
        return cls(size, 0, int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]))


class Status(NamedTuple):
    version: Version
    is_file: bool
    is_folder: bool = False


REMOTE_FOLDER = Status(Version(0, 0, 0), is_file=False, is_folder=True)


class TooLarge(Exception):
    """A file has more bytes than its reader allows, which knows what to say of that."""

    def __init__(self, size: int) -> None:
        self.size = size


def readable(size: int) -> str:
    return tqdm.format_sizeof(size, "B")
