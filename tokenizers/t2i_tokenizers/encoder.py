"""What a frozen model offers a callback, `t2i pack` and `t2i preview` alike."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch

from t2i_tokenizers.errors import DataError, require
from t2i_tokenizers.float32 import true_float32
from t2i_tokenizers.latents import LatentScaling

Inputs = Mapping[str, Any]  # by batch key, without an image's ending such as "_win"


class Encoder(Protocol):
    """Takes a batch's images or its prompts, and gives other keys.

    A subclass sets `takes` and `gives`, and writes `encode`. The other members have defaults,
    which work on the torch modules among its attributes.
    """

    takes: tuple[str, ...]  # ("images",), ("prompts",) or ("prompts", "references")
    gives: tuple[str, ...]

    def encode(self, batch: Inputs) -> dict[str, torch.Tensor]:
        """A row for each record, for each key in `gives`.

        "images" is float32 in [-1, 1], on the device. "prompts" is a list, and comes with
        "text_dropped", which says where it holds "" in place of a dropped caption.
        "references" is a list of such images, which may be empty.
        """

    @property
    def stride(self) -> int:
        """What an image's sides must be multiples of."""
        return 1

    @property
    def latent_scaling(self) -> LatentScaling | None:
        """For one that gives "latent_moments": how a sample of those becomes `latents`."""
        return None

    @property
    def signature(self) -> object:
        """Plain values that change whenever its outputs would. Stores hold a hash of the repr()."""
        return type(self).__qualname__, _state_of(self)

    def check_references(self, fewest: int, most: int) -> None:
        """Raises DataError if it is not meant for records with so many references."""
        return

    def to(self, device: torch.device) -> object:
        for module in _modules(self):
            module.requires_grad_(False).eval().to(device)
        return self

    @property
    def parts(self) -> list["Encoder"]:
        """One that takes both images and prompts is two encoders."""
        return [self]

    def describe(self) -> dict[str, Any]:
        """What a store records of it. Its "kind" is its name there."""
        digest = hashlib.sha256(repr(self.signature).encode()).hexdigest()
        name = f"{type(self).__module__}.{type(self).__qualname__}"
        kind = "image_encoder" if "images" in self.takes else "prompt_encoder"
        return {"kind": kind, "name": name, "digest": digest, "downsample": self.stride}


def parts_of(encoder: Any) -> list[Encoder]:
    """Checks a user's encoder."""
    require(Encoder in type(encoder).__mro__, "An encoder", encoder, "a t2i_tokenizers.Encoder")
    for part in encoder.parts:
        takes = set(getattr(part, "takes", ()))
        if not getattr(part, "gives", ()) or not takes or ("images" in takes and len(takes) > 1):
            raise DataError(
                f'{type(part).__name__} must set `gives`, and `takes` to ("images",), ("prompts",) '
                f"or "
                '("prompts", "references"). For images and prompts, write two encoders, and list '
                "them in `parts`."
            )
    return list(encoder.parts)


def run_encoder(encoder: Encoder, batch: Inputs) -> dict[str, torch.Tensor]:
    """Its outputs in the types of a batch, with zeros wherever `text_mask` has them."""
    with torch.no_grad():
        outputs = encoder.encode(batch)
    if outputs.keys() != set(encoder.gives):
        found = ", ".join(outputs)
        raise DataError(f"{type(encoder).__name__} gave {found}, but `gives` is {encoder.gives}.")
    outputs = {
        key: (value.float() if value.is_floating_point() else value.long()).contiguous()
        for key, value in outputs.items()
    }
    if "text_mask" in outputs and "text_embeds" in outputs:
        outputs["text_embeds"] = outputs["text_embeds"].where(
            outputs["text_mask"][..., None] > 0, 0
        )
    return outputs


def weights_digest(model: torch.nn.Module, *settings: object) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for _, value in sorted(model.state_dict().items()):
        digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


@contextmanager
def computing_in(dtype: torch.dtype, model: Any) -> Iterator[None]:
    """Whatever the Trainer's precision and torch's TF32 settings. Float32 weights are autocast."""
    is_cast = dtype != torch.float32 and model.dtype == torch.float32
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(model.device.type, dtype if is_cast else None, is_cast))
        if dtype == torch.float32:
            stack.enter_context(true_float32())
        yield


def _state_of(encoder: object) -> object:
    if isinstance(encoder, torch.nn.Module):  # its weights, and none of torch's own attributes
        theirs = vars(torch.nn.Module())
        own = {name: value for name, value in vars(encoder).items() if name not in theirs}
        return weights_digest(encoder), _plain(own)
    return _plain(vars(encoder))


def _plain(value: Any) -> object:
    """Of an object that is none of these, only the type counts."""
    if isinstance(value, torch.nn.Module):
        return weights_digest(value)
    if isinstance(value, Mapping):
        return [(str(key), _plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(_plain, value))
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    if isinstance(value, str | int | float | os.PathLike | torch.dtype | None):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__qualname__


def _modules(encoder: object) -> list[torch.nn.Module]:
    if isinstance(encoder, torch.nn.Module):
        return list(encoder.children())
    return [value for value in vars(encoder).values() if isinstance(value, torch.nn.Module)]
