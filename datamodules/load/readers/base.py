"""What the sample step needs of each kind of data: images, prompts, a feature set or a store."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.imaging.geometry import View
from datamodules.plan.buckets import Size
from datamodules.sources.fields import Text
from datamodules.sources.source import Source
from t2i_tokenizers.latents import LatentScaling
from t2i_tokenizers.prompts import PromptTokenizer

Arrays = dict[str, list[np.ndarray]]  # by name, with one for each record that was asked for


class ImageRequest(NamedTuple):
    indices: np.ndarray
    views: Sequence[View]  # one for each record
    frame: Size | None  # the targets' size
    sizes: Mapping[int, Size | None]  # by the slot of each image that is wanted


class TextRequest(NamedTuple):
    indices: np.ndarray
    numbers: np.ndarray  # of one caption for each
    flips: Sequence[bool] = ()  # if any; a stored text may have seen the record's references


class Texts(NamedTuple):
    prompts: list[str | None]
    arrays: Arrays


class ImageOrigin(NamedTuple):
    """What an image's arrays are made from. `t2i pack` hashes it to tell when they are stale."""

    inputs: Mapping[str, list[Any]]  # by array; stores hold hashes of their repr()
    size: Size = (0, 0)  # of the picture, upright


class Reader(ABC):
    """Answers requests for a source's images and texts. Either may raise BadRecord."""

    source: Source
    tokenizer: PromptTokenizer | None = None  # for the prompts of each batch
    latent_scaling = LatentScaling()
    fixed_caption = 0  # the one that is taken outside training
    # Whether it decodes or unpickles. Then it is asked for one record at a time, in a worker
    # process. If it only copies, it is asked for a whole batch, on a thread.
    decodes = True

    def images(self, request: ImageRequest) -> dict[int, Arrays]:
        """By slot."""
        return {}

    @abstractmethod
    def texts(self, request: TextRequest) -> Texts: ...

    @abstractmethod
    def empty_text(self) -> Text | None:
        """What takes the place of a dropped caption."""

    @abstractmethod
    def conventions(self) -> dict[str, object]:
        """What gives its numbers their meaning, such as a tokenizer. A mix must agree on these."""

    def fetch(self, images: ImageRequest, texts: TextRequest) -> None:
        """Makes the reads that these requests need, for `read_ahead.py` to remember."""
        self.images(images)
        self.texts(texts)

    def dropped_text(self, index: int, flip: bool) -> Text | None:
        """What takes the place of this record's caption."""
        return self.empty_text()

    def image(
        self, index: int, slot: int, size: Size | None, view: View, frame: Size | None = None
    ) -> dict[str, np.ndarray]:
        request = ImageRequest(np.array([index]), [view], frame or size, {slot: size})
        arrays = self.images(request)[slot]
        return {name: values[0] for name, values in arrays.items()}

    def all_texts(self, index: int) -> list[Text]:
        (count,) = self.source.caption_counts(np.array([index]))
        prompts, arrays = self.texts(TextRequest(np.full(count, index), np.arange(count)))
        return [Text(own, {n: arrays[n][at] for n in arrays}) for at, own in enumerate(prompts)]

    def image_origin(
        self, index: int, slot: int, size: Size | None, frame: Size | None = None
    ) -> ImageOrigin:
        arrays = self.image(index, slot, size, View(), frame)
        return ImageOrigin({name: [array] for name, array in arrays.items()})

    def family_of(self, encoder: str) -> str | None:
        """The pipeline that its "vae" or "text_encoder" arrays were made for, if that is known."""
        return None


def by_name(records: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """From a dict for each record to a list for each name."""
    records = list(records)
    return {name: [record[name] for record in records] for name in records[0]}
