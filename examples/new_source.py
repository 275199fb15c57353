"""A new format, here a zip file of images with .txt captions: `python new_source.py FILE.zip`.

Anything with a length and dicts for items gets buckets, sharding and exact resume.
"""

import os
import sys
from functools import cache
from zipfile import ZipFile

from datamodules import ImageTextDataModule


@cache
def archive(path: str, process: int) -> ZipFile:
    """One for each process, since forked workers would share the position in the file."""
    return ZipFile(path)


class ZipSource:
    def __init__(self, path: str) -> None:
        self.path = path
        self.names = sorted(n for n in archive(path, os.getpid()).namelist() if n.endswith(".jpg"))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> dict[str, bytes | str]:
        read, name = archive(self.path, os.getpid()).read, self.names[index]
        return {"image": read(name), "caption": read(name[:-4] + ".txt").decode().strip()}


if __name__ == "__main__":
    data = ImageTextDataModule(ZipSource(sys.argv[1]), batch_size=8)
    data.setup("fit")
    for batch in data.train_dataloader():
        print(tuple(batch["images"].shape), batch["prompts"][0])
