"""Samples latents from a VAE's moments."""

import numpy as np

from datamodules.load.readers import LatentScaling
from datamodules.plan.draws import multiply_by_noise


def sample_latents(
    moments: np.ndarray, key: int, indices: np.ndarray, scaling: LatentScaling, out: np.ndarray
) -> None:
    """(mean + std * noise - shift) * scale, with each record's own noise."""
    channels = out.shape[1]
    mean, log_variance = moments[:, :channels], moments[:, channels:]
    # In numpy, which stays on this thread: torch would spread each step over all cores.
    log_variance.clip(-30, 20, out=out)
    out *= 0.5
    np.exp(out, out=out)
    multiply_by_noise(out.reshape(len(out), -1), key, indices)
    out += mean - scaling.shift if scaling.shift else mean
    out *= scaling.scale
