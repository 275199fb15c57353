"""A dataset as items: each image as it is stored, and each text.

An item's key is a hash of all that its stored values depend on. That is the whole mechanism of
staleness: what the store has under the key is kept, and anything else is encoded.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from datamodules.datasets.base import Dataset
from datamodules.datasets.features import FeatureDataset
from datamodules.datasets.images import ImageDataset, ImageOptions
from datamodules.datasets.split import Split
from datamodules.datasets.store import StoreDataset
from datamodules.errors import BadRecord, DataError, require
from datamodules.imaging.headers import UNKNOWN
from datamodules.pack.encoders import Settings, describe, load_encoders, signature
from datamodules.pack.records import RecordToPack
from datamodules.plan.buckets import Buckets, Size
from datamodules.plan.dealing import BucketedRecords
from datamodules.plan.forms import ABSENT, LIKE_TARGET
from datamodules.sources.fields import LATENTS, MOMENTS, PIXELS, REFERENCE, ImageField, Text
from datamodules.sources.tables.records import CELLS, WEIGHTS
from t2i_tokenizers.encoder import Encoder
from t2i_tokenizers.families import FAMILIES
from t2i_tokenizers.latents import LatentScaling
from t2i_tokenizers.text_encoder import TextEncoder

EXTRAS = "extras"  # stands for a split, with one record: the empty prompt, then the previews
_OF_REFERENCES = 1 << 16  # above the id of any target's bucket
_VERSION = 1  # of decoding and resizing; raising it makes every stored image stale


class Item(NamedTuple):
    split: str
    record: int
    number: int  # among the record's texts, or its images: each one, then its flipped copy
    key: str


class DatasetItems:
    """An encoder's output replaces what the data has of the same name; the rest is copied."""

    def __init__(self, dataset: Dataset, settings: Settings, device: torch.device) -> None:
        if not isinstance(dataset, ImageDataset | FeatureDataset):
            kind = "store" if isinstance(dataset, StoreDataset) else "list of prompts"
            raise DataError(
                f"A {'mix' if dataset.is_mix else kind} cannot be packed. Pack the images or "
                "features that it reads, each source into a store of its own."
            )
        self.dataset, self.settings, self.device = dataset, settings, device
        self.splits, self.first = dataset.named_splits, dataset.first_split
        if part := dataset.part:
            self.splits = {name: part.of_split(split) for name, split in self.splits.items()}
        self.encoders = load_encoders(settings, device)
        self.image_encoders = [each for each in self.encoders if PIXELS.name in each.takes]
        self.text_encoders = [each for each in self.encoders if PIXELS.name not in each.takes]
        self.flips = (False, True) if self.first.augmentation.hflip else (False,)

        self.tokenizer = dataset.prompt_tokenizer
        self.latent_scaling = self.first.reader.latent_scaling
        for encoder in self.encoders:
            dataset.check_stride(encoder.stride, type(encoder).__name__.removesuffix("Encoder"))
            if {MOMENTS.name, LATENTS.name} & set(encoder.gives):
                self.latent_scaling = encoder.latent_scaling or LatentScaling()
            if isinstance(encoder, TextEncoder):
                length = dataset.options.option_values().get("max_length")
                self.tokenizer = encoder.tokenizer(self.tokenizer, length)
        for split in dataset.named_splits.values():
            self._check_inputs(split)
        self.text_sees_references = any("references" in own.takes for own in self.text_encoders)
        self.images = self._image_fields()
        self._check_names()
        self.described = describe(self.encoders, settings)

    def encoders_for(self, image: ImageField) -> list[Encoder]:
        is_left = image.is_mask or image.name in (self.settings.pixels_only or ())
        return [] if is_left else self.image_encoders

    def keeps_pixels(self, image: ImageField) -> bool:
        """A model may take a condition as pixels or encoded, so by default both are stored."""
        is_wanted = not image.is_target and not image.is_reference and image.name != REFERENCE
        is_wanted |= image.is_reference and self._live_text_needs_references
        is_wanted |= self.settings.keep_pixels
        is_wanted &= image.name not in (self.settings.encoded_only or ())
        return is_wanted or not self.encoders_for(image)

    @property
    def _live_text_needs_references(self) -> bool:
        families = (FAMILIES.get(getattr(own, "family", "")) for own in self.image_encoders)
        return not self.text_encoders and any(family and family.shown_at for family in families)

    def field_of(self, item: Item) -> ImageField:
        return self.images[item.number // len(self.flips)]

    @property
    def preprocessing(self) -> dict[str, Any]:
        records, options = self.first.records, self.dataset.options
        return {
            "buckets": records.buckets.sets if isinstance(records, BucketedRecords) else None,
            "crop": "center",
            "hflip": self.first.augmentation.hflip,
            "background": options.background if isinstance(options, ImageOptions) else None,
            "precision": self.settings.precision,
            "dtype": self.settings.dtype,
        }

    @cached_property
    def empty(self) -> Text | None:
        """The one that all records share."""
        return None if self.text_sees_references else self._empty_text()

    def _empty_text(self) -> Text | None:
        return self._tokenized([""])[0] if self.tokenizer else self.first.reader.empty_text()

    @cached_property
    def previews(self) -> list[Text]:
        """The prompts that were asked for, or those that come with the data, or eight captions."""
        if self.text_sees_references:
            return []
        own, asked = self.dataset.previews, self.settings.preview_prompts
        if own is None:
            split = self.dataset.named_splits.get("val", self.first)
            first = split.records.indices[:64].tolist()
            texts = (RecordToPack(split, index).texts(None)[0][0] for index in first)
            own = list({text.prompt: text for text in texts}.values())[:8]
        if asked or self.tokenizer:
            return self._tokenized(asked or [text.prompt or "" for text in own])
        return own

    def hash_record(self, name: str, index: int) -> dict[str, Any]:
        """The keys of a record's items, which takes reading its files but no decoding."""
        row: dict[str, Any] = {"split": name, "index": index, "height": 0, "width": 0, "label": -1}
        cells: dict[str, Any] = {}
        try:
            if name == EXTRAS:
                images, texts = list[str](), self._extras()
            else:
                own = RecordToPack(self.splits[name], index)
                texts, weights = self._texts(name, own)
                images, (row["height"], row["width"]) = self._image_keys(own)
                row["form"] = (own.form + [ABSENT] * len(self.images))[: self.references]
                row["label"], cells = (
                    own.source.label(index),
                    _cells(own.source.columns(index), weights),
                )
        except BadRecord as error:
            return row | {"images": [], "texts": [], "prompts": [], "problem": str(error)}
        encoders = signature(self.text_encoders, self.settings)
        row["images"], row["prompts"] = images, [text.prompt for text in texts]
        row["texts"] = [_key(encoders, text.prompt, *text.arrays.values()) for text in texts]
        if self.text_sees_references and name != EXTRAS:
            row["texts"] = self._keys_with_references(row["texts"], own)
        if name == EXTRAS and self.empty and any("prompts" in own.takes for own in self.encoders):
            row["texts"][0] = _key(encoders, "dropped")  # which need not be what "" is encoded to
        return row | cells | {"hash": _key(*images, *row["texts"], row["label"], *cells.items())}

    def image(self, item: Item) -> dict[str, np.ndarray]:
        """An image item's arrays, before the encoders."""
        flip = self.flips[item.number % len(self.flips)]
        return RecordToPack(self.splits[item.split], item.record).image(self.field_of(item), flip)

    def text(self, item: Item) -> Text:
        if item.split == EXTRAS:
            return self._extras()[item.number]
        texts, _ = self._texts(item.split, RecordToPack(self.splits[item.split], item.record))
        return texts[item.number]

    def references_for(self, item: Item) -> list[np.ndarray]:
        """The pixels that a text item's encoder sees."""
        if not self.text_sees_references:
            return []
        flip = self.flips[item.number // self._texts_for_each_flip(item)]
        return RecordToPack(self.splits[item.split], item.record).references(flip)

    def is_dropped_text(self, item: Item) -> bool:
        if self.text_sees_references:
            return (item.number + 1) % self._texts_for_each_flip(item) == 0
        return item.split == EXTRAS and item.number == 0 and self.empty is not None

    def describe(self, item: Item) -> str:
        if item.split == EXTRAS:
            return f"the prompt {self.text(item).prompt!r}"
        return self.splits[item.split].source.describe(item.record)

    @property
    def references(self) -> int:
        return sum(image.is_reference for image in self.images)

    @property
    def reference_buckets(self) -> Any:
        given = self.dataset.options.option_values().get("reference_buckets")
        return Buckets.parse(given).sets if given else None

    def _texts_for_each_flip(self, item: Item) -> int:
        record = RecordToPack(self.splits[item.split], item.record)
        return len(self._texts(item.split, record)[0]) // len(self.flips)

    def buckets_of(self, row: Mapping[str, Any]) -> list[int]:
        """For each of a record's image items, a number that those of one size share."""
        bucket, form = self.splits[row["split"]].alone(row["index"]).bucket, iter(row["form"])
        ids = [next(form) if image.is_reference else LIKE_TARGET for image in self.images]
        return [bucket if own < 0 else _OF_REFERENCES + own for own in ids for _ in self.flips]

    def _keys_with_references(self, keys: list[str], record: RecordToPack) -> list[str]:
        fields, each = (
            [image for image in self.images if image.is_reference],
            len(keys) // len(self.flips),
        )
        seen = [
            _key(
                _VERSION,
                flip,
                *(
                    x
                    for own in record.origins(fields, flip)
                    if own
                    for x in own.inputs[PIXELS.name]
                ),
            )
            for flip in self.flips
        ]
        return [_key(key, seen[at // each], (at + 1) % each == 0) for at, key in enumerate(keys)]

    def _check_inputs(self, split: Split) -> None:
        name, fields = split.source.name, split.source.fields
        for encoder in self.encoders:
            encoder.check_references(*split.reference_counts())
        if self.image_encoders and not fields.images[0].has(PIXELS):
            raise DataError(
                f"{name} has no images to encode. Leave out --vae and --vqgan, or add --only text."
            )
        if self.text_encoders and not fields.has_prompts:
            raise DataError(
                f"{name} has no prompts to encode. Leave out --text-encoder, or add --only images."
            )
        if self.settings.preview_prompts and fields.text_arrays and not self.text_encoders:
            raise DataError("--preview-prompts for a feature set need a --text-encoder.")

    def _check_names(self) -> None:
        settings, others = self.settings, [own.name for own in self.images if not own.is_target]
        for name in (*(settings.pixels_only or ()), *(settings.encoded_only or ())):
            wanted = f"that of an extra image ({', '.join(others) or 'there is none'})"
            require(name in others, "A name after --pixels-only or --encoded-only", name, wanted)
        if settings.caption_variants and not self.first.augmentation.prompt_transform:
            raise DataError("--caption-variants needs data with a prompt_transform to make them.")

    def _image_fields(self) -> list[ImageField]:
        """The image fields of the split with the most references."""
        split = max(self.splits.values(), key=lambda split: len(split.source.fields.images))
        name = next(name for name, own in self.splits.items() if own is split)
        indices = (split if split.records else self.dataset.named_splits[name]).records.indices
        for index in indices[:64].tolist():
            with suppress(BadRecord):
                return RecordToPack(split, index).image_fields()
        return list(split.source.fields.images)

    def _image_keys(self, record: RecordToPack) -> tuple[list[str], Size]:
        """The keys, and the size of the record's first picture."""
        by_flip = [record.origins(self.images, False)] * len(self.flips)
        if len(self.flips) > 1 and self.first.augmentation.image_transform:
            by_flip[1] = record.origins(self.images, True)
        keys = []
        for image, *origins in zip(self.images, *by_flip, strict=True):
            encoders = self.encoders_for(image)
            made_by = signature(encoders, self.settings)
            made_by += " and pixels" * bool(encoders and self.keeps_pixels(image))
            replaced = {array for encoder in encoders for array in encoder.gives}
            replaced |= {MOMENTS.name} if LATENTS.name in replaced else set()
            content = ""
            for flip, origin in zip(self.flips, origins, strict=True):
                if origin is None:
                    keys.append("")
                    continue
                if not flip or origin is not origins[0]:  # or the same file would be hashed again
                    inputs = (
                        x for n, own in origin.inputs.items() if n not in replaced for x in own
                    )
                    content = _key(_VERSION, made_by, *inputs)
                keys.append(_key(content, flip))
        return keys, by_flip[0][0].size if by_flip[0][0] else UNKNOWN

    def _extras(self) -> list[Text]:
        return [*filter(None, [self.empty]), *self.previews]

    def _texts(self, split: str, record: RecordToPack) -> tuple[list[Text], list[float] | None]:
        texts, weights = record.texts(self.settings.caption_variants if split == "train" else None)
        if self.tokenizer:
            texts = self._tokenized([text.prompt or "" for text in texts])
        if self.text_sees_references:
            texts = [*texts, self._empty_text() or Text("")] * len(self.flips)
        return texts, weights

    def _tokenized(self, prompts: Sequence[str]) -> list[Text]:
        if self.tokenizer is None:
            return [Text(prompt) for prompt in prompts]
        rows = zip(prompts, *(tensor.numpy() for tensor in self.tokenizer(prompts)), strict=True)
        return [
            Text(prompt, {"input_ids": ids, "attention_mask": mask}) for prompt, ids, mask in rows
        ]


def _cells(columns: Mapping[str, Any], weights: list[float] | None) -> dict[str, Any]:
    """A record's extra columns and caption weights, as the store's index holds them."""
    cells = {
        CELLS + key: value.ravel().tolist() if isinstance(value, np.ndarray) else value
        for key, value in columns.items()
    }
    return cells | ({WEIGHTS: weights} if weights else {})


def _key(*parts: object) -> str:
    """Stores hold these. A part's repr() must never change, be it from a tuple to a NamedTuple."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(repr((part.shape, part.dtype.str)).encode())
            part = part.tobytes()
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()[:32]
