"""Random numbers as a hash of (seed, epoch, purpose, record).

No draw depends on the worker, the rank or an earlier draw. numpy's and torch's generators are not
used: they may change between releases, and checkpoints depend on these.
"""

import hashlib
from functools import cache
from statistics import NormalDist

import numpy as np


def key_of(*parts: object) -> int:
    """A 64-bit key for a tuple of integers and names."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little")


GOLDEN = np.uint64(0x9E3779B97F4A7C15)
FACTORS = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))
_30, _27, _31 = map(np.uint64, (30, 27, 31))


def bits(key: int | np.ndarray, records: np.ndarray) -> np.ndarray:
    """64 random bits for each record (SplitMix64, with the record as its counter)."""
    x = records.astype(np.uint64) * GOLDEN + np.asarray(key, np.uint64)
    shifted = x >> _30
    x ^= shifted
    x *= FACTORS[0]
    x ^= np.right_shift(x, _27, out=shifted)
    x *= FACTORS[1]
    x ^= np.right_shift(x, _31, out=shifted)
    return x


def uniform(key: int, records: np.ndarray) -> np.ndarray:
    """A float in [0, 1) for each record."""
    return (bits(key, records) >> np.uint64(11)) * 2.0**-53


def multiply_by_noise(rows: np.ndarray, key: int, records: np.ndarray) -> None:
    """Each record's row by its own standard normal noise, which has 65,536 levels."""
    words = bits(bits(key, records)[:, None], np.arange(-(-rows.shape[1] // 4)))
    levels = words.astype("<u8", copy=False).view("<u2")[:, : rows.shape[1]]
    step = max(1, (1 << 16) // rows.shape[1])  # in pieces that stay in the CPU's cache
    for start in range(0, len(rows), step):
        rows[start : start + step] *= quantiles().take(levels[start : start + step], mode="wrap")


@cache
def quantiles() -> np.ndarray:
    middles = (np.arange(1 << 16) + 0.5) / (1 << 16)
    return np.array(list(map(NormalDist().inv_cdf, middles.tolist())), np.float32)


def permutation(key: int, count: int) -> np.ndarray:
    """A shuffle of range(count)."""
    # The position rides in the low bits of a random number: a sort is far faster than an argsort.
    low = np.uint64((1 << count.bit_length()) - 1)
    packed = np.empty(count, np.uint64)
    for start in range(0, count, 1 << 15):  # in pieces that stay in the CPU's cache
        positions = np.arange(start, min(count, start + (1 << 15)), dtype=np.uint64)
        packed[start : start + len(positions)] = bits(key, positions) & ~low | positions
    packed.sort()
    packed &= low
    return packed.view(np.int64)
