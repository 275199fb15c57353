"""The latent noise of `plan/draws.py`, number for number, made on a batch's own device."""

from functools import cache

import torch

from datamodules.plan.draws import FACTORS, GOLDEN, quantiles


def normal_noise(key: int, records: torch.Tensor, count: int) -> torch.Tensor:
    """`count` numbers for each record. It reads nothing back, so the host does not wait."""
    counters = torch.arange(-(-count // 4), device=records.device)
    words = _bits(_bits(_signed(key), records)[:, None], counters)
    levels = words.view(torch.int16)[:, :count].long() & 0xFFFF
    return _quantiles(records.device)[levels]


def _bits(key: int | torch.Tensor, records: torch.Tensor) -> torch.Tensor:
    """In int64, whose products wrap as unsigned ones do."""
    x = records.long() * _signed(int(GOLDEN)) + key
    for shift, factor in zip((30, 27), FACTORS, strict=True):
        x = (x ^ _shifted(x, shift)) * _signed(int(factor))
    return x ^ _shifted(x, 31)


def _shifted(x: torch.Tensor, places: int) -> torch.Tensor:
    """Right, without the copies of the sign."""
    return (x >> places) & ((1 << (64 - places)) - 1)


def _signed(number: int) -> int:
    return number - (1 << 64) * (number >= 1 << 63)


@cache
@torch.inference_mode(False)
def _quantiles(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(quantiles()).to(device)
