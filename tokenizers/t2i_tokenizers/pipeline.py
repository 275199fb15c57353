"""Encodes images and prompts as a diffusers pipeline's denoiser expects them."""

import os
from functools import cached_property
from typing import Any

import torch

from t2i_tokenizers.encoder import Encoder, Inputs, run_encoder
from t2i_tokenizers.errors import DataError, require, why_not_loaded
from t2i_tokenizers.families import FAMILIES, check_references, known_class
from t2i_tokenizers.latents import LatentScaling
from t2i_tokenizers.pipeline_text import PipelineText
from t2i_tokenizers.pixels import normalize
from t2i_tokenizers.pretrained import PIPELINE_INDEX, fetch_json
from t2i_tokenizers.vae import VAEEncoder
from t2i_tokenizers.vqgan import DTYPES


class PipelineEncoder(Encoder):
    """Gives `latents`, `text_embeds` and, where the family has them, `pooled_embeds`, `text_mask`.

    The denoiser is never loaded, and the VAE and the text encoders only when they are first needed.

    Args:
        pipeline: A hub name, a folder, or a loaded pipeline, whose encoders are then frozen.
        images: Whether it encodes images.
        text: Whether it encodes prompts.
        max_length: Tokens in a prompt. By default, as many as the pipeline samples with.
        precision: That the weights are loaded in: 32, bf16 or 16. A loaded pipeline keeps its own.
    """

    def __init__(
        self,
        pipeline: Any,
        images: bool = True,
        text: bool = True,
        max_length: int | None = None,
        *,
        precision: str | int = "32",
    ) -> None:
        require(str(precision) in DTYPES, "precision", precision, f"one of {', '.join(DTYPES)}")
        require(max_length is None or max_length > 0, "max_length", max_length, "None, or above 0")
        require(images or text, "One of images and text", False, "True")
        if isinstance(pipeline, str | os.PathLike):
            self.name, self._loaded = os.path.expanduser(pipeline), None
            index = _index_of(self.name)
            class_name = known_class(self.name, [str(index.get("_class_name"))])
        else:
            self.name = getattr(pipeline, "name_or_path", None) or "The pipeline"
            self._loaded = pipeline
            class_name = known_class(self.name, (each.__name__ for each in type(pipeline).__mro__))
            index = dict(pipeline.config)
        self._class_name, self._precision = class_name, str(precision)
        self._parts: list[Encoder] = [self._vae] if images else []
        if text:
            dtype = DTYPES[self._precision]
            self._parts.append(
                PipelineText(self.name, class_name, index, self._loaded, dtype, max_length)
            )
        self.takes = tuple(key for part in self._parts for key in part.takes)
        given = (key for part in self._parts for key in part.gives)
        self.gives = tuple(dict.fromkeys([*["latents"] * images, *given]))

    @property
    def parts(self) -> list[Encoder]:
        return self._parts

    @property
    def stride(self) -> int:
        return max(part.stride for part in self._parts)

    @property
    def latent_scaling(self) -> LatentScaling:
        return self._vae.latent_scaling

    @property
    def signature(self) -> list[object]:
        return [part.signature for part in self._parts]

    def to(self, device: torch.device | str) -> "PipelineEncoder":
        for part in self._parts:
            part.to(torch.device(device))
        return self

    def encode(self, batch: Inputs, generator: torch.Generator | None = None) -> dict[str, Any]:
        """Of "images" and the list "references" (uint8, or in [-1, 1]), and of "prompts".

        Where latents are a sample, `generator` draws it. In a run, the record and the epoch do.
        """
        batch, outputs = dict(batch), dict[str, Any]()
        if "images" in batch:
            batch["images"] = _as_floats(batch["images"])
        if "references" in batch:
            batch["references"] = references = list(map(_as_floats, batch["references"]))
            self.check_references(len(references), len(references))
            if "latents" in self.gives:
                outputs["reference_latents"] = list(map(self._mean_latents, references))
        for part in self._parts:
            outputs |= run_encoder(part, batch) if part.takes[0] in batch else {}
        if (moments := outputs.get("latent_moments")) is not None:
            device = generator.device if generator else moments.device
            noise = torch.randn(moments.chunk(2, 1)[0].shape, generator=generator, device=device)
            outputs["latents"] = self.latent_scaling.sample(moments, noise.to(moments))
        return outputs

    def check_references(self, fewest: int, most: int) -> None:
        check_references(self._class_name, fewest, most)

    def _mean_latents(self, images: torch.Tensor) -> torch.Tensor:
        outputs = run_encoder(self._vae, {"images": images})
        if "latents" in outputs:
            return outputs["latents"]
        return self.latent_scaling.sample(outputs["latent_moments"], 0.0)

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        """`latents` to float (B,3,H,W) in [0, 1]."""
        self._vae.to(latents.device)
        return self._vae.decode(self.latent_scaling.undo(latents.float()))

    @cached_property
    def _vae(self) -> VAEEncoder:
        vae = f"{self.name}/vae" if self._loaded is None else self._loaded.vae
        if vae is None:
            raise DataError(f"{self.name} has no VAE. Give it one, or pass images=False.")
        options = {"takes_mean": FAMILIES[self._class_name].takes_mean, "mean_of_reference": True}
        encoder = VAEEncoder(vae, self._precision, **options)  # type: ignore[arg-type]
        encoder.family = self._class_name
        return encoder


def _as_floats(images: torch.Tensor) -> torch.Tensor:
    return normalize(images) if images.dtype == torch.uint8 else images


def _index_of(name: str) -> dict[str, Any]:
    if index := fetch_json(name, PIPELINE_INDEX):
        return index
    cause = why_not_loaded(name, OSError(f"found no {PIPELINE_INDEX} there, or no such model"))
    raise DataError(
        f'Cannot load the pipeline "{name}": {cause}. Give a hub name, or a folder written by '
        "save_pretrained. For a gated model, log in with `hf auth login`."
    )
