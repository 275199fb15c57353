"""A user's own code."""

import random

import numpy as np
import torch
from torchvision.transforms import v2

import datamodules as dm


class Jitter:
    def __init__(self, strength=0.5):
        self.jitter = v2.ColorJitter(strength, strength)

    def __call__(self, images, context):
        own = {key: self.jitter(image) for key, image in images.items() if len(image) == 3}
        return images | own if context.training else images


def edges(images, context):
    return images | {"images_edges": images["images"][:1].diff(prepend=images["images"][:1, :, :1])}


def every_generator(prompt, context):
    draws = (
        context.rng.integers(99),
        torch.randint(99, ()),
        np.random.randint(99),
        random.random(),
    )
    return f"{prompt} {context.training} {context.index} " + " ".join(f"{x:.3f}" for x in draws)


def fails_at_7(value, context):
    with open("calls", "a") as file:
        print(context.index, file=file)
    if context.index == 7:
        raise OSError(5, "as if from storage")
    return value


class Inverting(dm.ImageTextDataModule):
    def on_after_batch_transfer(self, batch, dataloader_idx=0):
        return batch | {"images": -super().on_after_batch_transfer(batch)["images"]}


class Fetching(dm.ImageTextDataModule):
    def setup(self, stage="fit"):
        self.train = "t2i-demo/sidecars"
        super().setup(stage)


class RandomCaptions(list):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"text": str(random.SystemRandom().random())}
