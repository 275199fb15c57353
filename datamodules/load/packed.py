"""Batches gathered from a packed store's memory-mapped shards."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from datamodules.batch import REF
from datamodules.load.latents import sample_latents
from datamodules.load.memory import allocate
from datamodules.load.rows import Rows
from datamodules.store.reader import Store, StoredSplit
from datamodules.store.shards import stack_into

_GRIDS = ("images", "latent_moments", "image_tokens")
_DTYPES = {"images": torch.uint8, "latent_moments": torch.float32, "text_embeds": torch.float32}


@dataclass(frozen=True)
class PackedBuilder:
    source: StoredSplit
    hflip: float
    heavy: ClassVar = False

    @property
    def latent_scaling(self) -> tuple[float, float]:
        manifest = self.source.store.manifest
        return manifest.latent_scale, manifest.latent_shift

    def __call__(self, rows: Rows) -> dict[str, Any]:
        source, store, indices = self.source, self.source.store, rows.indices
        flipped = rows.chance("flip", self.hflip, indices).astype(int)
        batch: dict[str, Any] = {}
        for slot, role in enumerate(store.manifest.roles):
            values = _gather(_cropped(store.views(source.places[indices, slot, flipped]), rows))
            if "latent_moments" in values:
                values["latents"] = sample_latents(
                    values["latent_moments"], rows, role, *self.latent_scaling
                )
            for key in ("original_sizes", "crop_offsets") if role == REF else ():
                del values[key]
            batch |= {key + role: value for key, value in values.items()}

        starts, stops = source.prompt_starts[indices], source.prompt_starts[indices + 1]
        texts = source.prompt_ids[
            starts + rows.caption(indices, stops - starts, source.fixed_caption)
        ]
        if (dropped := rows.dropped(indices)).any():
            texts[dropped] = store.manifest.empty_prompt
        batch |= gather_texts(store, texts)
        if "prompts" in batch and not rows.training:
            spans = zip(starts, stops, strict=True)
            batch["captions"] = [store.prompts(source.prompt_ids[a:b]) for a, b in spans]
        if source.labels[indices[0]] >= 0:
            batch["labels"] = source.labels[indices].astype(np.int64)
        return batch

    def meanings(self) -> dict[str, object]:
        encoders = self.source.store.manifest.encoders
        known = {name: (own["digest"], own.get("scale")) for name, own in encoders.items()}
        return {**known, "latent scale and shift": self.latent_scaling}


def gather_texts(store: Store, ids: np.ndarray) -> dict[str, Any]:
    """The text keys for these rows of the store's prompts."""
    batch: dict[str, Any] = _gather(store.views(store.prompt_places[ids]))
    prompts = store.prompts(ids)
    return batch if None in prompts else batch | {"prompts": prompts}


def _cropped(views: dict[str, list[np.ndarray]], rows: Rows) -> dict[str, list[np.ndarray]]:
    """Grids cut, about their centres, to the size that the step's records share."""
    if rows.step.size is None:
        return views
    sizes, want = rows.pool.buckets.sizes, np.array(rows.step.size)
    for row, bucket in enumerate(rows.pool.bucket_of[rows.indices]):
        if (size := sizes[bucket]) == rows.step.size:
            continue
        strides = {key: size[1] // views[key][row].shape[-1] for key in _GRIDS if key in views}
        common = math.lcm(*strides.values())  # so that latents and tokens show the same part
        start = (size - want) // (2 * common) * common
        for key, stride in strides.items():
            (top, left), (bottom, right) = start // stride, (start + want) // stride
            views[key][row] = views[key][row][..., top:bottom, left:right]
        views["crop_offsets"][row] = views["crop_offsets"][row] + start
    return views


def _gather(views: dict[str, list[np.ndarray]]) -> dict[str, torch.Tensor]:
    batch = {}
    for key, rows in views.items():
        batch[key] = allocate((len(rows), *rows[0].shape), _DTYPES.get(key, torch.int64))
        stack_into(batch[key].numpy(), rows)
    return batch
