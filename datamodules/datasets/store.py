"""A store made by `t2i pack`."""

from dataclasses import KW_ONLY
from functools import cached_property
from pathlib import Path

import torch

from datamodules.datasets.base import Dataset, Options, Splits, embeddings_of
from datamodules.datasets.options import with_options
from datamodules.datasets.selection import worth_opening
from datamodules.datasets.split import Split
from datamodules.errors import DataError, require
from datamodules.load.geometry import View
from datamodules.load.store import StoreReader
from datamodules.plan.batching import Batching
from datamodules.plan.dealing import BucketedRecords, Records
from datamodules.sources.fields import MOMENTS, Text
from datamodules.store.reader import Store, StoredSplit


@with_options
class StoreOptions(Options):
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

    def open_dataset(self) -> Dataset:
        return StoreDataset(self)

    def batching(self, world_size: int) -> Batching:
        return Batching(self.batch_size, world_size, self.pixels_per_batch)


class StoreDataset(Dataset):
    options: StoreOptions

    @cached_property
    def store(self) -> Store:
        return Store(self._path(self.options.root))

    @property
    def latent_scale(self) -> float:
        return self.store.info.latent_scale

    @property
    def latent_shape(self) -> tuple[int, ...] | None:
        split = self.first_split
        arrays = split.reader.record(split.records.indices[0]).image(0, None, View())
        if MOMENTS.name not in arrays:
            return None
        channels, *grid = arrays[MOMENTS.name].shape
        return (channels // 2, *grid)

    @property
    def vocab_size(self) -> int | None:
        return self.store.info.encoders.get("vqgan", {}).get("vocab_size")

    @property
    def empty_context(self) -> torch.Tensor | None:
        empty = self.store.info.empty_prompt
        embeddings = embeddings_of([] if empty is None else [self.store.text(empty)])
        return None if embeddings is None else embeddings[0]

    @property
    def previews(self) -> list[Text]:
        return list(map(self.store.text, self.store.info.preview_prompts))

    def open_splits(self) -> Splits:
        store, options = self.store, self.options
        packed_hflip = store.info.preprocessing["hflip"]
        hflip = packed_hflip if options.hflip is None else options.hflip
        require(0 <= hflip <= 1, "hflip", hflip, "a probability, from 0 to 1")
        if hflip and not packed_hflip:
            raise DataError(
                f"{store.root} has no flipped copies. Pack data that has hflip above 0."
            )
        if options.null_text_ratio and store.info.empty_prompt is None:
            raise DataError(
                f"{store.root} has no empty context for null_text_ratio. Add empty_context.npy to "
                "the feature set and pack it again, or set null_text_ratio=0."
            )

        def split(name: str) -> Split:
            source = StoredSplit(store, name)
            records = Records(source.records)
            if store.buckets:
                records = BucketedRecords(source.records, store.buckets, source.bucket_of, True)
            return self._split(StoreReader(source), records, hflip)

        found = [name if name in store.info.splits else None for name in ("train", "val")]
        train, val = worth_opening(found[0], found[1], options.val_fraction)
        return self._selected(split(train) if train else None, split(val) if val else None)
