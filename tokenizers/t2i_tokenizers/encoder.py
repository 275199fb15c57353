"""What a frozen model offers a callback, `t2i pack` and `t2i preview` alike."""

import hashlib
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from t2i_tokenizers.vqgan import DTYPES, Precision

Tensors = Mapping[str, torch.Tensor]  # by batch key, without an image's ending such as "_win"


class Encoder(Protocol):
    """Takes some keys of a batch, and gives others."""

    kind: str  # its name in a store, such as "vae"
    takes: tuple[str, ...]
    gives: tuple[str, ...]

    @property
    def stride(self) -> int:
        """What an image's sides must be multiples of; 1 for text."""

    @property
    def signature(self) -> object:
        """Plain values that change whenever its outputs would. Stores hold a hash of the repr()."""

    def describe(self) -> dict[str, Any]:
        """What a store records of it, with at least its "name" and a "digest" of its weights."""

    def to(self, device: torch.device) -> None: ...

    def encode(self, batch: Tensors) -> dict[str, torch.Tensor]:
        """Images are uint8, or floats in [-1, 1]. The results are on the encoder's device."""


def weights_digest(model: torch.nn.Module, *settings: object) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for _, value in sorted(model.state_dict().items()):
        digest.update(value.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    reduced = precision != "32"
    return torch.autocast(device.type, DTYPES[precision] if reduced else None, enabled=reduced)
