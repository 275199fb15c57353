"""Samples latents from a VAE's moments."""

import re

import numpy as np

from datamodules.plan.draws import multiply_by_noise
from datamodules.sources.fields import REFERENCE
from t2i_tokenizers.latents import LatentScaling


def is_sampled(suffix: str, scaling: LatentScaling) -> bool:
    """Whether the image with this suffix gets noise, or is taken at its mean."""
    return not (scaling.mean_of_reference and re.fullmatch(rf"_{REFERENCE}\d*", suffix))


def sample_latents(
    moments: np.ndarray,
    key: int | None,
    indices: np.ndarray,
    scaling: LatentScaling,
    out: np.ndarray,
) -> None:
    """(mean + std * noise - shift) * scale, with each record's own noise. No key means none."""
    channels = out.shape[1]
    mean, log_variance = moments[:, :channels], moments[:, channels:]
    if key is None:
        out[:] = 0
    else:  # in numpy, which stays on this thread: torch would spread each step over all cores
        log_variance.clip(-30, 20, out=out)
        out *= 0.5
        np.exp(out, out=out)
        multiply_by_noise(out.reshape(len(out), -1), key, indices)
    out += mean - _by_channel(scaling.shift) if scaling.shift else mean
    out *= _by_channel(scaling.scale)


def _by_channel(value: float | tuple[float, ...]) -> np.ndarray:
    return np.array(value, np.float32).reshape(-1, 1, 1)
