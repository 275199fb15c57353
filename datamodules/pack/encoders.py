"""The settings of a pack, and the encoders that they name."""

from dataclasses import dataclass
from typing import Any

import torch
import yaml

from datamodules.errors import DataError, require
from datamodules.load.objects import load_object
from t2i_tokenizers.encoder import Encoder, parts_of
from t2i_tokenizers.pipeline import PipelineEncoder
from t2i_tokenizers.text_encoder import TextEncoder
from t2i_tokenizers.vae import VAEEncoder
from t2i_tokenizers.vqgan import VQGAN, Precision
from t2i_tokenizers.vqgan_encoder import VQGANEncoder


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
    keep_pixels: bool = False
    pipeline: str | None = None
    only: str | None = None  # "images" or "text", of the pipeline
    max_length: int | None = None
    encoder: str | None = None
    # Stores whose recipe lacks this are keyed by float32 weights, which ran under autocast.
    float32_weights: bool = True


def load_encoders(settings: Settings, device: torch.device) -> list[Encoder]:
    """In the order in which their signatures go into an item's key."""
    scale, precision = settings.text_scale, settings.precision
    is_used = scale == 1 or bool(settings.text_encoder)
    require(is_used, "Without --text-encoder, --text-scale", scale, "1")
    encoders: list[Encoder] = []
    if settings.vae:
        encoders.append(
            VAEEncoder(settings.vae, precision, float32_weights=settings.float32_weights)
        )
    if settings.vqgan:
        vqgan = VQGAN.load(settings.vqgan, settings.vqgan_config)
        encoders.append(VQGANEncoder(settings.vqgan, vqgan, precision))
    if settings.text_encoder:
        encoders.append(
            TextEncoder(
                settings.text_encoder, scale, precision, float32_weights=settings.float32_weights
            )
        )
    if settings.pipeline:
        images, text = settings.only != "text", settings.only != "images"
        encoders += PipelineEncoder(
            settings.pipeline, images, text, settings.max_length, precision=precision
        ).parts
    elif settings.only or settings.max_length:
        raise DataError("--only and --max-length are for --pipeline. Name one, or leave them out.")
    if settings.encoder:
        encoders += parts_of(load_object(yaml.safe_load(settings.encoder), "--encoder"))
    given = ["latents" if key == "latent_moments" else key for own in encoders for key in own.gives]
    for key in {key for key in given if given.count(key) > 1}:
        raise DataError(f"Two of the encoders give {key}. Leave one out, or use --only.")
    for encoder in encoders:
        encoder.to(device)
    return encoders


def describe(encoders: list[Encoder], settings: Settings) -> dict[str, dict[str, Any]]:
    """For store.json, by kind."""
    found: dict[str, dict[str, Any]] = {}
    for description in (encoder.describe() for encoder in encoders):
        kind = description.pop("kind")
        if settings.precision != "32" and not settings.float32_weights and kind != "vqgan":
            description["weights"] = f" in {settings.precision}"
        found[kind if kind not in found else f"{kind} {len(found)}"] = description
    return found


def signature(encoders: list[Encoder], settings: Settings) -> str:
    """Changes when anything does that these encoders' stored outputs depend on."""
    signatures = [encoder.signature for encoder in encoders]
    return repr((signatures, settings.precision if encoders else None, settings.dtype))
