"""Bucket sets, and the bucket that each image belongs in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from datamodules.errors import DataError, nearest, require

Size = tuple[int, int]  # (height, width)
BucketSpec = int | str | dict[str, float] | Sequence[Any]

_MAR_256 = (
    *((176, 352), (176, 336), (192, 336), (192, 320), (208, 304), (208, 288), (224, 288)),
    *((224, 272), (240, 272), (240, 256), (256, 256), (256, 240), (272, 240), (272, 224)),
    *((288, 224), (288, 208), (304, 208), (320, 192), (336, 192), (352, 176)),
)
_PRESETS = {f"mar_{256 * n}": [(h * n, w * n) for h, w in _MAR_256] for n in (1, 2, 4)}
_GENERATED = {"base": 256, "count": 9, "min_ratio": 0.5, "max_ratio": 2.0, "multiple": 16}


@dataclass(frozen=True)
class Buckets:
    """One or more sets of sizes. Ids run through the sets, largest set first, tall to wide."""

    sets: tuple[tuple[Size, ...], ...]

    @classmethod
    def parse(cls, spec: BucketSpec) -> "Buckets":
        one_set = not _is_list(spec) or all(map(_is_size, spec))  # type: ignore[arg-type]
        if _is_size(spec):
            raise DataError(
                f"buckets={spec!r} could be one size or two square ones. Write [{list(spec)}] for "  # type: ignore
                "one size, or a list of sets such as [[[256, 256]], [[512, 512]]]."
            )
        sets = [_parse_set(each) for each in ([spec] if one_set else spec)]  # type: ignore
        sets = [tier for sizes in sets for tier in _without_equal_shapes(sizes)]
        sets.sort(key=lambda sizes: -sum(h * w for h, w in sizes) / len(sizes))
        return cls(tuple(tuple(sorted(sizes, key=lambda s: s[1] / s[0])) for sizes in sets))

    @cached_property
    def sizes(self) -> list[Size]:
        return [size for sizes in self.sets for size in sizes]

    @property
    def ranges(self) -> list[range]:
        """The ids in each set."""
        stops = np.cumsum([len(sizes) for sizes in self.sets]).tolist()
        return [
            range(stop - len(sizes), stop) for sizes, stop in zip(self.sets, stops, strict=True)
        ]

    def moved_into(self, bucket_set: range) -> np.ndarray:
        """For every bucket, the one of nearest shape in that set."""
        return self.nearest(np.array(self.sizes), bucket_set).astype(np.uint16)

    def assign(self, image_sizes: np.ndarray) -> np.ndarray:
        """Each image's bucket: the nearest shape in the largest set that needs no upscaling."""
        result = np.empty(len(image_sizes), np.uint16)
        limits = np.array(self.sizes)
        for start in range(0, len(result), 1 << 16):
            images = image_sizes[start : start + (1 << 16)]
            *larger, smallest = self.ranges
            chosen = self.nearest(images, smallest)
            for ids in reversed(larger):
                candidate = self.nearest(images, ids)
                chosen = np.where((images >= limits[candidate]).all(1), candidate, chosen)
            result[start : start + len(images)] = chosen
        return result

    def nearest(self, image_sizes: np.ndarray, ids: range) -> np.ndarray:
        """The bucket among `ids` that is nearest by log aspect ratio. Unknown sizes are square."""
        ratios = np.array([w / h for h, w in self.sizes[ids.start : ids.stop]])
        # Products and quotients round alike on every machine; logarithms do not.
        borders = np.sqrt(ratios[:-1] * ratios[1:])
        known = np.maximum(image_sizes, 1)
        return ids.start + np.searchsorted(borders, known[:, 1] / known[:, 0])


def _parse_set(spec: Any) -> list[Size]:
    if isinstance(spec, str):
        if spec not in _PRESETS:
            hint = nearest(spec, _PRESETS) or ", ".join(_PRESETS)
            raise DataError(f'There is no bucket preset "{spec}". Try {hint}, or [[H, W], ...].')
        return _PRESETS[spec]
    if isinstance(spec, Mapping):
        return _generate(spec)
    sizes = [(spec, spec)] if _is_whole(spec) else spec
    require(
        _is_list(sizes) and len(sizes) > 0 and all(_is_size(s) and min(s) > 0 for s in sizes),
        "buckets",
        spec,
        "a preset's name, a square size, a list of (height, width), a dict with "
        f"{', '.join(_GENERATED)}, or a list of those",
    )
    return [(int(h), int(w)) for h, w in sizes]


def _generate(spec: Mapping[str, float]) -> list[Size]:
    for name in spec:
        require(name in _GENERATED, "Each key of buckets", name, f"one of {', '.join(_GENERATED)}")
    base, count, low, high, multiple = values = list({**_GENERATED, **spec}.values())
    sound = all(isinstance(value, int | float) and value > 0 for value in values)
    require(
        sound
        and all(value % 1 == 0 for value in (base, count, multiple))
        and low <= high
        and base * math.sqrt(min(low, 1 / high)) >= multiple,
        "buckets",
        dict(spec),
        "positive, whole but for the ratios, with min_ratio <= max_ratio and sides >= multiple",
    )

    def side(length: float) -> int:
        return int(length // multiple * multiple)

    roots = np.sqrt(np.linspace(low, high, int(count)))
    return [(int(base), int(base)), *((side(base / root), side(base * root)) for root in roots)]


def _without_equal_shapes(sizes: list[Size]) -> list[list[Size]]:
    """Two sizes of one shape, as in [(64, 64), (128, 128)], are two resolutions: two sets."""
    by_shape: dict[float, list[Size]] = {}
    for size in sorted(set(sizes), reverse=True):
        by_shape.setdefault(size[1] / size[0], []).append(size)
    depth = max(map(len, by_shape.values()))
    return [[own[min(n, len(own) - 1)] for own in by_shape.values()] for n in range(depth)]


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _is_size(value: Any) -> bool:
    return _is_list(value) and len(value) == 2 and all(map(_is_whole, value))
