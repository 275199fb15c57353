"""The settings of a pack, and the encoders that they name."""

from dataclasses import dataclass
from typing import Any

import torch

from datamodules.errors import require
from t2i_tokenizers.encoder import Encoder
from t2i_tokenizers.image_encoders import VAEEncoder, VQGANEncoder
from t2i_tokenizers.text_encoder import TextEncoder
from t2i_tokenizers.vqgan import VQGAN, Precision


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What decides the stored values, beside the data. Stores hold these names in their recipe."""

    vae: str | None = None
    text_encoder: str | None = None
    text_scale: float = 1.0
    vqgan: str | None = None
    vqgan_config: str | None = None
    precision: Precision = "32"
    dtype: str = "float32"
    preview_prompts: list[str] | None = None
    caption_variants: int | None = None
    pixels_only: list[str] | None = None
    encoded_only: list[str] | None = None


def load_encoders(settings: Settings, device: torch.device) -> list[Encoder]:
    """In the order in which their signatures go into an item's key."""
    scale, precision = settings.text_scale, settings.precision
    is_used = scale == 1 or bool(settings.text_encoder)
    require(is_used, "Without --text-encoder, --text-scale", scale, "1")
    encoders: list[Encoder] = []
    if settings.vae:
        encoders.append(VAEEncoder(settings.vae, precision))
    if settings.vqgan:
        vqgan = VQGAN.load(settings.vqgan, settings.vqgan_config)
        encoders.append(VQGANEncoder(settings.vqgan, vqgan, precision))
    if settings.text_encoder:
        encoders.append(TextEncoder(settings.text_encoder, scale, precision))
    for encoder in encoders:
        encoder.to(device)
    return encoders


def describe(encoders: list[Encoder]) -> dict[str, dict[str, Any]]:
    """For store.json."""
    return {encoder.kind: encoder.describe() for encoder in encoders}


def signature(encoders: list[Encoder], settings: Settings) -> str:
    """Changes when anything does that these encoders' stored outputs depend on."""
    signatures = [encoder.signature for encoder in encoders]
    return repr((signatures, settings.precision if encoders else None, settings.dtype))
