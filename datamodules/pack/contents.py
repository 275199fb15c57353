"""A DataModule's data as items: each image as it is stored, and each text.

An item's key is a hash of all that its stored values depend on. That is the whole mechanism of
staleness: what the store has under the key is kept, and anything else is encoded.
"""

import hashlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from datamodules.batch import SINGLE
from datamodules.errors import BadRecord, DataError
from datamodules.load.features import FeatureBuilder
from datamodules.load.geometry import View
from datamodules.load.split import Split
from datamodules.modules.features import _FeatureDataModule
from datamodules.modules.images import ImageTextDataModule
from datamodules.pack.encoders import Encoders
from datamodules.plan.buckets import Size
from datamodules.sources.features import Text
from datamodules.sources.part import size_if_readable

EXTRAS = "extras"  # stands for a split, with one record: the empty prompt, then the previews
_VERSION = 1  # of decoding and resizing; raising it makes every stored image stale


class Item(NamedTuple):
    split: str
    record: int
    number: int  # among the record's images (roles, each then flipped) or texts
    key: str


class Contents:
    def __init__(self, data: Any, encoders: Encoders) -> None:
        if not isinstance(data, ImageTextDataModule | _FeatureDataModule):
            raise DataError(
                f"A {type(data).__name__} cannot be packed. Pack the images or features that it "
                "reads, each source into a store of its own."
            )
        self.data, self.encoders = data, encoders
        self.splits: dict[str, Any] = {n: s[0] for n, s in data._splits._asdict().items() if s}
        self.first = next(iter(self.splits.values()))
        self.flips = (False, True) if getattr(data, "hflip", 0) else (False,)
        self.roles = getattr(self.first.source, "roles", (SINGLE,))
        self.encodes_images = encoders.vae is not None or encoders.vqgan is not None
        self.tokenizer = getattr(data, "prompt_tokenizer", None)
        if encoders.text_model is not None:
            self.tokenizer = encoders.tokenizer(self.tokenizer, getattr(data, "max_length", None))
        for split in self.splits.values():
            self._check(split)
        self.has_empty, self.extras = self._extras()

    @property
    def preprocessing(self) -> dict[str, Any]:
        buckets, settings = self.first.pool.buckets, self.encoders.settings
        return {
            "buckets": buckets.sets if buckets.sizes[0][0] else None,
            "crop": "center",
            "hflip": getattr(self.data, "hflip", 0.0),
            "background": getattr(self.data, "background", None),
            "precision": settings.precision,
            "dtype": settings.dtype,
        }

    def survey(self, name: str, index: int) -> dict[str, Any]:
        """The keys of a record's items, which takes reading its files but no decoding."""
        row: dict[str, Any] = {"split": name, "index": index, "height": 0, "width": 0, "images": []}
        try:
            texts = self._texts(name, index)
            for slot in range(len(self.roles) if name != EXTRAS else 0):
                content, size = self._image_content(self.splits[name], index, slot)
                row["images"] += [_key(content, flip) for flip in self.flips]
                if slot == 0:
                    row["height"], row["width"] = size
        except BadRecord as error:
            return row | {"images": [], "texts": [], "prompts": [], "problem": str(error)}
        signature = self.encoders.signature("text_encoder")
        row["texts"] = [_key(signature, text.prompt, *text.arrays.values()) for text in texts]
        row["prompts"] = [text.prompt for text in texts]
        source = self.splits[name].source if name != EXTRAS else None
        row["label"] = source.label(index) if source and hasattr(source, "label") else -1
        return row | {"hash": _key(*row["images"], *row["texts"], row["label"])}

    def image(self, item: Item) -> dict[str, Any]:
        """An image item's arrays, before the encoders."""
        split, (slot, flip) = self.splits[item.split], divmod(item.number, len(self.flips))
        arrays = {}
        if split.build.pixels:
            size = self.size(split, item.record)
            arrays = split.build.pixels.read(item.record, slot, size, View(flip=bool(flip)))
            arrays["images"] = arrays["images"].transpose(2, 0, 1)
        if self._keeps_moments(split):
            arrays["latent_moments"] = split.source.read(item.record, [])[0]
        return arrays

    def text(self, item: Item) -> dict[str, Any]:
        return self._texts(item.split, item.record)[item.number].arrays

    def size(self, split: Any, index: int) -> Size:
        return split.alone(index).size or (split.build.resolution, split.build.resolution)

    def describe(self, item: Item) -> str:
        if item.split == EXTRAS:
            return f"the prompt {self.extras[item.number].prompt!r}"
        return self.splits[item.split].source.describe(item.record)

    def image_bytes(self, item: Item) -> int:
        """About how much an item like this one takes in a shard."""
        split, record = self.splits[item.split], self.encoders.record
        pixels = math.prod(self.size(split, item.record))
        floats = split.source.example[0].size if self._keeps_moments(split) else 0
        if vae := record.get("vae"):
            floats += 2 * vae["channels"] * pixels // vae["downsample"] ** 2
        tokens = pixels // record["vqgan"]["downsample"] ** 2 if "vqgan" in record else 0
        kept = 3 * pixels if split.build.pixels and not self.encodes_images else 0
        return 32 + self._float_bytes(floats) + 2 * tokens + kept

    def text_bytes(self, item: Item) -> int:
        sizes = {key: array.size for key, array in self.text(item).items()}
        width = self.encoders.record.get("text_encoder", {}).get("width", 0)
        tokens = sizes.get("input_ids", 0)
        return 16 + self._float_bytes(sizes.get("text_embeds", tokens * width)) + 3 * tokens

    def _float_bytes(self, count: int) -> int:
        return count * getattr(torch, self.encoders.settings.dtype).itemsize

    def _keeps_moments(self, split: Split) -> bool:
        return isinstance(split.build, FeatureBuilder) and self.encoders.vae is None

    def _image_content(self, split: Any, index: int, slot: int) -> tuple[str, Size]:
        parts: list[Any] = [_VERSION, self.encoders.signature("vae", "vqgan")]
        size = (0, 0)
        if pixels := split.build.pixels:
            try:
                picture = pixels.source.picture(index, slot)
            except BadRecord as error:
                raise error.at(split.source.describe(index, slot), slot) from error
            size = size_if_readable(picture, pixels.source.limits)
            if not isinstance(picture, bytes):
                picture = pixels.read(index, slot, self.size(split, index), View())["images"]
            parts += [picture, size, self.size(split, index), tuple(pixels.background)]
        if self._keeps_moments(split):
            parts.append(split.source.read(index, [])[0])
        return _key(*parts), size if split.alone(index).size else (0, 0)

    def _texts(self, name: str, index: int) -> list[Text]:
        if name == EXTRAS:
            return self.extras
        source = self.splits[name].source
        if isinstance(self.data, ImageTextDataModule):
            return self._tokenized(source.captions(index))
        texts = source.read(index, range(source.caption_count(index)))[1]
        return self._tokenized([text.prompt for text in texts]) if self.tokenizer else texts

    def _tokenized(self, prompts: list[str]) -> list[Text]:
        if self.tokenizer is None:
            return [Text(prompt) for prompt in prompts]
        rows = zip(prompts, *(tensor.numpy() for tensor in self.tokenizer(prompts)), strict=True)
        return [
            Text(prompt, {"input_ids": ids, "attention_mask": mask}) for prompt, ids, mask in rows
        ]

    def _extras(self) -> tuple[bool, list[Text]]:
        wanted = self.encoders.settings.preview_prompts
        if isinstance(self.data, ImageTextDataModule):
            last = list(self.splits.values())[-1]
            own = [last.source.captions(index)[0] for index in last.pool.records[:64]]
            return True, self._tokenized(["", *(wanted or list(dict.fromkeys(own))[:8])])
        if self.tokenizer:
            return True, self._tokenized(["", *(wanted or self.data.preview_prompts)])
        if wanted:
            raise DataError("--preview-prompts for a feature set need a --text-encoder.")
        empty, usual = self.data._empty(), self.first.source.example[1]
        if empty is None or not empty.shapes.items() >= usual.shapes.items():
            return False, self.data._previews()
        arrays = {key: empty.arrays[key] for key in usual.arrays}
        return True, [Text(usual.prompt and "", arrays), *self.data._previews()]

    def _check(self, split: Any) -> None:
        name = split.source.name
        if self.encodes_images and not split.build.pixels:
            raise DataError(f"{name} has no images to encode. Leave out --vae and --vqgan.")
        if (
            self.tokenizer
            and hasattr(split.source, "example")
            and split.source.example[1].prompt is None
        ):
            raise DataError(f"{name} has no prompts to encode. Leave out --text-encoder.")
        for kind, model in (("vae", "VAE"), ("vqgan", "VQGAN")):
            if kind in self.encoders.record:
                split.pool.buckets.check_stride(self.encoders.record[kind]["downsample"], model)


def _key(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(repr((part.shape, part.dtype.str)).encode())
            part = part.tobytes()
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()[:32]
