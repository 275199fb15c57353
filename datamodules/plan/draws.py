"""Random numbers as a hash of (seed, epoch, purpose, record).

No draw depends on the worker, the rank or an earlier draw. numpy's generators are not used for
orders: they may change between releases, and checkpoints depend on these.
"""

import hashlib

import numpy as np


def key_of(*parts: object) -> int:
    """A 64-bit key for a tuple of integers and names."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little")


def bits(key: int, records: np.ndarray) -> np.ndarray:
    """64 random bits for each record (SplitMix64, with the record as its counter)."""
    x = records.astype(np.uint64)
    x *= np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    x ^= x >> np.uint64(31)
    return x


def uniform(key: int, records: np.ndarray) -> np.ndarray:
    """A float in [0, 1) for each record."""
    return (bits(key, records) >> np.uint64(11)) * 2.0**-53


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
