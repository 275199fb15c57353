"""Finds images that show the same, also at another size or quality, in about linear time.

Each image is shrunk to a *miniature*. Random projections give each miniature a key, and similar
ones get keys that begin alike. So after sorting by key, only near neighbours need be compared.
That is repeated with other projections, to catch the pairs that one set of keys happened to part.
"""

import numpy as np

from datamodules.imaging.geometry import resize

_SIDE, _COLOUR_SIDE = 16, 4
MINIATURE = np.dtype(
    [
        ("grey", np.uint8, _SIDE**2),
        ("colour", np.uint8, 3 * _COLOUR_SIDE**2),
        ("log_size", np.float32, 2),
        ("contrast", np.float32),  # the standard deviation of `grey`
    ]
)
_ROUNDS, _NEIGHBOURS, _PIECE = 8, 3, 1 << 15
# The most that two miniatures of one picture may differ by. Levels are of 255.
_COLOUR_LEVELS, _GREY_LEVELS, _SHARE_OF_CONTRAST = 8, 6, 0.12
_GREY_LEVELS_IF_SCALED = 20  # to another size of the same shape, perhaps with no filter
_LOG_RATIO = 0.025  # within which two shapes are the same
_LEAST_CONTRAST = 3.0  # with less, there is nothing to know an image by
_BLANK_LEVELS = 2.0


def miniature_of(pixels: np.ndarray) -> np.ndarray:
    """From uint8 (H,W,3)."""
    small = resize(np.ascontiguousarray(pixels), (_SIDE, _SIDE)).astype(np.float32)
    grey = small @ np.array([0.299, 0.587, 0.114], np.float32)
    block = _SIDE // _COLOUR_SIDE
    colour = small.reshape(_COLOUR_SIDE, block, _COLOUR_SIDE, block, 3).mean((1, 3))
    log_size = np.log(pixels.shape[:2])
    return np.array(
        (np.rint(grey).ravel(), np.rint(colour).ravel(), log_size, grey.std()), MINIATURE
    )


def is_blank(pixels: np.ndarray, miniature: np.ndarray) -> bool:
    """Whether it is all of one colour, but for a trace of noise."""
    if miniature["contrast"] > _BLANK_LEVELS:
        return False
    step = max(1, min(pixels.shape[:2]) // 512)
    return bool(pixels[::step, ::step].std((0, 1)).max() <= _BLANK_LEVELS)


def groups_of(miniatures: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """A number for each image, which those share that have one hash, or that look the same."""
    _, first_of_hash, hash_number = np.unique(hashes, return_index=True, return_inverse=True)
    distinct = first_of_hash[miniatures["contrast"][first_of_hash] >= _LEAST_CONTRAST]
    pairs = [np.stack([np.arange(len(hashes)), first_of_hash[hash_number]])]
    for keys in _keys(miniatures, distinct).T:
        order = distinct[np.argsort(keys, kind="stable")]
        for start in range(0, len(order), _PIECE):
            piece = order[start : start + _PIECE + _NEIGHBOURS]
            own = miniatures[piece]
            for distance in range(1, _NEIGHBOURS + 1):
                at = _alike(own[:-distance], own[distance:])
                pairs.append(np.stack([piece[at], piece[at + distance]]))
    return _connected(len(hashes), np.concatenate(pairs, axis=1))


def _keys(miniatures: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """uint64 (rows, rounds)."""
    planes = np.random.default_rng(0).standard_normal((_SIDE, _SIDE, _ROUNDS * 64), np.float32)
    # Differences between neighbours, since most photos agree in being bright at the top.
    planes = np.diff(planes, axis=0, prepend=0) + np.diff(planes, axis=1, prepend=0)
    planes = (planes - planes.mean((0, 1))).reshape(_SIDE**2, -1).astype(np.float32)
    keys = np.empty((len(rows), _ROUNDS), np.uint64)
    for start in range(0, len(rows), _PIECE):
        grey = miniatures["grey"][rows[start : start + _PIECE]].astype(np.float32)
        keys[start : start + _PIECE] = np.packbits(grey @ planes > 0, axis=1).view(">u8")
    return keys


def _alike(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The places at which the two hold the same picture. The cheap tests come first."""
    contrast = np.minimum(one["contrast"], other["contrast"])
    leeway = _SHARE_OF_CONTRAST * contrast
    at = np.flatnonzero(abs(one["contrast"] - other["contrast"]) <= leeway)
    colours = one["colour"][at].astype(np.int16) - other["colour"][at]
    at = at[abs(colours).max(1) <= _COLOUR_LEVELS]
    down, across = (one["log_size"][at] - other["log_size"][at]).T
    is_scaled = (down != 0) & (abs(down - across) <= _LOG_RATIO)
    levels = np.where(is_scaled, _GREY_LEVELS_IF_SCALED, _GREY_LEVELS)
    greys = one["grey"][at].astype(np.float32) - other["grey"][at]
    return at[(abs(greys).max(1) <= levels) & (greys.std(1) <= leeway[at])]


def _connected(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each item, the lowest that a chain of pairs leads to."""
    lowest = np.arange(count)
    while (apart := lowest[pairs[0]] != lowest[pairs[1]]).any():
        pairs = pairs[:, apart]
        ends = lowest[pairs]
        np.minimum.at(lowest, ends.max(0), ends.min(0))
        while ((further := lowest[lowest]) != lowest).any():
            lowest = further
    return lowest
