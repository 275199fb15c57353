"""Samples latents from a VAE's moments."""

import numpy as np
import torch

from datamodules.load.memory import allocate
from datamodules.load.rows import Rows
from datamodules.plan.draws import normal


def sample_latents(
    moments: torch.Tensor, rows: Rows, role: str, scale: float, shift: float
) -> torch.Tensor:
    """(mean + std * noise - shift) * scale, with each record's own noise."""
    mean, log_variance = np.split(moments.numpy(), 2, axis=1)
    latents = allocate(mean.shape, torch.float32)
    values = latents.numpy()
    normal(rows.key("noise" + role), rows.indices, values.reshape(len(values), -1))
    # In numpy, which stays on this thread: torch would spread each step over all cores.
    std = np.clip(log_variance, -30, 20)
    std *= 0.5
    values *= np.exp(std, out=std)
    values += mean - shift if shift else mean
    values *= scale
    return latents
