"""The columns of version 3 for an index of version 1 or 2, worked out from those that it has."""

import posixpath
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.plan.forms import LIKE_TARGET
from datamodules.sources.fields import LOSER, SINGLE, WINNER
from datamodules.sources.keys import combined, hashes_of
from datamodules.store.info import StoreInfo

LATER_COLUMNS = ("key", "group_key", "source_key", "form", "repeats")
NEEDED = ["files", "group"]


def later_column(name: str, index: pa.Table, info: StoreInfo) -> pa.Array:
    """Keys come from the files' names below the folder that they share."""
    if name == "repeats":
        return pa.array(np.ones(len(index), np.int32))
    if name == "form":
        return pa.repeat(
            pa.scalar([LIKE_TARGET] * info.references, pa.list_(pa.int16())), len(index)
        )
    slots = [n for n, role in enumerate(info.roles) if role[1:] in (SINGLE, WINNER, LOSER)]
    names = _below_common_folder([pc.list_element(index["files"], slot) for slot in slots])
    if name == "source_key":  # of a shard's member, that is its key
        pattern = r"^.*\.tar#((?:.*/)?[^./]*)\..*$"
        return pc.replace_substring_regex(names[0].cast(pa.string()), pattern, r"\1")
    keys = reduce(combined, map(hashes_of, names))
    _, firsts, groups = np.unique(index["group"], return_index=True, return_inverse=True)
    return pa.array(keys if name == "key" else keys[firsts][groups])


def _below_common_folder(columns: list[pa.ChunkedArray]) -> list[pa.Array]:
    ends = [end.as_py() for names in columns for end in pc.min_max(names).values()]
    folder = posixpath.commonprefix(ends).rpartition("/")[0]
    return [pc.utf8_slice_codeunits(own, len(folder) + 1).combine_chunks() for own in columns]
