"""A VQGAN as an Encoder."""

from functools import cached_property
from typing import Any

import torch

from t2i_tokenizers.encoder import Encoder, Inputs, weights_digest
from t2i_tokenizers.vqgan import VQGAN, Precision


class VQGANEncoder(Encoder):
    takes: tuple[str, ...] = ("images",)
    gives: tuple[str, ...] = ("image_tokens",)

    def __init__(self, name: str, vqgan: VQGAN, precision: Precision = "32") -> None:
        self.name, self.vqgan, self.precision = name, vqgan, precision

    @property
    def stride(self) -> int:
        return self.vqgan.downsample

    @cached_property
    def signature(self) -> tuple[str, None]:
        return weights_digest(self.vqgan, self.vqgan.codec.extra_repr()), None

    def describe(self) -> dict[str, Any]:
        sizes = {"downsample": self.stride, "vocab_size": self.vqgan.vocab_size}
        return {"kind": "vqgan", "name": self.name, "digest": self.signature[0], **sizes}

    def encode(self, batch: Inputs) -> dict[str, torch.Tensor]:
        return {"image_tokens": self.vqgan.encode(batch["images"], precision=self.precision)}
