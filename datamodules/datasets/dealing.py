"""Gives a training split the way of dealing that its options ask for."""

from dataclasses import fields

import numpy as np

from datamodules.io.cache.arrays import kept, state_of_arrays
from datamodules.plan.dealing import BucketedRecords, Records
from datamodules.plan.references import RecordsOfManyForms
from datamodules.plan.released import UnpaddedRecords
from datamodules.plan.short_steps import CropLimitedRecords, extreme_shapes
from datamodules.sources.source import Source

MAX_CROP = 0.25


def for_training(
    records: Records, source: Source, max_crop: float | None, as_released: bool
) -> Records:
    if not isinstance(records, BucketedRecords):
        return records
    values = {field.name: getattr(records, field.name) for field in fields(records)}
    is_limited = max_crop is not None and (as_released or len(records.sizes) > 1)
    has_many_forms = records.forms is not None and len(records.forms.table) > 1
    if is_limited or has_many_forms or records.keeps_all:
        values["extremes"] = _extremes(records, source)
    if max_crop is not None and is_limited:
        values["max_crop"] = float(max_crop)
    if is_limited or records.keeps_all:
        records = (UnpaddedRecords if as_released else CropLimitedRecords)(**values)
    return RecordsOfManyForms(**values, ignoring_forms=records) if has_many_forms else records


def _extremes(records: BucketedRecords, source: Source) -> np.ndarray:
    known = source.sizes() if len(records.sizes) > 1 else None
    sizes = np.zeros((len(source), 2), np.int8) if known is None else known
    state = state_of_arrays(records.indices, records.bucket_of, sizes)
    return np.array(
        kept("extremes", state, records.buckets, lambda: extreme_shapes(records, sizes))
    )
