"""Encoders of images: a VQGAN to tokens, and a VAE to latent moments."""

from functools import cached_property
from typing import Any

import torch

from t2i_tokenizers.encoder import Tensors, autocast, weights_digest
from t2i_tokenizers.errors import DataError
from t2i_tokenizers.lazy import import_diffusers
from t2i_tokenizers.pixels import normalize, to_bytes
from t2i_tokenizers.pretrained import load_pretrained
from t2i_tokenizers.vqgan import VQGAN, Precision


class VQGANEncoder:
    kind = "vqgan"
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
        return {"name": self.name, "digest": self.signature[0], **sizes}

    def to(self, device: torch.device) -> None:
        self.vqgan.to(device)

    def encode(self, batch: Tensors) -> dict[str, torch.Tensor]:
        images = batch["images"]
        if images.dtype in (torch.bfloat16, torch.float16):  # undo a Trainer's rounding
            images = to_bytes(images)
        return {"image_tokens": self.vqgan.encode(images, precision=self.precision)}

    def decode(self, tokens: torch.Tensor) -> torch.Tensor:
        """To pixels in [0, 1]."""
        return self.vqgan.decode(tokens)


class VAEEncoder:
    """diffusers' `AutoencoderKL`."""

    kind = "vae"
    takes: tuple[str, ...] = ("images",)
    gives: tuple[str, ...] = ("latent_moments",)

    def __init__(self, name: str, precision: Precision = "32") -> None:
        self.name, self.precision = name, precision
        model_class = import_diffusers("A VAE").AutoencoderKL
        self._vae = load_pretrained(model_class, name, ("", "vae"), low_cpu_mem_usage=False)
        self._config = self._vae.config

    @property
    def stride(self) -> int:
        return 2 ** (len(self._config.block_out_channels) - 1)

    @property
    def latent_scaling(self) -> tuple[float, float]:
        """(scale, shift)."""
        return self._config.scaling_factor, self._config.shift_factor or 0.0

    @cached_property
    def signature(self) -> tuple[str, None]:
        return weights_digest(self._vae, self._config.act_fn, self._config.norm_num_groups), None

    def describe(self) -> dict[str, Any]:
        sizes = {"downsample": self.stride, "channels": self._config.latent_channels}
        return {"name": self.name, "digest": self.signature[0], **sizes}

    def to(self, device: torch.device) -> None:
        self._vae.to(device)

    @torch.no_grad()
    def encode(self, batch: Tensors) -> dict[str, torch.Tensor]:
        images = batch["images"].to(self._vae.device)
        pixels = normalize(images) if images.dtype == torch.uint8 else images.float()
        with autocast(pixels.device, self.precision):
            return {"latent_moments": self._vae.encode(pixels).latent_dist.parameters}

    @torch.no_grad()
    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        """Latents with no scale or shift, to pixels in about [0, 1]."""
        if latents.shape[1] != (channels := self._config.latent_channels):
            raise DataError(f"The VAE takes {channels} channels, which these latents lack.")
        return (self._vae.decode(latents).sample + 1) / 2
