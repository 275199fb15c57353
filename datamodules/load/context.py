"""The random choices for the records of one batch.

Each is a hash of the seed, the epoch, its purpose and the row. Checkpoints depend on the names
of the purposes: "top", "left", "flip", "caption", "drop", "noise", "stand-in", "references",
"prompt_transform" and "image_transform".
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from datamodules.imaging.geometry import View
from datamodules.load.transforms import ImageTransform, PromptTransform
from datamodules.plan.buckets import Size
from datamodules.plan.draws import key_of, uniform
from datamodules.plan.rows import groups_of


@dataclass(frozen=True)
class Augmentation:
    """What chance may do to a record in training."""

    seed: int = 0
    null_text_ratio: float = 0.0
    null_reference_ratio: float = 0.0
    hflip: float = 0.0
    random_crop: bool = False
    prompt_transform: PromptTransform | None = None  # these two run outside training too
    image_transform: ImageTransform | None = None

    @property
    def has_transforms(self) -> bool:
        return bool(self.prompt_transform or self.image_transform)


class Choices(NamedTuple):
    """What chance did to some rows. Outside training, nothing."""

    rows: np.ndarray
    views: list[View]
    captions: np.ndarray | None  # draws in [0, 1), to choose among each record's captions
    dropped: list[bool]

    def part(self, at: slice) -> "Choices":
        return Choices._make(None if values is None else values[at] for values in self)


@dataclass(frozen=True)
class BatchContext:
    """What all records of a batch share."""

    size: Size | None
    epoch: int
    training: bool
    augmentation: Augmentation
    sizes: Mapping[int, Size | None]  # by the slot of each image that its records have

    def key(self, purpose: str) -> int:
        return key_of(self.augmentation.seed, self.epoch, purpose)

    def draw(self, purpose: str, rows: np.ndarray) -> np.ndarray:
        return uniform(self.key(purpose), rows)

    def choices(self, rows: np.ndarray) -> Choices:
        """For a whole batch at once, which is far cheaper than for each row by itself."""
        rows = groups_of(rows)  # the rows of a group are one sample
        draw = partial(self.draw, rows=rows)

        def happens(purpose: str, probability: float) -> list[bool]:
            is_possible = self.training and probability
            return (draw(purpose) < probability).tolist() if is_possible else [False] * len(rows)

        flips = happens("flip", self.augmentation.hflip)
        if self.training and self.augmentation.random_crop:
            places = zip(draw("top").tolist(), draw("left").tolist(), strict=True)
            views = list(map(View, places, flips))
        else:
            centred = (View(flip=False), View(flip=True))
            views = [centred[flip] for flip in flips]
        dropped = happens("drop", self.augmentation.null_text_ratio)
        return Choices(rows, views, draw("caption") if self.training else None, dropped)
