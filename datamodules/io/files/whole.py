"""Writes a file so that it appears whole or not at all, even if the power fails."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

# Without the file's own name: Lightning takes any file with "ckpt_" in it for SLURM's checkpoint.
PARTIAL = ".t2i-{}.partial"


@contextmanager
def writing_whole(target: Path) -> Iterator[IO[bytes]]:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(PARTIAL.format(uuid.uuid4().hex))
    try:
        with partial.open("wb") as file:
            yield file
        publish(partial, target)
    finally:
        with suppress(OSError):
            partial.unlink()


def publish(finished: Path, target: Path) -> None:
    """Renames a file, or a folder of files, once all its bytes are on the disk."""
    for path in finished.iterdir() if finished.is_dir() else [finished]:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    finished.replace(target)
