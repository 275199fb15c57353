"""Arrays as the plain text that a state holds."""

import base64
import zlib
from typing import Any

import numpy as np


def as_text(array: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(array.tobytes(), 1)).decode()


def from_text(text: str, dtype: Any) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)


def counts_as_text(counts: np.ndarray) -> dict[str, Any]:
    """A bit for each record, and more only where some came twice."""
    planes = range(int(counts.max(initial=0)).bit_length())
    return {"length": len(counts), "bits": [as_text(np.packbits(counts >> n & 1)) for n in planes]}


def counts_from_text(saved: dict[str, Any]) -> np.ndarray:
    counts = np.zeros(saved["length"], np.min_scalar_type(2 ** len(saved["bits"]) - 1))
    for plane, text in enumerate(saved["bits"]):
        counts |= (
            np.unpackbits(from_text(text, np.uint8), count=len(counts)).astype(counts.dtype)
            << plane
        )
    return counts
