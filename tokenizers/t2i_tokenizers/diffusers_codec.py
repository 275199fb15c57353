"""diffusers' `VQModel`, as used by aMUSEd, Kandinsky and the ldm pipelines."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from t2i_tokenizers.codec import Codec
from t2i_tokenizers.errors import DataError
from t2i_tokenizers.lazy import import_diffusers
from t2i_tokenizers.pretrained import load_pretrained

log = logging.getLogger(__name__)


class DiffusersCodec(Codec):
    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        super().__init__()
        kind = import_diffusers("A VQModel folder").VQModel
        self.model = load_pretrained(kind, name, ("", "vqvae", "movq"))
        self.downsample = 2 ** (len(self.model.config.block_out_channels) - 1)
        span = config.get("pixel_range")
        if span is None and self.model.config.lookup_from_codebook:
            log.warning(
                f"{name} is built like aMUSEd, so it is given pixels in [0, 1]. "
                'If that is wrong, pass config={"pixel_range": [-1, 1]}.'
            )
            span = [0, 1]
        if set(config) - {"pixel_range"} or span not in (None, [0, 1], [-1, 1], (0, 1), (-1, 1)):
            raise DataError(
                f"{name}: the only config for a diffusers model is pixel_range, [0, 1] or [-1, 1]; "
                f"got {dict(config)}."
            )
        self.unit_range = span is not None and span[0] == 0

    @property
    def codebook(self) -> torch.Tensor:
        return self.model.quantize.embedding.weight

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model.encode((pixels + 1) / 2 if self.unit_range else pixels).latents

    def pixels(self, codes: torch.Tensor) -> torch.Tensor:
        condition = codes if self.model.config.norm_type == "spatial" else None
        pixels = self.model.decoder(self.model.post_quant_conv(codes), condition)
        return pixels * 2 - 1 if self.unit_range else pixels

    def extra_repr(self) -> str:
        return f"unit_range={self.unit_range}"
