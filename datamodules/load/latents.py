"""Samples latents from a VAE's moments."""

import numpy as np

from datamodules.load.readers import LatentScaling
from datamodules.plan.draws import normal


def sample_latents(
    moments: np.ndarray, key: int, indices: np.ndarray, scaling: LatentScaling, out: np.ndarray
) -> None:
    """(mean + std * noise - shift) * scale, with each record's own noise."""
    mean, log_variance = np.split(moments, 2, axis=1)
    normal(key, indices, out.reshape(len(out), -1))
    # In numpy, which stays on this thread: torch would spread each step over all cores.
    std = np.clip(log_variance, -30, 20)
    std *= 0.5
    out *= np.exp(std, out=std)
    out += mean - scaling.shift if scaling.shift else mean
    out *= scaling.scale
