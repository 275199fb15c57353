"""The one formula from bytes to [-1, 1], so that every path gives the same floats."""

import torch


def normalize(images: torch.Tensor) -> torch.Tensor:
    """uint8 to contiguous float32 in [-1, 1]."""
    return images.to(torch.float32, memory_format=torch.contiguous_format).div_(127.5).sub_(1)


def to_bytes(images: torch.Tensor) -> torch.Tensor:
    """The inverse. It is exact even after a cast to bfloat16, which errs by a quarter level."""
    return images.float().add(1).mul_(127.5).round_().clamp_(0, 255).to(torch.uint8)
