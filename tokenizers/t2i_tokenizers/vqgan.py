"""A frozen VQGAN: images to tokens and back."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from torch import nn

from t2i_tokenizers.checkpoints import read_checkpoint
from t2i_tokenizers.codec import Codec
from t2i_tokenizers.errors import DataError, gist
from t2i_tokenizers.float32 import true_float32
from t2i_tokenizers.pixels import normalize

Precision = Literal["32", "bf16", "16"]
DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


class VQGAN(nn.Module):
    """Get one from `VQGAN.load`, and move it with `.to(device)`."""

    def __init__(self, codec: Codec) -> None:
        super().__init__()
        self.codec = codec
        self.requires_grad_(False).eval()
        # None chooses by device. The CPU's convolutions are faster with it; CUDA's GroupNorm has
        # no such kernel, and would copy each activation there and back.
        self.channels_last: bool | None = None
        self._weights_layout = torch.contiguous_format

    @classmethod
    def load(
        cls,
        checkpoint: str | os.PathLike[str],
        config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    ) -> "VQGAN":
        """Load a taming, ldm or LlamaGen checkpoint, or diffusers' `VQModel`, Janus or Emu3.

        Args:
            checkpoint: The weights, a folder that holds them, or a hub name.
            config: A YAML file or its content. By default, the YAML beside the checkpoint.
        """
        path = Path(checkpoint).expanduser()
        if _is_pretrained(path):
            from t2i_tokenizers.diffusers_codec import DiffusersCodec
            from t2i_tokenizers.pretrained import fetch_json

            if "model_type" in (own := fetch_json(str(path), "config.json")):  # of transformers
                from t2i_tokenizers.multimodal import load_multimodal

                return cls(load_multimodal(str(path), own))
            return cls(DiffusersCodec(str(path), _read_config(config or {})))
        from t2i_tokenizers.llamagen import llamagen_weights, load_llamagen
        from t2i_tokenizers.taming_loader import find_config, load_taming

        if path.is_dir():
            found = [*path.glob("*.ckpt"), *path.glob("checkpoints/*.ckpt")] or list(
                path.glob("*.pt")
            )
            path = found[0] if len(found) == 1 else path
        if not path.is_file():
            raise DataError(
                f"{path}: no VQGAN checkpoint there. Give the path of one .ckpt or .pt file."
            )
        if config is None and (weights := llamagen_weights(read_checkpoint(path))):
            return cls(load_llamagen(weights, str(path)))
        config = find_config(path) if config is None else config
        name = "the given config" if isinstance(config, Mapping) else str(config)
        return cls(load_taming(path, _read_config(config), name))

    @property
    def vocab_size(self) -> int:
        return len(self.codec.codebook)

    @property
    def downsample(self) -> int:
        """Pixels per token along each side."""
        return self.codec.downsample

    def train(self, mode: bool = True) -> "VQGAN":
        """Stays in eval mode, so that dropout cannot wake when a parent module trains."""
        return super().train(False)

    @torch.no_grad()
    def encode(
        self, images: torch.Tensor, *, precision: Precision = "32", unit_range: bool = False
    ) -> torch.Tensor:
        """uint8, or float in [-1, 1], (B,3,H,W) to int64 (B,H/downsample,W/downsample).

        With `unit_range`, floats are in [0, 1] instead, as `decode` gives them.
        `precision` is the encoder's alone. Any outer autocast or TF32 setting is ignored, and the
        codebook is searched in float32.
        """
        step, shape = self.downsample, tuple(images.shape)
        if len(shape) != 4 or shape[1] != 3 or shape[2] % step or shape[3] % step:
            raise DataError(
                f"This VQGAN takes (B,3,H,W) with H and W multiples of {step}; got {shape}."
            )
        if images.dtype != torch.uint8 and not images.is_floating_point():
            raise DataError(f"Images must be uint8, or float in [-1, 1]; got {images.dtype}.")
        if precision not in DTYPES:
            raise DataError(f"precision must be one of {tuple(DTYPES)}; got {precision!r}.")
        codebook = self.codec.codebook
        images = images.to(codebook.device)
        if images.dtype == torch.uint8:
            pixels = normalize(images)
        else:
            pixels = images.to(codebook.dtype) * 2 - 1 if unit_range else images
        pixels = pixels.to(codebook.dtype).contiguous(memory_format=self._lay_out())
        device, reduced = codebook.device.type, precision != "32"
        with true_float32(), torch.autocast(device, enabled=False):
            with torch.autocast(device, DTYPES[precision] if reduced else None, enabled=reduced):
                features = self.codec.features(pixels)
            return self.codec.tokens(features)

    @torch.no_grad()
    def decode(self, tokens: torch.Tensor, grid: tuple[int, int] | None = None) -> torch.Tensor:
        """Tokens (B,h,w), or (B,h*w) with `grid=(h, w)`, to float (B,3,H,W) in [0, 1]."""
        if tokens.ndim == 2 and grid is not None and tokens.shape[1] == grid[0] * grid[1]:
            tokens = tokens.reshape(len(tokens), *grid)
        if tokens.ndim != 3 or (grid is not None and tokens.shape[1:] != tuple(grid)):
            raise DataError(
                f"Tokens must be (B,h,w), or (B,h*w) with grid=(h, w); got {tuple(tokens.shape)} "
                f"with grid={grid}."
            )
        codebook = self.codec.codebook
        tokens = tokens.to(codebook.device, torch.int64)
        if ((tokens < 0) | (tokens >= self.vocab_size)).any():
            raise DataError(
                f"Tokens run from {int(tokens.min())} to {int(tokens.max())}, but this VQGAN has "
                f"codes 0 to {self.vocab_size - 1}. Decode with the VQGAN that made them."
            )
        codes = codebook[tokens].permute(0, 3, 1, 2).contiguous(memory_format=self._lay_out())
        with torch.autocast(codebook.device.type, enabled=False):
            pixels = self.codec.pixels(codes)
        return pixels.clamp(-1, 1).add(1).div(2).contiguous()

    @torch.inference_mode(False)
    def _lay_out(self) -> torch.memory_format:
        """Brings the weights into the layout that is to be used, and gives it."""
        is_on_cpu = next(self.parameters()).device.type == "cpu"
        channels_last = is_on_cpu if self.channels_last is None else self.channels_last
        layout = torch.channels_last if channels_last else torch.contiguous_format
        if layout != self._weights_layout:
            for module in self.modules():
                if isinstance(module, nn.Conv2d):
                    module.to(memory_format=layout)
            self._weights_layout = layout
        return layout


def _is_pretrained(path: Path) -> bool:
    if path.exists():
        return (path / "config.json").is_file() or (path / "model_index.json").is_file()
    is_hub_name = re.fullmatch(r"[\w-]+/[\w.-]+", path.as_posix()) and not path.parent.exists()
    return bool(is_hub_name) and path.suffix not in (".ckpt", ".pt", ".pth", ".safetensors")


def _read_config(config: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    try:
        content = yaml.safe_load(Path(config).expanduser().read_bytes())
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{config}: cannot read this VQGAN config ({gist(error)}).") from error
    if not isinstance(content, dict):
        raise DataError(f"{config}: not a VQGAN config. Pass the YAML that came with the weights.")
    return content
