"""A DataModule's data as items: each image as it is stored, and each text.

An item's key is a hash of all that its stored values depend on. That is the whole mechanism of
staleness: what the store has under the key is kept, and anything else is encoded.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from datamodules.batch import SINGLE
from datamodules.errors import BadRecord
from datamodules.load.decode import Colour
from datamodules.load.geometry import View
from datamodules.modules.base import BaseDataModule
from datamodules.pack.encoders import Encoders
from datamodules.plan.buckets import Size
from datamodules.sources.features import Text
from datamodules.sources.part import size_if_readable
from t2i_tokenizers.prompts import PromptTokenizer

EXTRAS = "extras"  # stands for a split, with one record: the empty prompt, then the previews
_VERSION = 1  # of decoding and resizing; raising it makes every stored image stale


class Item(NamedTuple):
    split: str
    record: int
    number: int  # among the record's images (roles, each then flipped) or texts
    key: str


class Contents(ABC):
    """Subclasses, in kinds.py, say where one kind of DataModule keeps its texts and latents."""

    roles: Sequence[str] = (SINGLE,)
    hflip = 0.0
    background: Colour | None = None
    latent_scale = 1.0
    tokenizer: PromptTokenizer | None = None

    def __init__(self, data: BaseDataModule, encoders: Encoders) -> None:
        self.data, self.encoders = data, encoders
        self.splits: dict[str, Any] = {n: s[0] for n, s in data._splits._asdict().items() if s}
        self.first = next(iter(self.splits.values()))
        self.encodes_images = encoders.vae is not None or encoders.vqgan is not None
        for kind, model in (("vae", "VAE"), ("vqgan", "VQGAN")):
            if kind in encoders.record:
                self.first.pool.buckets.check_stride(encoders.record[kind]["downsample"], model)

    @abstractmethod
    def texts(self, split: Any, index: int) -> list[Text]: ...

    @property
    @abstractmethod
    def empty(self) -> Text | None: ...

    @property
    @abstractmethod
    def previews(self) -> list[Text]: ...

    @abstractmethod
    def size(self, split: Any, index: int) -> Size:
        """What the record's images are resized to."""

    def moments(self, split: Any, index: int) -> np.ndarray | None:
        """The source's own latent moments, if those are what is stored."""
        return None

    def label(self, split: Any, index: int) -> int:
        return -1

    @property
    def flips(self) -> tuple[bool, ...]:
        return (False, True) if self.hflip else (False,)

    @property
    def latent_scaling(self) -> tuple[float, float]:
        """(scale, shift)."""
        if vae := self.encoders.vae:
            return vae.config.scaling_factor, vae.config.shift_factor or 0.0
        return self.latent_scale, 0.0

    @property
    def preprocessing(self) -> dict[str, Any]:
        buckets, settings = self.first.pool.buckets, self.encoders.settings
        return {
            "buckets": buckets.sets if buckets.sizes[0][0] else None,
            "crop": "center",
            "hflip": self.hflip,
            "background": self.background,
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
        row["label"] = -1 if name == EXTRAS else self.label(self.splits[name], index)
        return row | {"hash": _key(*row["images"], *row["texts"], row["label"])}

    def image(self, item: Item) -> dict[str, Any]:
        """An image item's arrays, before the encoders."""
        split, (slot, flip) = self.splits[item.split], divmod(item.number, len(self.flips))
        arrays = {}
        if split.build.pixels:
            size = self.size(split, item.record)
            arrays = split.build.pixels.read(item.record, slot, size, View(flip=bool(flip)))
            arrays["images"] = arrays["images"].transpose(2, 0, 1)
        if (moments := self.moments(split, item.record)) is not None:
            arrays["latent_moments"] = moments
        return arrays

    def text(self, item: Item) -> dict[str, Any]:
        return self._texts(item.split, item.record)[item.number].arrays

    def describe(self, item: Item) -> str:
        if item.split == EXTRAS:
            return f"the prompt {self._texts(EXTRAS, 0)[item.number].prompt!r}"
        return self.splits[item.split].source.describe(item.record)

    def image_bytes(self, item: Item) -> int:
        """About how much an item like this one takes in a shard."""
        split, record = self.splits[item.split], self.encoders.record
        pixels = math.prod(self.size(split, item.record))
        moments = self.moments(split, item.record)
        floats = 0 if moments is None else moments.size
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
        if (moments := self.moments(split, index)) is not None:
            parts.append(moments)
        return _key(*parts), size if split.alone(index).size else (0, 0)

    def _texts(self, name: str, index: int) -> list[Text]:
        if name == EXTRAS:
            return [*filter(None, [self.empty]), *self.previews]
        return self.texts(self.splits[name], index)

    def _tokenized(self, prompts: list[str]) -> list[Text]:
        if self.tokenizer is None:
            return [Text(prompt) for prompt in prompts]
        rows = zip(prompts, *(tensor.numpy() for tensor in self.tokenizer(prompts)), strict=True)
        return [
            Text(prompt, {"input_ids": ids, "attention_mask": mask}) for prompt, ids, mask in rows
        ]


def _key(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(repr((part.shape, part.dtype.str)).encode())
            part = part.tobytes()
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()[:32]
