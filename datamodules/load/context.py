"""The random choices for the records of one batch.

Each is a hash of the seed, the epoch, its purpose and the record. Checkpoints depend on the names
of the purposes: "top", "left", "flip", "caption", "drop", "noise", "stand-in",
"prompt_transform" and "image_transform".
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from datamodules.load.geometry import View
from datamodules.load.transforms import ImageTransform, PromptTransform
from datamodules.plan.buckets import Size
from datamodules.plan.draws import key_of, uniform


@dataclass(frozen=True)
class Augmentation:
    """What chance may do to a record in training."""

    seed: int = 0
    null_text_ratio: float = 0.0
    hflip: float = 0.0
    random_crop: bool = False
    prompt_transform: PromptTransform | None = None  # these two run outside training too
    image_transform: ImageTransform | None = None

    @property
    def has_transforms(self) -> bool:
        return bool(self.prompt_transform or self.image_transform)


class Choices(NamedTuple):
    """What chance did to one record. Outside training, nothing."""

    view: View = View()
    caption: float | None = None  # in [0, 1), to choose among its captions
    dropped: bool = False


@dataclass(frozen=True)
class BatchContext:
    """What all records of a batch share."""

    size: Size | None
    epoch: int
    training: bool
    augmentation: Augmentation

    def key(self, purpose: str) -> int:
        return key_of(self.augmentation.seed, self.epoch, purpose)

    def choices(self, indices: np.ndarray) -> list[Choices]:
        """For many records at once, which is far cheaper than for each by itself."""
        if not self.training:
            return [Choices()] * len(indices)

        def draw(purpose: str) -> list[float]:
            return uniform(self.key(purpose), indices).tolist()

        def happens(purpose: str, probability: float) -> list[bool]:
            if not probability:
                return [False] * len(indices)
            return [lot < probability for lot in draw(purpose)]

        flips = happens("flip", self.augmentation.hflip)
        if self.augmentation.random_crop:
            views = list(map(View, zip(draw("top"), draw("left"), strict=True), flips))
        else:
            centred = (View(flip=False), View(flip=True))
            views = [centred[flip] for flip in flips]
        dropped = happens("drop", self.augmentation.null_text_ratio)
        return list(map(Choices, views, draw("caption"), dropped))
