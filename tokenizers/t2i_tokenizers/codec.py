"""What `VQGAN` needs from a network, whichever library's weights it holds."""

from abc import ABC, abstractmethod

import torch
from torch import nn

_DISTANCES_AT_ONCE = 2**22


class Codec(nn.Module, ABC):
    """An encoder, a codebook and a decoder, on pixels in [-1, 1]."""

    downsample: int

    @property
    @abstractmethod
    def codebook(self) -> torch.Tensor:
        """(codes, channels)."""

    @abstractmethod
    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        """(B,3,H,W) to (B,channels,h,w), not yet quantised."""

    @abstractmethod
    def pixels(self, codes: torch.Tensor) -> torch.Tensor:
        """Codebook rows, laid out (B,channels,h,w), to (B,3,H,W)."""

    def scorer(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight and bias of the linear map whose largest output names a feature's code."""
        # |z - e|² = |z|² - 2 (z·e - |e|²/2), and |z|² is the same for every code.
        return self.codebook, self.codebook.square().sum(1) / -2

    def tokens(self, features: torch.Tensor) -> torch.Tensor:
        """(B,channels,h,w) to int64 (B,h,w), in chunks: a full table of scores can take GBs."""
        weight, bias = self.scorer()
        rows = features.permute(0, 2, 3, 1).flatten(0, 2).to(weight.dtype)
        chunks = rows.split(max(1, _DISTANCES_AT_ONCE // len(weight)))
        tokens = torch.cat(
            [nn.functional.linear(chunk, weight, bias).argmax(1) for chunk in chunks]
        )
        return tokens.view(len(features), *features.shape[2:])
