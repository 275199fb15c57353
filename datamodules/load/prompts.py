"""Records of a table: their captions and columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.load.geometry import View
from datamodules.load.readers import ImageOrigin, Reader
from datamodules.plan.buckets import Size
from datamodules.sources.fields import Text
from datamodules.sources.table import TableSource
from t2i_tokenizers.prompts import PromptTokenizer


@dataclass(frozen=True)
class PromptReader(Reader):
    source: TableSource
    tokenizer: PromptTokenizer | None = None

    def record(self, index: int) -> "PromptRecord":
        return PromptRecord(self.source, index)

    def empty_text(self) -> Text:
        return Text("")

    def conventions(self) -> dict[str, object]:
        return {"tokenizer": self.tokenizer.tokenizer.get_vocab()} if self.tokenizer else {}


class PromptRecord:
    label = -1

    def __init__(self, source: TableSource, index: int) -> None:
        self._source, self._index = source, index
        self._captions, self.caption_weights = source.captions(index), source.caption_weights(index)
        self.caption_count = len(self._captions)

    @property
    def columns(self) -> dict[str, Any]:
        return self._source.columns(self._index)

    def text(self, number: int) -> Text:
        return Text(self._captions[number])

    def image(self, slot: int, size: Size | None, view: View) -> dict[str, np.ndarray]:
        raise IndexError(slot)

    def image_origin(self, slot: int, size: Size | None) -> ImageOrigin:
        raise IndexError(slot)
