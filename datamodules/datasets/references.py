"""The size that each of a record's references gets."""

from dataclasses import replace

import numpy as np

from datamodules.io.cache.arrays import shared
from datamodules.plan.buckets import Buckets
from datamodules.plan.dealing import BucketedRecords
from datamodules.plan.forms import ABSENT, LIKE_TARGET, Forms
from datamodules.sources.images import ImageSource


def forms_of(
    source: ImageSource, records: BucketedRecords, buckets: Buckets | None
) -> Forms | None:
    """`buckets` are `reference_buckets`. Without them, one of its target's shape gets that size."""
    count, chosen = len(source.fields.reference_slots), buckets or records.buckets
    if not count:
        return None
    has_choice = len(chosen.sizes) > 1
    by_record = np.empty((len(source), count), np.int16)
    for number in range(count):
        sizes = source.reference_sizes(number, are_needed=has_choice)
        targets = source.sizes() if has_choice else sizes
        is_like_target = _have_one_shape(sizes, targets) | (sizes[:, 0] == 0) | (targets[:, 0] == 0)
        like_target: np.ndarray | int = LIKE_TARGET
        if buckets:  # the nearest to the part of the target that its bucket keeps
            shapes = np.array(records.sizes)[records.bucket_of]
            scales = (np.maximum(sizes, 1) / shapes).min(1, keepdims=True)
            like_target = buckets.assign(shapes * scales)
        ids = np.where(is_like_target, like_target, chosen.assign(sizes).astype(np.int16))
        by_record[:, number] = np.where(sizes[:, 0] < 0, ABSENT, ids)
    forms = Forms.of(chosen, by_record)
    return replace(forms, form_of=shared(forms.form_of))


def _have_one_shape(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each two sizes, whether they have one aspect ratio but for the rounding of a side."""
    one, other = one.astype(np.int64), other.astype(np.int64)
    gap = np.abs(one[:, 0] * other[:, 1] - one[:, 1] * other[:, 0])
    return gap <= np.maximum(one.sum(1), other.sum(1))
