"""With `index_dir`, the copy of a table's embedded images lies there, and is read by range."""

from pathlib import Path

from datamodules.errors import gist
from datamodules.io.cache.seals import checksum_of
from datamodules.io.failures import StorageError
from datamodules.io.notices import warn
from datamodules.io.storage import DataPath, Storage

SUFFIXES = (".parquet", ".arrow")


def are_shared(table: DataPath) -> bool:
    """Whether any images in this file are to be kept in `index_dir`."""
    return table.storage.index_dir is not None and table.suffix.lower() in SUFFIXES


def share(copy: Path, storage: Storage) -> str:
    """Moves a finished copy to `index_dir`. Gives its name there, or "" if it has to stay."""
    name = checksum_of(copy) + ".t2i-images"
    target = storage.index_folder / name
    try:
        if target.is_file():  # other options had the same images
            copy.unlink()
        else:
            target.receive(copy)
    except (OSError, StorageError) as error:
        warn(
            f"index_dir {target.parent} cannot be written, so each node copies the images: "
            f"{gist(error)[:80]}."
        )
        return ""
    if target.url:
        target.storage.servers.listings.pop(target.parent.text, None)  # it lacks the new version
    return name
