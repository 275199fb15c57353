"""Gives a training split the way of dealing that its options ask for."""

from dataclasses import fields

import numpy as np

from datamodules.io.cache.arrays import kept, state_of_arrays
from datamodules.plan.dealing import BucketedRecords, Records
from datamodules.plan.released import UnpaddedRecords
from datamodules.plan.short_steps import CropLimitedRecords, extreme_shapes
from datamodules.sources.source import Source

MAX_CROP = 0.25


def crop_limited(
    records: Records, source: Source, max_crop: float | None, as_released: bool
) -> Records:
    if max_crop is None or not isinstance(records, BucketedRecords):
        return records
    if len(records.sizes) == 1 and not as_released:
        return records
    sizes = source.sizes() if len(records.sizes) > 1 else None
    sizes = np.broadcast_to(np.int32(0), (len(source), 2)) if sizes is None else sizes
    state = state_of_arrays(records.indices, records.bucket_of, sizes)
    extremes = kept("extremes", state, records.buckets, lambda: extreme_shapes(records, sizes))
    values = {field.name: getattr(records, field.name) for field in fields(records)}
    kind = UnpaddedRecords if as_released else CropLimitedRecords
    return kind(**values, max_crop=float(max_crop), extremes=np.array(extremes))
