"""From samples to a batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from datamodules.load.context import BatchContext
from datamodules.load.latents import is_sampled, sample_latents
from datamodules.load.readers.base import Reader
from datamodules.load.sample import Samples
from datamodules.load.transforms import TransformError
from datamodules.sources.fields import DECODED, MOMENTS, ArrayField
from datamodules.store.shards import BFLOAT16, as_array, as_tensor


class Buffers(Protocol):
    """The memory that a batch is built in."""

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...


class FreshBuffers:
    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")


def converted(tensor: torch.Tensor, dtype: torch.dtype, buffers: Buffers) -> torch.Tensor:
    if tensor.dtype == dtype:
        return tensor
    return buffers.allocate(tuple(tensor.shape), dtype).copy_(tensor)


class Collator:
    """Copies samples into a batch as they come, so that one decoded image is held at a time."""

    def __init__(self, reader: Reader, context: BatchContext, rows: int, buffers: Buffers) -> None:
        self._reader, self._context, self._rows, self._buffers = reader, context, rows, buffers
        fields = reader.source.fields
        if len(context.sizes) < len(fields.images):  # these records have fewer references
            fields = replace(fields, images=tuple(fields.images[slot] for slot in context.sizes))
        self._fields = fields
        self._tensors: dict[str, torch.Tensor] = {}
        self._arrays: dict[str, np.ndarray] = {}  # the same memory
        self._lists: dict[str, list[Any]] = {"text_dropped": []}
        if fields.has_prompts:
            self._lists |= {"prompts": []} if context.training else {"prompts": [], "captions": []}
        self._lists |= {column.key: [] for column in fields.columns if not column.dtype}
        self._copied = 0
        self._ragged = {array.name for array in fields.text_arrays if array.is_ragged}

    def add(self, rows: Samples) -> None:
        first, added = self._copied, self._added_images(rows)
        self._copied += len(rows["text_dropped"])
        if first == 0:
            arrays = self._fields.batch_arrays | dict.fromkeys(added, DECODED[0])
            for key, array in arrays.items():
                shape = padded_shape(rows[key] if array.is_ragged else rows[key][:1], array.length)
                self._tensors[key] = self._allocate(array, shape)
                self._arrays[key] = as_array(self._tensors[key])
        if self._context.augmentation.image_transform:
            self._check_like_the_first(rows, added)
        # Images last, so that their moments are still in the processor's cache for `finish`.
        for key, out in reversed(self._arrays.items()):
            copy_rows(out[first : self._copied], rows[key], key in self._ragged)
        for key, values in self._lists.items():
            values += rows[key]

    def _added_images(self, rows: Samples) -> list[str]:
        """By an image_transform."""
        if not self._context.augmentation.image_transform:
            return []
        return sorted(k for k in rows.keys() - self._fields.batch_arrays if k.startswith("images"))

    def _check_like_the_first(self, rows: Samples, added: list[str]) -> None:
        first = {
            k: out.shape[1] for k, out in self._arrays.items() if k not in self._fields.batch_arrays
        }
        if (own := {key: len(rows[key][0]) for key in added}) != first:
            raise TransformError(
                "image_transform must add the same keys, with the same channels, to every record. "
                f"It added {first} to one, and {own} to another."
            )

    def finish(self, rows: np.ndarray) -> dict[str, Any]:
        """The batch, with the keys that are cheaper to make for all rows at once."""
        batch: dict[str, Any] = self._tensors | self._lists
        batch["text_dropped"] = torch.from_numpy(np.array(batch["text_dropped"]))
        if self._reader.tokenizer is not None:  # in place of any ids that are stored
            batch["input_ids"], batch["attention_mask"] = self._reader.tokenizer(batch["prompts"])
        for image in self._fields.images:
            if image.has(MOMENTS):
                batch["latents" + image.suffix] = self._latents(image.suffix, rows)
        return batch

    def _latents(self, suffix: str, rows: np.ndarray) -> torch.Tensor:
        """They are sampled in float32, and have the type of the moments."""
        stored, scaling = self._tensors[MOMENTS.name + suffix], self._reader.latent_scaling
        moments = converted(stored, torch.float32, self._buffers).numpy()
        shape = (len(moments), moments.shape[1] // 2, *moments.shape[2:])
        latents = self._buffers.allocate(shape, torch.float32)
        key = self._context.key("noise" + suffix) if is_sampled(suffix, scaling) else None
        sample_latents(moments, key, rows, scaling, latents.numpy())
        return converted(latents, stored.dtype, self._buffers)

    def _allocate(self, array: ArrayField, shape: tuple[int, ...]) -> torch.Tensor:
        dtype = getattr(torch, array.dtype)
        if not array.channels_last:
            return self._buffers.allocate((self._rows, *shape), dtype)
        channels, *grid = shape
        return self._buffers.allocate((self._rows, *grid, channels), dtype).permute(0, 3, 1, 2)


def padded_shape(rows: Sequence[Any], length: int | None) -> tuple[int, ...]:
    """That of the longest row, or with this length."""
    shape = max(map(np.shape, rows))
    return (length, *shape[1:]) if length else shape


def copy_rows(out: np.ndarray, rows: Sequence[Any], is_ragged: bool = False) -> None:
    """Each is an array or a number, and is converted to the type of `out`. Zeros pad it."""
    if is_ragged:
        for place, row in zip(out, rows, strict=True):
            copy_rows(place[None, : len(row)], [row])
            place[len(row) :] = np.zeros((), out.dtype)
    elif isinstance(rows[0], np.ndarray | np.void) and _suits_torch(rows, out):
        torch.stack(list(map(as_tensor, rows)), out=as_tensor(out))
    elif out.ndim > 1 and out.flags.c_contiguous:
        np.concatenate(rows, out=out.reshape(-1, *out.shape[2:]))
    else:
        for number, row in enumerate(rows):
            out[number] = row


def _suits_torch(rows: Sequence[Any], out: np.ndarray) -> bool:
    """It copies all rows without the GIL, which numpy takes back after each, and knows bfloat16."""
    own = rows[0].dtype
    is_large = len(rows) > 1 and rows[0].nbytes >= 4096
    return own == BFLOAT16 or (is_large and (own == out.dtype or own.kind == "f"))
