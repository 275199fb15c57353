"""A store made by `t2i pack`."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, replace
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from datamodules.datasets.base import Dataset, Splits, embeddings_of
from datamodules.datasets.dealing import MAX_CROP
from datamodules.datasets.options import with_options
from datamodules.datasets.selection import SourceSplits, worth_opening
from datamodules.datasets.split import Split
from datamodules.datasets.text import ColumnDataset, ColumnOptions
from datamodules.errors import DataError, require
from datamodules.imaging.geometry import View
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath
from datamodules.io.urls import is_url
from datamodules.load.readers.store import StoreReader
from datamodules.plan.batching import Batching
from datamodules.plan.dealing import BucketedRecords, Records
from datamodules.sources.discovery.patterns import expand, has_pattern
from datamodules.sources.fields import (
    ATTENTION_MASK,
    INPUT_IDS,
    LATENTS,
    MOMENTS,
    Text,
)
from datamodules.sources.tables.names import field_of
from datamodules.store.reader import Store
from datamodules.store.split import StoredSplit
from datamodules.store.union import open_stores
from t2i_tokenizers.latents import LatentScaling
from t2i_tokenizers.prompts import PromptTokenizer


@with_options
class StoreOptions(ColumnOptions):
    """Latents, tokens, embeddings or pixels from `t2i pack`, memory-mapped.

    Args:
        root: The store's folder. A list or a pattern reads several stores as one.
        pixels_per_batch: Replaces batch_size: each bucket's batch is as many images as fit.
        max_crop: The largest share of its area that pooling may cost an image. None is no limit.
        hflip: The probability of taking the flipped copy. By default, that of the packed source.
        null_reference_ratio: The share of training records that come without their references.
        keep_dtype: Whether floats reach the batch in the type that they are stored in.
    """

    root: str | Path | Sequence[str | Path]
    _: KW_ONLY
    pixels_per_batch: int | None = None
    max_crop: float | None = MAX_CROP
    hflip: float | None = None
    null_reference_ratio: float = 0.0
    keep_dtype: bool = False

    def open_dataset(self) -> Dataset:
        return StoreDataset(self)

    def batching(self, world_size: int) -> Batching:
        return Batching(self.batch_size, world_size, self.pixels_per_batch)


class StoreDataset(ColumnDataset):
    options: StoreOptions
    _can_be_cropped = True  # until a split that has been opened says otherwise

    @cached_property
    def store(self) -> Store:
        given = self.options.root
        listed = [given] if isinstance(given, str | PathLike) else given
        is_sound = isinstance(listed, Sequence) and all(
            isinstance(own, str | PathLike) for own in listed
        )
        require(is_sound and len(listed) > 0, "root", given, "a path, a pattern or a list of those")
        return open_stores([root for own in listed for root in self._roots(os.fspath(own))])

    def _roots(self, given: str) -> list[DataPath]:
        if not has_pattern(given.partition("?")[0] if is_url(given) else given):
            return [self.path(given)]
        return [root for root in expand(given, self._storage) if not root.is_file()] or [
            self.path(given)
        ]

    @property
    def latent_scaling(self) -> LatentScaling:
        return self.store.info.latent_scaling

    @property
    def latent_shape(self) -> tuple[int, ...] | None:
        split = self._stored(next(iter(self.store.info.splits)), 0)
        arrays = split.reader.image(split.records.indices[0], 0, None, View())
        if MOMENTS.name not in arrays:
            return arrays[LATENTS.name].shape if LATENTS.name in arrays else None
        channels, *grid = arrays[MOMENTS.name].shape
        return (channels // 2, *grid)

    @property
    def vocab_size(self) -> int | None:
        return self.store.info.encoders.get("vqgan", {}).get("vocab_size")

    @property
    def empty_context(self) -> torch.Tensor | None:
        empty = self.store.info.empty_prompt
        texts = [] if empty is None else [self.store.text(empty)]
        embeddings = embeddings_of(texts, self.store.info.text_length)
        return None if embeddings is None else embeddings[0]

    @property
    def previews(self) -> list[Text]:
        return list(map(self.store.text, self.store.info.preview_prompts))

    @property
    def preview_contexts(self) -> torch.Tensor | None:
        return embeddings_of(self.previews, self.store.info.text_length)

    @property
    def tests_on_validation(self) -> bool:  # type: ignore[override]
        return "Feature" in str(self.store.info.recipe.get("source", {}).get("name"))

    @property
    def max_crop(self) -> float | None:
        """A record is never cropped if one of its arrays would stay whole."""
        return super().max_crop if self._can_be_cropped or self.released else 0.0

    def open_splits(self) -> SourceSplits:
        store, options = self.store, self.options
        packed_hflip = store.info.preprocessing["hflip"]
        hflip = packed_hflip if options.hflip is None else options.hflip
        require(0 <= hflip <= 1, "hflip", hflip, "a probability, from 0 to 1")
        if hflip and not packed_hflip:
            raise DataError(
                f"{store.name} has no flipped copies. Pack data that has hflip above 0."
            )
        if options.null_reference_ratio and store.info.text_sees_references:
            raise DataError(
                f"The text in {store.name} has seen the references, so null_reference_ratio cannot "
                "hide them. Pack with --only images, and encode the text live."
            )
        has_empty_text = store.info.empty_prompt is not None or store.info.text_sees_references
        if options.null_text_ratio and not has_empty_text:
            raise DataError(
                f"{store.name} has no empty context for null_text_ratio. Add empty_context.npy to "
                "the feature set and pack it again, or set null_text_ratio=0."
            )

        train, val, test = (name if name in store.info.splits else None for name in Splits._fields)
        train, val = worth_opening(train, val, options.val_fraction)
        if options.val_fraction and store.info.recipe.get("settings", {}).get("caption_variants"):
            notice(
                f"{store.name} holds only augmented captions of its training records, so those "
                "that val_fraction holds out are augmented too. Set it when packing instead."
            )
        names = (train, val, test)
        return SourceSplits(*(self._stored(name, hflip) if name else None for name in names))

    def _stored(self, name: str, hflip: float) -> Split:
        options = self.options
        source = StoredSplit(self.store, name, options.keep_dtype)
        self._can_be_cropped &= source.can_be_cropped
        is_encoded = set(source.fields.text_arrays) - {INPUT_IDS, ATTENTION_MASK}
        if options.prompt_columns:
            self._check_prompt_columns(bool(is_encoded))
            source.fields, source.fixed_caption = replace(source.fields, text_arrays=()), 0
        self._join_and_filter(source)
        indices = source.records
        if options.join or options.filters:
            indices = np.flatnonzero(source.usable()).astype(np.int32)
        records = Records(indices)
        if buckets := self.store.buckets:
            records = BucketedRecords(
                indices, buckets, source.bucket_of, fixed_grids=True, forms=source.forms
            )
        if self._prompt_transform and is_encoded:
            raise DataError(
                f"{self.store.name} holds text embeddings, which prompt_transform cannot change. "
                "Give it to the data that you pack, with --caption-variants N, or pack no text."
            )
        if (self._prompt_transform or options.tokenizer) and not source.fields.has_prompts:
            raise DataError(f"{self.store.name} holds no prompts to transform or to tokenize.")
        reader = StoreReader(source, self.prompt_tokenizer)
        return self._split(reader, records, hflip=hflip, prompt_transform=self._prompt_transform)

    def _check_prompt_columns(self, has_embeddings: bool) -> None:
        if has_embeddings:
            raise DataError(
                f"{self.store.name} holds embeddings of its captions, so prompt_columns cannot "
                "replace those. Give the join to the data that you pack, and pack again, which "
                "encodes only the new text. Or pack with --only images."
            )
        own = [name for name, _ in self._wanted_of_records.prompts]
        is_sound = len(own) < len(self._wanted.prompts) and [*map(field_of, own)] in (
            [],
            ["prompt"],
        )
        wanted = 'columns of a joined table, and perhaps "prompt" for the stored captions'
        require(is_sound, "For a store, prompt_columns", self.options.prompt_columns, wanted)

    @cached_property
    def prompt_tokenizer(self) -> PromptTokenizer | None:
        """Stored ids are of the stored prompts, so new text needs their tokenizer again."""
        ids = self.store.text(0).arrays.get(INPUT_IDS.name)
        has_new_text = self._prompt_transform or self.options.prompt_columns
        if self.options.tokenizer is not None or not has_new_text or ids is None:
            return super().prompt_tokenizer
        name = self.store.info.recipe.get("source", {}).get("arguments", {}).get("tokenizer")
        if not isinstance(name, str):
            raise DataError(
                f"{self.store.name} holds token ids, which a change to its prompts would make "
                "untrue. Give the store the tokenizer that made them: tokenizer=..."
            )
        return PromptTokenizer(name, len(ids))
