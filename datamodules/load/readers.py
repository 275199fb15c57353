"""What the sample step needs of each kind of data: images, a feature set or a store."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from datamodules.load.context import BatchContext, Choices
from datamodules.load.geometry import View
from datamodules.plan.buckets import Size
from datamodules.sources.fields import Text
from datamodules.sources.source import Source
from t2i_tokenizers.latents import LatentScaling
from t2i_tokenizers.prompts import PromptTokenizer


class ImageOrigin(NamedTuple):
    """What an image's arrays are made from. `t2i pack` hashes it to tell when they are stale."""

    inputs: Mapping[str, list[Any]]  # by array; stores hold hashes of their repr()
    size: Size = (0, 0)  # of the picture, upright


class Record(Protocol):
    """One record. Its parts are read when they are asked for, and may raise BadRecord."""

    @property
    def caption_count(self) -> int: ...

    @property
    def caption_weights(self) -> list[float] | None:
        """None where all are equal."""

    @property
    def columns(self) -> Mapping[str, Any]:
        """The extra columns, by batch key."""

    @property
    def label(self) -> int:
        """-1 where there is none."""

    def image(self, slot: int, size: Size | None, view: View) -> dict[str, np.ndarray]:
        """One image's arrays, by name, at the size of a step."""

    def text(self, number: int) -> Text: ...

    def image_origin(self, slot: int, size: Size | None) -> ImageOrigin: ...


class Reader(ABC):
    """Opens a source's records."""

    source: Source
    tokenizer: PromptTokenizer | None = None  # for the prompts of each batch
    latent_scaling = LatentScaling()
    fixed_caption = 0  # the one that is taken outside training
    # Whether it decodes or unpickles. If it only copies, handing a batch over from a worker
    # process would be most of the cost, and threads do the work.
    decodes = True
    is_remote = False  # its records should be fetched ahead

    @abstractmethod
    def record(self, index: int) -> Record: ...

    def fetch(self, index: int, size: Size | None, view: View, lot: float | None) -> Record:
        """The record, with all that will be asked of it in memory. `lot` draws its caption."""
        record = self.record(index)
        slots = range(len(self.source.fields.images))
        numbers = range(record.caption_count) if lot is None else [drawn_caption(record, lot)]
        return _Fetched(
            record,
            [record.image(slot, size, view) for slot in slots],
            {number: record.text(number) for number in numbers},
        )

    def rows(
        self, indices: np.ndarray, context: BatchContext, choices: list[Choices]
    ) -> dict[str, list[Any]] | None:
        """What `make_sample` would give for all these, by key, if there is a quicker way to it."""
        return None

    def family_of(self, encoder: str) -> str | None:
        """The pipeline that its "vae" or "text_encoder" arrays were made for, if that is known."""
        return None

    @abstractmethod
    def empty_text(self) -> Text | None:
        """What takes the place of a dropped caption."""

    @abstractmethod
    def conventions(self) -> dict[str, object]:
        """What gives its numbers their meaning, such as a tokenizer. A mix must agree on these."""


def drawn_caption(record: Record, lot: float) -> int:
    """The number of the caption that a lot in [0, 1) falls on."""
    if (weights := record.caption_weights) is None:
        return int(lot * record.caption_count)
    borders = list(accumulate(weights))
    return bisect_right(borders[:-1], lot * borders[-1])


class _Fetched:
    def __init__(
        self, record: Record, images: list[dict[str, np.ndarray]], texts: dict[int, Text]
    ) -> None:
        self.caption_count, self.caption_weights = record.caption_count, record.caption_weights
        self.columns, self.label = record.columns, record.label
        self.image_origin = record.image_origin
        self._images, self._texts = images, texts

    def image(self, slot: int, size: Size | None, view: View) -> dict[str, np.ndarray]:
        return self._images[slot]

    def text(self, number: int) -> Text:
        return self._texts[number]
