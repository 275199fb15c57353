"""Images that are embedded in a table, copied into the cache so that each can be read alone.

The copy can take hundreds of gigabytes, so there is only one for each file. An index that is
built with other options, or by a later release, links to the copy that is there, and adds to it
only the images that it lacks.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.imaging.headers import UNKNOWN, size_if_readable
from datamodules.io.cache.entries import same_state
from datamodules.io.cache.seals import GROWING
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath
from datamodules.sources.keys import hash_of
from datamodules.sources.reading import ImageRef
from datamodules.sources.tables.images import IMAGE_TYPE

IMAGES, INDEX = GROWING, "index"  # in a cache entry


class EmbeddedImages:
    """Writes the copy for the cache entry that is being built."""

    def __init__(self, entry: Path, limits: Limits, may_link: bool) -> None:
        self._path, self._limits, self._may_link = entry / IMAGES, limits, may_link
        self._file: IO[bytes] | None = None
        self._offsets: dict[str, int] = {}  # by cell

    def keep(self, image: bytes, column: str, row: int, needs_size: bool) -> ImageRef:
        if not isinstance(image, bytes):
            raise DataError(f'Row {row}: "{column}" is a {type(image).__name__}, and no image.')
        if self._file is None:
            if self._may_link:
                self._link_to_earlier_copy()
            self._file = self._path.open("ab")
        cell = f"{row}/{column}"
        if cell not in self._offsets:
            self._offsets[cell] = self._file.tell()
            self._file.write(image)
        size = size_if_readable(image, self._limits) if needs_size else UNKNOWN
        return ImageRef(cell, self._offsets[cell], len(image), *size, hash_of(image))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _link_to_earlier_copy(self) -> None:
        # It fails where there are no hard links, or on another user's copy. Then there is a second.
        with suppress(OSError):
            copies = [entry / IMAGES for entry in same_state(self._path.parent)]
            copies = [copy for copy in copies if os.access(copy, os.W_OK)]
            if not copies:
                return
            largest = max(copies, key=lambda copy: copy.stat().st_size)
            os.link(largest, self._path)
            for copy in filter(largest.samefile, copies):
                self._offsets |= _offsets_in(copy.with_name(INDEX))


def _offsets_in(index: Path) -> dict[str, int]:
    table = pa.ipc.open_stream(DataPath.of(index).map()).read_all()
    columns = dict(zip(table.column_names, table.columns, strict=True))
    if "references" in columns:
        columns["references"] = pc.list_flatten(columns["references"])
    places = [
        (pc.struct_field(column, "path"), pc.struct_field(column, "offset"))
        for column in columns.values()
        if column.type == IMAGE_TYPE
    ]
    # In an earlier release's index, the two are columns of their own.
    places += [(columns[f"path{n[6:]}"], columns[n]) for n in columns if n.startswith("offset")]
    found = (zip(cells.to_pylist(), offsets.to_pylist(), strict=True) for cells, offsets in places)
    return {cell: offset for pairs in found for cell, offset in pairs if offset >= 0}
