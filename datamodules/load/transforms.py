"""The user's own code on a record: `prompt_transform` and `image_transform`."""

import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from datamodules.errors import gist, require
from datamodules.load.objects import load_object

T = TypeVar("T")
_GLOBAL_GENERATORS = threading.RLock()


@dataclass(frozen=True)
class TransformContext:
    """What a transform gets beside the prompt or the images."""

    rng: np.random.Generator  # of this record in this epoch, for any workers, ranks and resume
    training: bool
    index: int
    columns: Mapping[str, Any]  # the record's extra columns, by batch key


PromptTransform = Callable[[str, TransformContext], str]
ImageTransform = Callable[[dict[str, torch.Tensor], TransformContext], Mapping[str, torch.Tensor]]


class TransformError(RuntimeError):
    """A fault in the user's code. Unlike a DataError, it keeps its traceback."""


def load_transform(given: Any, option: str) -> Any:
    """A callable from one, from its dotted path, or from {"class_path": ..., "init_args": ...}."""
    transform = load_object(given, option)
    require(given is None or callable(transform), option, given, "a callable, or the path of one")
    return transform


@dataclass(frozen=True)
class TransformCall:
    """What it takes to run transforms on one record."""

    seed: Callable[[str], int]  # for a purpose, of this row in this epoch
    training: bool
    index: int
    columns: Mapping[str, Any]
    describe: Callable[[int], str]

    def prompt(self, transform: PromptTransform, prompt: str) -> str:
        def run(context: TransformContext) -> str:
            if not isinstance(result := transform(prompt, context), str):
                raise TypeError(f"it must return a str, not a {type(result).__name__}")
            return result

        return self._run("prompt_transform", run)

    def images(
        self, transform: ImageTransform, images: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        def run(context: TransformContext) -> dict[str, np.ndarray]:
            result = transform({key: torch.from_numpy(own) for key, own in images.items()}, context)
            _check_images(result, images)
            return {key: image.numpy() for key, image in result.items()}

        return self._run("image_transform", run)

    def _run(self, option: str, run: Callable[[TransformContext], T]) -> T:
        try:
            with _seeded(self.seed(option)) as rng:
                return run(TransformContext(rng, self.training, self.index, self.columns))
        except Exception as error:
            cause = f"{type(error).__name__}: {gist(error)}"
            raise TransformError(f"{self.describe(self.index)}: {option}: {cause}") from error


def _check_images(result: Any, images: Mapping[str, np.ndarray]) -> None:
    if not isinstance(result, Mapping) or not result.keys() >= images.keys():
        raise TypeError(f"it must return a dict with all of {', '.join(images)}")
    for key, image in result.items():
        is_free = key.startswith("images_") and key not in ("images_win", "images_lose")
        if key not in images and not is_free:
            raise ValueError(f'a key that it adds must be images_NAME, not "{key}"')
        channels = [len(images[key])] if key in images else [1, 3]
        size = images.get(key, next(iter(images.values()))).shape[1:]
        shapes = [(count, *size) for count in channels]
        if not torch.is_tensor(image) or image.dtype != torch.uint8 or image.shape not in shapes:
            found = f"{image.dtype} {tuple(image.shape)}" if torch.is_tensor(image) else type(image)
            wanted = " or ".join(map(str, shapes))
            raise ValueError(f'"{key}" must be a uint8 tensor of {wanted}, not {found}')


@contextmanager
def _seeded(seed: int) -> Iterator[np.random.Generator]:
    """Seeds the global generators too, for code that draws from those, and puts them back."""
    with _GLOBAL_GENERATORS:
        states = (torch.get_rng_state(), np.random.get_state(), random.getstate())
        torch.default_generator.manual_seed(seed)
        np.random.seed(divmod(seed, 1 << 32))
        random.seed(seed)
        try:
            yield np.random.default_rng(seed)
        finally:
            torch.set_rng_state(states[0])
            np.random.set_state(states[1])
            random.setstate(states[2])
