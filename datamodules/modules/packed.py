"""The DataModule over a store made by `t2i pack`."""

from dataclasses import KW_ONLY
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.errors import DataError, require
from datamodules.load.packed import PackedBuilder, gather_texts
from datamodules.load.split import Split
from datamodules.modules.base import BaseDataModule
from datamodules.modules.options import with_options
from datamodules.modules.selection import worth_opening
from datamodules.plan.pool import Batching, Pool
from datamodules.sources.find import absolute
from datamodules.store.reader import Store, StoredSplit


@with_options
class PackedDataModule(BaseDataModule):
    """Latents, tokens, embeddings or pixels from `t2i pack`, memory-mapped.

    Args:
        root: The store's folder.
        pixels_per_batch: Replaces batch_size: each bucket's batch is as many images as fit.
        hflip: The probability of taking the flipped copy. By default, that of the packed source.
    """

    root: str | Path
    _: KW_ONLY
    pixels_per_batch: int | None = None
    hflip: float | None = None

    @property
    def latent_scale(self) -> float:
        return self._store.manifest.latent_scale

    @property
    def latent_shape(self) -> tuple[int, ...] | None:
        """(channels, height, width) of the first record's `latents`, if the store has them."""
        source: Any = (self._splits.train or self._splits.val)[0].source
        views = self._store.views(source.places[source.records[:1], 0, 0])
        if "latent_moments" not in views:
            return None
        channels, *grid = views["latent_moments"][0].shape
        return (channels // 2, *grid)

    @property
    def vocab_size(self) -> int | None:
        """The number of codes that `image_tokens` can take, if the store has them."""
        return self._store.manifest.encoders.get("vqgan", {}).get("vocab_size")

    @property
    def empty_context(self) -> torch.Tensor | None:
        """The empty prompt's embedding, (L,D)."""
        empty = self._store.manifest.empty_prompt
        embeds = self._texts([] if empty is None else [empty]).get("text_embeds")
        return None if embeds is None else embeds[0]

    @property
    def preview_prompts(self) -> list[str]:
        return self._texts(self._store.manifest.preview_prompts).get("prompts", [])

    @property
    def preview_contexts(self) -> torch.Tensor | None:
        """The preview prompts' embeddings, (N,L,D)."""
        return self._texts(self._store.manifest.preview_prompts).get("text_embeds")

    @cached_property
    def _store(self) -> Store:
        return Store(absolute(self.root))

    def _texts(self, ids: list[int]) -> dict[str, Any]:
        return gather_texts(self._store, np.array(ids)) if ids else {}

    def _open(self) -> tuple[Split | None, Split | None]:
        store, manifest = self._store, self._store.manifest
        packed_hflip = manifest.preprocessing["hflip"]
        hflip = packed_hflip if self.hflip is None else self.hflip
        require(0 <= hflip <= 1, "hflip", hflip, "a probability, from 0 to 1")
        if hflip and not packed_hflip:
            raise DataError(
                f"{store.root} has no flipped copies. Pack data that has hflip above 0."
            )
        if self.null_text_ratio and manifest.empty_prompt is None:
            raise DataError(
                f"{store.root} has no empty context for null_text_ratio. Add empty_context.npy to "
                "the feature set and pack it again, or set null_text_ratio=0."
            )

        def split(name: str) -> Split:
            source = StoredSplit(store, name)
            pool = Pool(source.records, source.bucket_of, store.buckets, fixed_grids=True)
            return Split(source, pool, PackedBuilder(source, hflip))

        found = {name: name for name in manifest.splits}
        train, val = worth_opening(found.get("train"), found.get("val"), self.val_fraction)
        return split(train) if train else None, split(val) if val else None

    def _batching(self, world_size: int) -> Batching:
        return Batching(self.batch_size, world_size, self.pixels_per_batch)
