"""What the sample step needs of each kind of data: images, a feature set or a store."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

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

    @abstractmethod
    def record(self, index: int) -> Record: ...

    @abstractmethod
    def empty_text(self) -> Text | None:
        """What takes the place of a dropped caption."""

    @abstractmethod
    def conventions(self) -> dict[str, object]:
        """What gives its numbers their meaning, such as a tokenizer. A mix must agree on these."""
