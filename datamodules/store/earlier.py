"""Keys for the records of a store of version 1 or 2, which holds none."""

import posixpath
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.sources.fields import Fields
from datamodules.sources.keys import combined, hashes_of


def keys_of_earlier_store(
    files: list[pa.ChunkedArray],
    fields: Fields,
    records: np.ndarray,
    groups: np.ndarray,
    column: str,
) -> np.ndarray:
    """From the files' names below the folder that they share. A group goes by its first record."""
    targets = files[: sum(image.is_target for image in fields.images)]
    ends = [end.as_py() for names in targets for end in pc.min_max(names).values()]
    folder = posixpath.commonprefix(ends).rpartition("/")[0]
    names = (pc.utf8_slice_codeunits(own, len(folder) + 1).combine_chunks() for own in targets)
    keys = reduce(combined, map(hashes_of, names))
    if column == "key":
        return keys
    numbers, firsts = np.unique(groups[records], return_index=True)
    return keys[records[firsts]][numbers.searchsorted(groups)]


def names_in_earlier_store(files: pa.ChunkedArray) -> pa.StringArray:
    """For `source_key`: a shard member's key, or a file's path from the folder that all share."""
    ends = [end.as_py() for end in pc.min_max(files).values()]
    folder = posixpath.commonprefix(ends).rpartition("/")[0]
    names = pc.utf8_slice_codeunits(files, len(folder) + 1).combine_chunks().cast(pa.string())
    return pc.replace_substring_regex(names, r"^.*\.tar#((?:.*/)?[^./]*)\..*$", r"\1")
