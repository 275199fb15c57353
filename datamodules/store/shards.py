"""Shards: safetensors files whose tensors all have one row for each item."""

import hashlib
import json
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from datamodules.io.failures import UnusableFile
from datamodules.io.storage import DataPath
from datamodules.sources.fields import GEOMETRY, IMAGE_TOKENS, TEXT_EMBEDS, TEXT_MASK

KEYS = "keys"  # uint8 (rows, 16): a hash of all that each row was made from
# (rows + 1,): where each row of the RAGGED arrays starts, if they have no padding
STARTS = "starts"
RAGGED = (TEXT_EMBEDS.name, TEXT_MASK.name)
BFLOAT16 = np.dtype("V2")  # numpy has no such type
DTYPES: dict[str, str | np.dtype] = {
    "F32": "<f4",
    "F16": "<f2",
    "BF16": BFLOAT16,
    "U8": "u1",
    "U16": "<u2",
    "U32": "<u4",
    "I32": "<i4",
    "I64": "<i8",
}


def serialize(keys: list[str], tensors: dict[str, torch.Tensor]) -> bytes:
    packed = torch.frombuffer(bytearray.fromhex("".join(keys)), dtype=torch.uint8)
    return safetensors.torch.save({**tensors, KEYS: packed.view(len(keys), -1)})


def parse_header(text: bytes, body_bytes: int) -> dict[str, Any]:
    """It raises ValueError, KeyError or TypeError unless the tensors fill the body exactly."""
    header, end = json.loads(text), 0
    rows = header[KEYS]["shape"][0]
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        size = math.prod(entry["shape"]) * np.dtype(DTYPES[entry["dtype"]]).itemsize
        is_ragged = STARTS in header and name in (*RAGGED, STARTS)
        if entry["data_offsets"] != [end, end := end + size] or not (
            is_ragged or entry["shape"][0] == rows
        ):
            raise ValueError(name)
    if end != body_bytes:
        raise ValueError("its length")
    return header


def tensors_in(shard: pa.Buffer) -> dict[str, np.ndarray]:
    """Views of its tensors, never to be written. safetensors' reader would hold a file handle."""
    data = _unguarded(np.frombuffer(shard, np.uint8)).data
    start = 8 + int.from_bytes(data[:8], "little")
    arrays = {}
    for name, entry in parse_header(bytes(data[8:start]), len(data) - start).items():
        first, last = entry["data_offsets"]
        array = np.frombuffer(data[start + first : start + last], DTYPES[entry["dtype"]])
        arrays[name] = array.reshape(entry["shape"])
    return arrays


@dataclass(frozen=True)
class RaggedRows:
    values: np.ndarray
    starts: np.ndarray

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.starts[row] : self.starts[row + 1]]


def rows_in(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray | RaggedRows]:
    """A shard's arrays by name, each of which gives an item's value by its row."""
    ragged = RAGGED if STARTS in tensors else ()
    return {
        name: RaggedRows(array, tensors[STARTS]) if name in ragged else array
        for name, array in tensors.items()
        if name not in (KEYS, STARTS)
    }


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A numpy view of a tensor, also of bfloat16."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """A torch view of an array. If that is read-only, so is the view, though torch can't tell."""
    if array.dtype.kind == BFLOAT16.kind:
        return as_tensor(np.asarray(array).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array if array.flags.writeable else _unguarded(array))


def _unguarded(array: np.ndarray) -> np.ndarray:
    """Without the read-only flag, which torch would warn of."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def narrowed(name: str, values: torch.Tensor, vocab_size: int | None) -> torch.Tensor:
    """Whole numbers in the type that a shard holds them in."""
    if values.dtype != torch.int64 or (values.numel() and values.abs().max() >= 2**31):
        return values
    if name in (array.name for array in GEOMETRY) or (values < 0).any():
        return values.to(torch.int32)
    largest = (
        vocab_size - 1
        if name == IMAGE_TOKENS.name and vocab_size
        else int(values.max() if values.numel() else 0)
    )
    kinds = (torch.uint8, torch.uint16, torch.uint32)
    return values.to(next(kind for kind in kinds if largest <= torch.iinfo(kind).max))


def keys_in(shard: DataPath) -> np.ndarray:
    """Its rows' keys, with nothing else read."""
    length = int.from_bytes(shard.read(0, 8), "little")
    entry = json.loads(shard.read(8, length))[KEYS]
    first, last = entry["data_offsets"]
    return np.frombuffer(shard.read(8 + length + first, last - first), np.uint8).reshape(
        entry["shape"]
    )


def checksum(path: DataPath) -> str:
    with path.open() as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def is_intact(path: DataPath) -> bool:
    """Whether a file of the store still has the checksum that it is named by."""
    try:
        return checksum(path) == path.stem
    except UnusableFile:
        return False
