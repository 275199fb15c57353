"""What a batch says of its rows: their groups and seeds, and in a mix, their sources."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from datamodules.errors import DataError
from datamodules.load.collate import Buffers
from datamodules.plan.draws import bits, key_of
from datamodules.plan.rows import groups_of, indices_of
from datamodules.plan.steps import Step
from datamodules.store.shards import RAGGED


def group_keys(step: Step, rank: int, seed: int, is_mix: bool) -> dict[str, torch.Tensor]:
    """In a mix, a record's index alone does not tell its group from all others."""
    rows, _ = step.rows_of(rank)

    def drawn(purpose: str, rows: np.ndarray) -> np.ndarray:
        key = key_of(seed, step.epoch, purpose, step.source)
        return (bits(key, rows) >> np.uint64(1)).astype(np.int64)

    groups = groups_of(rows)
    keys = {"seeds": drawn("seeds", rows), "group_seeds": drawn("group_seeds", groups)}
    keys["groups"] = drawn("groups", groups) if is_mix else groups
    return {name: torch.from_numpy(values) for name, values in keys.items()}


def rows_if_repeated(batch: Mapping[str, Any], step: Step, rank: int) -> torch.Tensor | None:
    """The batch's rows, unless its `indices` say it all. A stand-in goes by its index."""
    rows = np.concatenate([part.rows_of(rank)[0] for part in step.parts])
    if (rows == indices_of(rows)).all():
        return None
    indices = batch["indices"].numpy()
    return torch.from_numpy(np.where(indices_of(rows) == indices, rows, indices))


def concatenated(batches: Sequence[dict[str, Any]], buffers: Buffers) -> dict[str, Any]:
    """The batches of a mix's sources as one. Text of different lengths is padded with zeros."""
    whole: dict[str, Any] = {}
    for key in {key: None for batch in batches for key in batch}:
        parts = [batch.get(key) for batch in batches]
        if all(isinstance(part, list) for part in parts):
            whole[key] = [value for part in parts for value in part or ()]
            continue
        tensors = [part for part in parts if torch.is_tensor(part)]
        shapes = {tuple(part.shape[1:]) for part in tensors}
        if len(tensors) < len(parts) or (len(shapes) > 1 and key not in RAGGED):
            raise DataError(
                f'The sources\' "{key}" differ in shape, so they cannot share a batch. Give them '
                "the same kind of data, or use weights in place of rows."
            )
        shape, first = (sum(map(len, tensors)), *max(shapes)), tensors[0]
        if first.ndim == 4 and first.stride(1) == 1:  # channels last, as decoded images are
            out = buffers.allocate((shape[0], *shape[2:], shape[1]), first.dtype).permute(
                0, 3, 1, 2
            )
        else:
            out = buffers.allocate(shape, first.dtype)
        for place, part in zip(out.zero_().split(list(map(len, tensors))), tensors, strict=True):
            place[tuple(map(slice, part.shape))] = part
        whole[key] = out
    return whole
