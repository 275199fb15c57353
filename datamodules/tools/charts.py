"""The numbers behind a report's plots. Their size does not depend on that of the data."""

from typing import NamedTuple

import numpy as np

from datamodules.datasets.split import Split

_BARS, _MOST_BUCKETS, _CELLS = 14, 60, 36


class Bar(NamedTuple):
    label: str
    records: int
    share: float  # of the longest bar
    is_marked: bool = False


class Dot(NamedTuple):
    across: float  # from 0 to 1
    up: float
    weight: float  # from 0 to 1
    label: str


class SizePlot(NamedTuple):
    """Height against width, each on a logarithmic scale."""

    dots: list[Dot]
    buckets: list[Dot]
    ticks: list[tuple[float, int]]  # (place, pixels)


def bucket_bars(split: Split) -> list[Bar]:
    records = split.records
    counts = records.counts
    shown = sorted(np.argsort(-counts, kind="stable")[: min(len(records.sizes), _MOST_BUCKETS)])
    return [
        Bar("{1}×{0}".format(*records.sizes[n]), int(counts[n]), counts[n] / counts.max())
        for n in shown
        if counts[n]
    ]


def length_bars(lengths: np.ndarray, limit: int | None) -> list[Bar]:
    """Bars past the limit are marked. The last bar takes the longest percent."""
    if not len(lengths):
        return []
    low, high = int(lengths.min()), int(np.percentile(lengths, 99, method="higher"))
    step = -(-(high - low + 1) // _BARS)
    low -= (low - (limit + 1 if limit else 0)) % step  # so that a bar begins at the limit
    counts = np.bincount((np.minimum(lengths, high) - low) // step)
    bars = []
    for number, count in enumerate(counts.tolist()):
        first, last = max(0, low + number * step), low + (number + 1) * step - 1
        last = int(lengths.max()) if number == len(counts) - 1 else last
        label = str(first) if first == last else f"{first}–{last}"
        bars.append(Bar(label, count, count / counts.max(), bool(limit and first > limit)))
    return bars


def size_plot(sizes: np.ndarray, buckets: np.ndarray) -> SizePlot | None:
    """Both are (height, width)."""
    if not len(sizes):
        return None
    both = np.log2(np.concatenate([sizes, buckets.reshape(-1, 2)]))
    low, high = int(np.floor(both.min() - 0.1)), int(np.ceil(both.max() + 0.1))
    places = (both - low) / (high - low)
    cells = (places[: len(sizes)] * _CELLS).astype(int) @ [_CELLS, 1]
    _, first, counts = np.unique(cells, return_index=True, return_counts=True)
    dots = [
        Dot(places[at, 1], places[at, 0], count / counts.max(), f"{count:,} of about {w}×{h}")
        for at, count, (h, w) in zip(first, counts, sizes[first], strict=True)
    ]
    marks = zip(places[len(sizes) :][:_MOST_BUCKETS], buckets, strict=False)
    powers = range(low, high + 1, -(-(high - low) // 6))
    return SizePlot(
        dots,
        [Dot(across, up, 1, f"bucket {w}×{h}") for (up, across), (h, w) in marks],
        [((power - low) / (high - low), 2**power) for power in powers if power >= 0],
    )
