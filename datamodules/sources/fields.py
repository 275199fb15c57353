"""What a source declares of its records. The keys and types of its batches follow from that."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class ArrayField(NamedTuple):
    """An array that each image, or each caption, has."""

    name: str
    dtype: str  # in the batch
    is_grid: bool = False  # its last two axes run over the image, so it can be cropped
    channels_last: bool = False  # in memory
    is_ragged: bool = False  # each has a length of its own, and is padded in the batch
    length: int | None = None  # that it is padded to, if not to the longest


PIXELS = ArrayField("images", "uint8", is_grid=True)
MOMENTS = ArrayField("latent_moments", "float32", is_grid=True)
IMAGE_TOKENS = ArrayField("image_tokens", "int64", is_grid=True)
LATENTS = ArrayField("latents", "float32", is_grid=True)  # only where they are not a sample
GEOMETRY = (ArrayField("original_sizes", "int64"), ArrayField("crop_offsets", "int64"))
# Left as the decoder lays them out: the transposition is the device's work.
DECODED = (PIXELS._replace(channels_last=True), *GEOMETRY)

TEXT_EMBEDS = ArrayField("text_embeds", "float32")
TEXT_MASK = ArrayField("text_mask", "int64")
INPUT_IDS = ArrayField("input_ids", "int64")
ATTENTION_MASK = ArrayField("attention_mask", "int64")

IMAGE_ARRAYS = (PIXELS, MOMENTS, LATENTS, IMAGE_TOKENS, *GEOMETRY)
TEXT_ARRAYS = (TEXT_EMBEDS, ATTENTION_MASK, INPUT_IDS)

# The names of the images that a model learns from. Any other image only goes with those.
SINGLE, WINNER, LOSER = TARGETS = ("", "win", "lose")
REFERENCE = "ref"


def reference_name(number: int) -> str:
    """Of a record's reference 0, 1, 2: "ref", "ref2", "ref3"."""
    return f"{REFERENCE}{number + 1}" if number else REFERENCE


@dataclass(frozen=True)
class ImageField:
    """One of the images that each record has, such as a pair's winner."""

    name: str
    arrays: tuple[ArrayField, ...]  # what there is of it: pixels, moments, ...
    is_mask: bool = False  # it has one channel
    is_aligned: bool = False  # with the first image, pixel for pixel, if it has the same shape
    is_reference: bool = False  # a record may lack it, and it may have a size of its own

    @property
    def is_target(self) -> bool:
        return self.name in TARGETS

    @property
    def suffix(self) -> str:
        """What its batch keys end in: the winner's pixels are `images_win`."""
        return f"_{self.name}" if self.name else ""

    @cached_property
    def batch_arrays(self) -> dict[str, ArrayField]:
        """By batch key. Only a target's geometry is of use to a model."""
        own = (array for array in self.arrays if self.is_target or array not in GEOMETRY)
        return {array.name + self.suffix: array for array in own}

    def gives(self, name: str) -> bool:
        """Whether its batches have this key, with its suffix."""
        is_sampled = name == LATENTS.name and self.has(MOMENTS)
        return is_sampled or any(own.name == name for own in self.arrays)

    def has(self, array: ArrayField) -> bool:
        return any(own.name == array.name for own in self.arrays)


@dataclass(frozen=True)
class ColumnField:
    """One of the user's columns, which is passed on to the batch."""

    key: str
    column: str
    kind: str  # "text", "texts" and "json" stay in a list; the others become tensors
    shape: tuple[int, ...] = ()

    @property
    def dtype(self) -> str | None:
        types = {"bool": "bool", "int": "int64", "float": "float32", "double": "float64"}
        return types.get(self.kind)


@dataclass(frozen=True)
class Fields:
    images: tuple[ImageField, ...]  # a record's images are numbered in this order, by `slot`
    text_arrays: tuple[ArrayField, ...] = ()  # what there is of each caption, beside its words
    has_prompts: bool = True  # whether the words are there
    has_labels: bool = False
    columns: tuple[ColumnField, ...] = ()

    @cached_property
    def reference_slots(self) -> list[int]:
        return [slot for slot, image in enumerate(self.images) if image.is_reference]

    @cached_property
    def batch_arrays(self) -> dict[str, ArrayField]:
        """Every array of a sample, by batch key."""
        arrays = {key: own for image in self.images for key, own in image.batch_arrays.items()}
        arrays |= {array.name: array for array in self.text_arrays}
        if self.has_labels:
            arrays["labels"] = ArrayField("labels", "int64")
        return arrays | {c.key: ArrayField(c.key, c.dtype) for c in self.columns if c.dtype}


class Text(NamedTuple):
    """One caption: its words, if the data has them, and its arrays by name."""

    prompt: str | None
    arrays: Mapping[str, np.ndarray] = {}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.arrays.items()}
