"""A user's own code."""

import random

import numpy as np
import torch
from torchvision.transforms import v2

import datamodules as dm
from t2i_tokenizers import Encoder, LatentScaling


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


class Patches(Encoder):
    takes, gives, stride = ("images",), ("latent_moments", "brightness", "colour"), 4
    latent_scaling = LatentScaling(scale=(2.0, 3.0), shift=0.5)

    def __init__(self, seed=0):
        self.conv = torch.nn.Conv2d(3, 4, 4, 4, bias=False)
        torch.nn.init.normal_(
            self.conv.weight, std=0.1, generator=torch.Generator().manual_seed(seed)
        )

    def encode(self, batch):
        images = batch["images"]
        brightness = (images[:, 0, ::4, ::4] > 0).int()
        return {
            "latent_moments": self.conv(images),
            "brightness": brightness,
            "colour": images.mean((2, 3)),
        }


class Lengths(Encoder):
    takes, gives = ("prompts",), ("length",)

    def encode(self, batch):
        lengths = torch.tensor([len(prompt) for prompt in batch["prompts"]])
        return {"length": lengths.where(~batch["text_dropped"], -1)}


class Both(Encoder):
    def __init__(self, seed: int = 0):
        self.own = [Patches(seed), Lengths()]

    @property
    def parts(self):
        return self.own
