"""What the feature sets share: VAE moments and encoded captions, a few files for each record."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.errors import BadRecord, DataError
from datamodules.limits import Limits
from datamodules.sources.images import ImageSource
from datamodules.sources.npy import read_npy

_TEXT_KEYS = {
    "text_embeds": "token_embedding",
    "attention_mask": "token_mask",
    "input_ids": "token",
}


@dataclass(frozen=True)
class Text:
    """One caption: its words, if the files have them, and its arrays by batch key."""

    prompt: str | None
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: array.shape for key, array in self.arrays.items()}


class FeatureSource(ABC):
    name: str
    limits: Limits
    images: ImageSource | None = None  # the same records' pictures, if they are to be loaded

    @abstractmethod
    def usable(self) -> np.ndarray: ...

    @abstractmethod
    def describe(self, index: int, slot: int = 0) -> str: ...

    @abstractmethod
    def caption_count(self, index: int) -> int: ...

    @abstractmethod
    def _read(self, index: int, captions: Iterable[int]) -> tuple[np.ndarray, list[Text]]: ...

    def read(self, index: int, captions: Iterable[int]) -> tuple[np.ndarray, list[Text]]:
        """A record's moments, and those of its captions, shaped like every other record's."""
        moments, texts = self._read(index, captions)
        usual_moments, usual_text = self.example
        found = [moments.shape, *(text.shapes for text in texts)]
        for shape, usual in zip(
            found, [usual_moments.shape] + [usual_text.shapes] * len(texts), strict=True
        ):
            if shape != usual:
                raise BadRecord(
                    f"{self.describe(index)}: its features are {shape}, but the other records' "
                    f"are {usual}. Extract it again, or exclude it."
                )
        return moments, texts

    @cached_property
    def example(self) -> tuple[np.ndarray, Text]:
        """A record with the commonest shapes among the first few."""
        found, errors = [], []
        for index in np.flatnonzero(self.usable())[:32].tolist():
            try:
                moments, (text,) = self._read(index, [0])
                found.append((moments, text))
            except BadRecord as error:
                errors.append(error)
            if len(found) == 3:
                break
        if not found:
            raise DataError(f"None of the first records of {self.name} can be read. {errors[0]}")
        shapes = [(moments.shape, text.shapes) for moments, text in found]
        return found[shapes.index(max(shapes, key=shapes.count))]

    def sizes(self) -> None:
        return None


def as_moments(value: Any, path: Path) -> np.ndarray:
    moments = _floats(value, 3, "the latent moments", path)
    if len(moments) % 2:
        raise BadRecord(f"{path}: {moments.shape} is not mean and log-variance. Extract it again.")
    return moments


def as_text(value: Any, path: Path, suffix: str = "") -> Text:
    """From U-ViT's array or (prompt, array), or CrossFlow's dict with keys ending in `suffix`."""
    if isinstance(value, list) and len(value) == 2:
        value = {"prompt": value[0], "token_embedding": value[1]}
    elif not isinstance(value, dict):
        value = {"token_embedding": value}
    arrays = {
        "text_embeds": _floats(
            pick(value, "token_embedding" + suffix, path), 2, "the text embedding", path
        )
    }
    for key in ("attention_mask", "input_ids"):
        if (array := value.get(_TEXT_KEYS[key] + suffix)) is not None:
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                raise BadRecord(f"{path}: {_TEXT_KEYS[key]} is not an array. Extract it again.")
            arrays[key] = array.reshape(-1).astype(np.int64)
    prompt = next(
        (value[key] for key in ("promt", "prompt", "batch_caption") if key in value), None
    )
    return Text(prompt if isinstance(prompt, str) else None, arrays)


def pick(content: Any, key: str, path: Path) -> Any:
    if not isinstance(content, dict) or key not in content:
        found = ", ".join(map(str, content)) if isinstance(content, dict) else "no dict"
        raise BadRecord(
            f'{path}: no "{key}" (found {found}). Check resolution and text_encoder, or extract '
            "it again."
        )
    return content[key]


def read_empty_context(folders: Iterable[Path], limits: Limits) -> Text | None:
    for path in (folder / "empty_context.npy" for folder in folders):
        if path.is_file():
            return Text("", as_text(read_npy(path, limits), path).arrays)
    return None


def read_previews(folders: Iterable[Path], limits: Limits) -> list[Text]:
    for folder in folders:
        paths = [p for p in (folder / "run_vis").glob("*.npy") if re.fullmatch(r"[0-9]+", p.stem)]
        if paths:
            paths.sort(key=lambda path: int(path.stem))
            return [as_text(read_npy(path, limits), path) for path in paths]
    return []


def _floats(value: Any, dimensions: int, what: str, path: Path) -> np.ndarray:
    if isinstance(value, np.ndarray) and value.ndim == dimensions + 1 and len(value) == 1:
        value = value[0]
    if not isinstance(value, np.ndarray) or value.ndim != dimensions or value.dtype.kind != "f":
        found = (
            f"{value.dtype} {value.shape}"
            if isinstance(value, np.ndarray)
            else type(value).__name__
        )
        raise BadRecord(
            f"{path}: {what} must be floats in {dimensions} dimensions, not {found}. "
            "Extract it again, or exclude it."
        )
    if not np.isfinite(value).all():
        raise BadRecord(
            f"{path}: non-finite values (NaN or inf) in {what}. Extract it again in float32, or "
            "exclude it.",
            "non-finite",
        )
    return value.astype(np.float32, copy=False)
