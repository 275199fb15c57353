"""What a file object needs besides its reading."""

import io


class SeekableFile(io.RawIOBase):
    """A subclass gives `readinto`, which reads from `_position` and moves it on."""

    def __init__(self, size: int) -> None:
        self._position, self._size = 0, size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position
