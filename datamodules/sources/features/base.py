"""What the feature sets share: VAE moments and encoded captions, a few files for each record."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from datamodules.errors import BadRecord, DataError
from datamodules.io.files.npy import read_npy
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath
from datamodules.sources.fields import (
    DECODED,
    MOMENTS,
    SINGLE,
    TEXT_ARRAYS,
    Fields,
    ImageField,
    Text,
)
from datamodules.sources.images import ImageSource
from datamodules.sources.source import Source

_TEXT_KEYS = {
    "text_embeds": "token_embedding",
    "attention_mask": "token_mask",
    "input_ids": "token",
}


class Example(NamedTuple):
    moments: np.ndarray
    text: Text


class FeatureFiles(Protocol):
    """One record's files. Each is read when it is first needed."""

    def moments(self) -> np.ndarray: ...

    def text(self, number: int) -> Text: ...


class FeatureSource(Source):
    images: ImageSource | None = None  # the same records' pictures, if they are to be loaded

    @abstractmethod
    def open(self, index: int) -> FeatureFiles: ...

    @cached_property
    def example(self) -> Example:
        """A record with the commonest shapes among the first few. All others must have those."""
        found, errors = [], []
        for index in np.flatnonzero(self.usable())[:32].tolist():
            try:
                files = self.open(index)
                found.append(Example(files.moments(), files.text(0)))
            except BadRecord as error:
                errors.append(error)
            if len(found) == 3:
                break
        if not found:
            raise DataError(f"None of the first records of {self.name} can be read. {errors[0]}")
        shapes = [(moments.shape, text.shapes) for moments, text in found]
        return found[shapes.index(max(shapes, key=shapes.count))]

    def _declare_fields(self) -> None:
        text = self.example.text
        image = ImageField(SINGLE, (*DECODED, MOMENTS) if self.images else (MOMENTS,))
        text_arrays = tuple(array for array in TEXT_ARRAYS if array.name in text.arrays)
        self.fields = Fields((image,), text_arrays, has_prompts=text.prompt is not None)


def as_moments(value: Any, path: DataPath) -> np.ndarray:
    moments = _floats(value, 3, "the latent moments", path)
    if len(moments) % 2:
        raise BadRecord(f"{path}: {moments.shape} is not mean and log-variance. Extract it again.")
    return moments


def as_text(value: Any, path: DataPath, suffix: str = "") -> Text:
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


def pick(content: Any, key: str, path: DataPath) -> Any:
    if not isinstance(content, dict) or key not in content:
        found = ", ".join(map(str, content)) if isinstance(content, dict) else "no dict"
        raise BadRecord(
            f'{path}: no "{key}" (found {found}). Check resolution and text_encoder, or extract '
            "it again."
        )
    return content[key]


@dataclass(frozen=True)
class EmptyContext:
    """The empty prompt's embedding, from the first of the folders that has one."""

    folders: Sequence[DataPath]
    limits: Limits

    @cached_property
    def text(self) -> Text | None:
        for path in (folder / "empty_context.npy" for folder in self.folders):
            if path.is_file():
                return Text("", as_text(read_npy(path, self.limits), path).arrays)
        return None


def read_previews(folders: Iterable[DataPath], limits: Limits) -> list[Text]:
    for folder in folders:
        found = (folder / name for name in folder.glob("run_vis/*.npy"))
        paths = [path for path in found if re.fullmatch(r"[0-9]+", path.stem)]
        if paths:
            paths.sort(key=lambda path: int(path.stem))
            return [as_text(read_npy(path, limits), path) for path in paths]
    return []


def _floats(value: Any, dimensions: int, what: str, path: DataPath) -> np.ndarray:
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
