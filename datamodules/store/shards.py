"""Shards: safetensors files whose tensors all have one row for each item."""

import hashlib
import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from datamodules.sources.cache import map_file

KEYS = "keys"  # uint8 (rows, 16): a hash of all that each row was made from
BFLOAT16 = np.dtype("V2")  # numpy has no such type
_DTYPES = {
    "F32": "<f4",
    "F16": "<f2",
    "BF16": BFLOAT16,
    "U8": "u1",
    "U16": "<u2",
    "U32": "<u4",
    "I32": "<i4",
}


def serialize(keys: list[str], tensors: dict[str, torch.Tensor]) -> bytes:
    packed = torch.frombuffer(bytearray.fromhex("".join(keys)), dtype=torch.uint8)
    return safetensors.torch.save({**tensors, KEYS: packed.view(len(keys), -1)})


def map_shard(path: Path) -> dict[str, np.ndarray]:
    """Read-only views of its tensors. safetensors' own reader would hold a file handle."""
    data = memoryview(map_file(path))
    start = 8 + int.from_bytes(data[:8], "little")
    arrays = {}
    for name, entry in json.loads(bytes(data[8:start])).items():
        first, last = entry["data_offsets"]
        array = np.frombuffer(data[start + first : start + last], _DTYPES[entry["dtype"]])  # type: ignore
        arrays[name] = array.reshape(entry["shape"])
    return arrays


def stack_into(out: np.ndarray, rows: list[np.ndarray]) -> None:
    """Copies stored rows into a contiguous array of the batch's type."""
    if rows[0].dtype == BFLOAT16:  # the upper half of a float32
        for row, wide in zip(rows, out.view(np.uint32), strict=True):
            np.left_shift(row.view(np.uint16), 16, out=wide, dtype=np.uint32)
    else:
        np.concatenate(rows, out=out.reshape(-1, *out.shape[2:]))


def smallest_type(largest: int) -> torch.dtype:
    return torch.uint8 if largest < 1 << 8 else torch.uint16 if largest < 1 << 16 else torch.uint32


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_intact(path: Path) -> bool:
    """Whether a file of the store still has the checksum that it is named by."""
    try:
        return checksum(path) == path.stem
    except OSError:
        return False
