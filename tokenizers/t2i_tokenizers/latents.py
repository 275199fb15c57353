"""From a VAE's own values to the latents that a denoiser is trained on, and back."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch.nn import functional as F

ByChannel = float | tuple[float, ...]


class LatentScaling(NamedTuple):
    """latents = (z - shift) * scale, after `fold` x `fold` places of z are put into channels."""

    scale: ByChannel = 1.0
    shift: ByChannel = 0.0
    fold: int = 1
    mean_of_reference: bool = False  # a reference image's z is its mean, as edit pipelines have it

    def apply(self, folded: torch.Tensor) -> torch.Tensor:
        scale, shift = (by_channel(each, folded.device) for each in (self.scale, self.shift))
        return (folded - shift) * scale

    def undo(self, latents: torch.Tensor) -> torch.Tensor:
        scale, shift = (by_channel(each, latents.device) for each in (self.scale, self.shift))
        return F.pixel_shuffle(latents / scale + shift, self.fold)

    def sample(self, moments: torch.Tensor, noise: torch.Tensor | float) -> torch.Tensor:
        mean, log_variance = moments.chunk(2, dim=1)
        return self.apply((log_variance.clamp(-30, 20) * 0.5).exp() * noise + mean)


@lru_cache(maxsize=64)  # a copy to the device at each step would make the host wait
@torch.inference_mode(False)
def by_channel(value: ByChannel, device: torch.device) -> torch.Tensor | float:
    """One number, or (C,1,1)."""
    if not isinstance(value, tuple):
        return value
    return torch.tensor(value, dtype=torch.float32, device=device).view(-1, 1, 1)
