"""Buckets for data that has no random access."""

from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, cast

import numpy as np
import torch

from datamodules.errors import DataError, require
from datamodules.imaging.decode import Decoded, Decoding, decode
from datamodules.imaging.geometry import View
from datamodules.io.limits import Limits
from datamodules.load.batch import Batch
from datamodules.load.readers.images import fitted
from datamodules.plan.buckets import Buckets, BucketSpec
from datamodules.sources.layouts.dataset import as_picture


def bucket_stream(
    items: Iterable[tuple[Any, str | int]], batch_size: int, *, buckets: BucketSpec = "mar_256"
) -> Iterator[Batch]:
    """Batches (image, text or label) pairs by bucket as they arrive, each exactly once.

    An image is encoded bytes, a Pillow image or a uint8 array. Fewer than `batch_size` resized
    images wait in each bucket, and at the end they come out as shorter batches. There is no
    shuffling, sharding, equal step count or resume: those need a plan.
    """
    require(batch_size > 0, "batch_size", batch_size, "above 0")
    choices = Buckets.parse(buckets)
    waiting: dict[tuple[int, int], list[dict[str, Any]]] = {}
    for index, (image, text) in enumerate(items):
        try:
            pixels = decode(as_picture(image), Limits(), Decoding(to_srgb=True))
        except DataError as error:
            raise DataError(f"Item {index} of the stream: {error}") from error
        size = choices.sizes[choices.assign(np.array([pixels.shape[:2]]))[0]]
        row: dict[str, Any] = fitted(Decoded.whole(pixels), size, View())
        row["images"] = row["images"].transpose(1, 2, 0).copy()  # without the uncropped image
        is_label = isinstance(text, Integral | torch.Tensor)
        row |= {"labels": int(text)} if is_label else {"prompts": text}
        waiting.setdefault(size, []).append(row | {"indices": index})
        if len(waiting[size]) == batch_size:
            yield _collate(waiting.pop(size))
    yield from map(_collate, waiting.values())


def _collate(rows: list[dict[str, Any]]) -> Batch:
    batch: dict[str, Any] = {key: [row[key] for row in rows] for key in rows[0]}
    for key in batch.keys() - {"prompts"}:
        batch[key] = torch.from_numpy(np.array(batch[key]))
    return cast(Batch, batch | {"images": batch["images"].permute(0, 3, 1, 2)})
