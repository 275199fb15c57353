"""Tiny networks that take any image size and any kind of text."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from datamodules.load.batch import missing_key

_TEXT_WIDTH, _TEXT_IDS = 64, 4096


def sinusoids(values: Tensor, width: int) -> Tensor:
    frequencies = torch.exp(torch.linspace(0, -math.log(1000), width // 2, device=values.device))
    angles = values.float()[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1)


class TextEncoder(nn.Module):
    """One vector for each prompt, from `text_embeds`, else `input_ids`, else the prompt's bytes.

    Each goes through a fixed random projection first, so the weights fit any tokenizer or encoder.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.phrases = nn.Conv1d(_TEXT_WIDTH, width, 5, padding=2)
        self.out = nn.Linear(width, width)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        weight = self.out.weight
        mask = batch.get("attention_mask")
        if "text_embeds" in batch:
            if mask is not None and mask.shape != batch["text_embeds"].shape[:2]:
                mask = None  # it is of the data's own tokenizer
            embeds = batch["text_embeds"].float()
            features = embeds @ _random_table(embeds.shape[-1], weight.device)
            features = features / features.square().mean(-1, keepdim=True).add(1).sqrt()
        elif "input_ids" in batch or "prompts" in batch:
            ids = batch.get("input_ids")
            if ids is None:
                rows = [list(prompt.encode()[:77].ljust(77, b"\0")) for prompt in batch["prompts"]]
                ids = torch.tensor(rows, device=weight.device)
                mask = ids > 0
            features = _random_table(_TEXT_IDS, weight.device)[ids % _TEXT_IDS]
        else:
            raise missing_key(batch, "The text encoder", "text_embeds", "input_ids", "prompts")
        if mask is not None:
            features = features * mask[..., None]
        return self.out(self.phrases(features.mT.to(weight.dtype)).amax(-1))


@lru_cache
@torch.inference_mode(False)
def _random_table(rows: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(rows)
    return torch.randn(rows, _TEXT_WIDTH, generator=generator, dtype=torch.float32).to(device)


class _Block(nn.Module):
    def __init__(self, width: int, condition: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.modulation = nn.Linear(condition, 2 * width)
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.modulation(condition)[..., None, None].chunk(2, 1)
        return x + self.second(F.silu(self.first(self.norm(x)) * (1 + scale) + shift))


class Denoiser(nn.Module):
    """A two-level U-Net that predicts a flow's velocity."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.text = TextEncoder(2 * width)
        self.time = nn.Linear(64, 2 * width)
        self.stem = nn.Conv2d(4 * channels + 2, width, 3, padding=1)
        self.down = nn.Conv2d(width, width, 2, stride=2)
        self.blocks = nn.ModuleList(_Block(width, 2 * width) for _ in range(5))
        self.head = nn.Conv2d(width, 4 * channels, 3, padding=1)
        nn.init.zeros_(self.head.weight)

    def forward(self, x: Tensor, time: Tensor, batch: dict[str, Any]) -> Tensor:
        height, width = x.shape[2:]
        condition = F.silu(self.time(sinusoids(100 * time, 64).to(x.dtype)) + self.text(batch))
        h = F.pixel_unshuffle(F.pad(x, (0, -width % 4, 0, -height % 4)), 2)
        sides = (torch.linspace(-1, 1, n, device=x.device, dtype=x.dtype) for n in h.shape[2:])
        places = torch.stack(torch.meshgrid(*sides, indexing="ij")).expand(len(h), -1, -1, -1)
        first, *middle, last = self.blocks
        skip = first(self.stem(torch.cat([h, places], 1)), condition)
        h = self.down(skip)
        for block in middle:
            h = block(h, condition)
        h = last(skip + F.interpolate(h, scale_factor=2), condition)
        return F.pixel_shuffle(self.head(h), 2)[..., :height, :width]
