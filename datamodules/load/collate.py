"""From samples to a batch."""

from typing import Any, Protocol

import numpy as np
import torch

from datamodules.load.context import BatchContext
from datamodules.load.latents import sample_latents
from datamodules.load.readers import Reader
from datamodules.load.sample import Sample
from datamodules.sources.fields import MOMENTS, ArrayField
from datamodules.store.shards import BFLOAT16, widen_into


class Buffers(Protocol):
    """The memory that a batch is built in."""

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...


class FreshBuffers:
    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")


class Collator:
    """Copies each sample into the batch as it comes, so that only one is in memory at a time."""

    def __init__(self, reader: Reader, context: BatchContext, rows: int, buffers: Buffers) -> None:
        self._reader, self._context, self._rows, self._buffers = reader, context, rows, buffers
        self._fields = fields = reader.source.fields
        self._tensors: dict[str, torch.Tensor] = {}
        self._arrays: dict[str, np.ndarray] = {}  # the same memory
        self._lists: dict[str, list[Any]] = {"text_dropped": []}
        if fields.has_prompts:
            self._lists |= {"prompts": []} if context.training else {"prompts": [], "captions": []}
        self._row = 0

    def add(self, sample: Sample) -> None:
        if self._row == 0:
            for key, array in self._fields.batch_arrays.items():
                self._tensors[key] = self._allocate(array, np.shape(sample[key]))
                self._arrays[key] = self._tensors[key].numpy()
        for key, out in self._arrays.items():
            copy_row(out, self._row, sample[key])
        for key, values in self._lists.items():
            values.append(sample[key])
        self._row += 1

    def finish(self, indices: np.ndarray) -> dict[str, Any]:
        """The batch, with the keys that are cheaper to make for all rows at once."""
        batch: dict[str, Any] = self._tensors | self._lists
        batch["text_dropped"] = torch.from_numpy(np.array(batch["text_dropped"]))
        if self._reader.tokenizer is not None:
            batch["input_ids"], batch["attention_mask"] = self._reader.tokenizer(batch["prompts"])
        for image in self._fields.images:
            if image.has(MOMENTS):
                moments = self._arrays[MOMENTS.name + image.suffix]
                shape = (len(moments), moments.shape[1] // 2, *moments.shape[2:])
                latents = self._buffers.allocate(shape, torch.float32)
                key = self._context.key("noise" + image.suffix)
                sample_latents(moments, key, indices, self._reader.latent_scaling, latents.numpy())
                batch["latents" + image.suffix] = latents
        return batch

    def _allocate(self, array: ArrayField, shape: tuple[int, ...]) -> torch.Tensor:
        dtype = getattr(torch, array.dtype)
        if not array.channels_last:
            return self._buffers.allocate((self._rows, *shape), dtype)
        channels, *grid = shape
        return self._buffers.allocate((self._rows, *grid, channels), dtype).permute(0, 3, 1, 2)


def copy_row(out: np.ndarray, row: int, value: np.ndarray | int) -> None:
    if isinstance(value, np.ndarray) and value.dtype is BFLOAT16:
        widen_into(out[row], value)
    else:
        out[row] = value
