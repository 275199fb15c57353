"""An epoch's plan in figures."""

from typing import Any

import numpy as np

from datamodules.plan.dealing import BucketedRecords, Records
from datamodules.plan.rows import indices_of
from datamodules.plan.steps import Plan


def fit(image_sizes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(scale, share of the area cropped away) when each image is scaled to cover its target."""
    scales = targets / image_sizes
    return scales.max(-1), 1 - scales.min(-1) / scales.max(-1)


def summarize(plan: Plan, records: Records, image_sizes: np.ndarray | None) -> dict[str, Any]:
    """Figures for the steps of one source. Without image sizes, crop and upscaling are None."""
    delivered, dealt_to = indices_of(plan.delivered()), plan.by_row(plan.table["bucket"])
    sizes = [list(size) for size in records.sizes] if records.sizes else [None]
    columns = {
        "records": records.bucket_ids(records.indices),
        "batches": plan.table["bucket"],
        "delivered": dealt_to,
        "pooled_in": dealt_to[dealt_to != records.bucket_ids(delivered)],
    }
    counts = {name: np.bincount(ids, minlength=len(sizes)) for name, ids in columns.items()}
    cropped = upscaled = None
    if isinstance(records, BucketedRecords) and image_sizes is not None:
        scales, lost = scales_and_crops(plan, records, image_sizes)
        if len(lost):
            cropped, upscaled = float(lost.mean()), float((scales > 1).mean())
    return {
        "records": len(records),
        "steps": len(plan),
        "delivered": len(delivered),
        "missed": len(records) - int(np.count_nonzero(np.bincount(delivered))),
        "empty_places": plan.places() - len(delivered),
        "reference_forms": len(records.forms.table) if records.forms else 0,
        "cropped_share": cropped,
        "upscaled_share": upscaled,
        "worst_pooled_crop": worst_pooled_crop(plan, records, image_sizes),
        "buckets": [
            {"size": size, **{name: int(own[bucket]) for name, own in counts.items()}}
            for bucket, size in enumerate(sizes)
        ],
    }


def worst_pooled_crop(plan: Plan, records: Records, image_sizes: np.ndarray | None) -> float | None:
    """The largest share of its area that an image loses in a step that is not of its own size."""
    if not isinstance(records, BucketedRecords) or image_sizes is None or not len(plan):
        return None
    is_moved = records.bucket_ids(plan.delivered()) != plan.by_row(plan.table["bucket"])
    pooled = plan[np.unique(plan.by_row(np.arange(len(plan), dtype=np.int32))[is_moved])]
    delivered = indices_of(pooled.delivered())
    own_sizes = np.array(records.sizes)[records.bucket_ids(delivered)]
    is_hit = (own_sizes != pooled.delivered_sizes()).any(1)
    _, lost = scales_and_crops(pooled, records, image_sizes)
    return float(lost[is_hit[image_sizes[delivered].all(1)]].max(initial=0))


def scales_and_crops(
    plan: Plan, records: BucketedRecords, image_sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`fit` for each image that the plan delivers, if its size is known."""
    delivered = indices_of(plan.delivered())
    known = image_sizes[delivered].all(1)
    delivered, targets = delivered[known], plan.delivered_sizes()[known]
    if not records.fixed_grids:
        return fit(image_sizes[delivered], targets)
    stored = np.array(records.sizes)[records.bucket_ids(delivered)]
    scales, lost = fit(image_sizes[delivered], stored)
    return scales, 1 - (1 - lost) * targets.prod(1) / stored.prod(1)
