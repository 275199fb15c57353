"""An epoch's plan in figures."""

from typing import Any

import numpy as np

from datamodules.plan.pool import Pool
from datamodules.plan.steps import Plan


def fit(image_sizes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(scale, share of the area cropped away) when each image is scaled to cover its target."""
    scales = targets / image_sizes
    return scales.max(-1), 1 - scales.min(-1) / scales.max(-1)


def summarize(plan: Plan, pool: Pool, image_sizes: np.ndarray | None) -> dict[str, Any]:
    """Figures for the steps of one source. Without image sizes, crop and upscaling are None."""
    records, lengths = plan.delivered(), plan.table["length"]
    dealt_to, own = np.repeat(plan.table["bucket"], lengths), pool.bucket_of[records]
    bins = len(pool.buckets.sizes)
    columns = {
        "records": np.bincount(pool.bucket_of[pool.records], minlength=bins),
        "batches": np.bincount(plan.table["bucket"], minlength=bins),
        "delivered": np.bincount(dealt_to, minlength=bins),
        "pooled_in": np.bincount(dealt_to[dealt_to != own], minlength=bins),
    }
    cropped = upscaled = None
    if image_sizes is not None and (known := image_sizes[records].all(1)).any():
        targets = np.repeat(np.stack([plan.table["height"], plan.table["width"]], 1), lengths, 0)
        stored = np.array(pool.buckets.sizes)[own] if pool.fixed_grids else targets
        scales, lost = fit(image_sizes[records][known], stored[known])
        kept = (1 - lost) * targets[known].prod(1) / stored[known].prod(1)
        cropped, upscaled = float(1 - kept.mean()), float((scales > 1).mean())
    return {
        "records": len(pool.records),
        "steps": len(plan),
        "delivered": len(records),
        "missed": len(pool.records) - int(np.count_nonzero(np.bincount(records))),
        "cropped_share": cropped,
        "upscaled_share": upscaled,
        "buckets": [
            {"size": list(size) if size[0] else None, **{k: int(v[n]) for k, v in columns.items()}}
            for n, size in enumerate(pool.buckets.sizes)
        ],
    }
