"""What pooling costs the images that it hits hardest."""

import logging

from datamodules.datasets.base import Dataset
from datamodules.errors import DataError
from datamodules.plan.summary import worst_pooled_crop

log = logging.getLogger(__name__)

HEAVY_CROP = 0.4
_FEW_RECORDS = 100_000  # up to here, several epochs are looked at, since they differ
_TOO_MANY_RECORDS = 1_000_000  # to delay each start for the few that are pooled


def worst_crop(dataset: Dataset, world_size: int) -> float | None:
    """In the first epochs. None if nothing can be pooled, or there is no plan."""
    splits = {n: own for n, own in dataset.splits.train.items() if len(own.records.sizes) > 1}
    epochs = 4 if sum(len(split.records) for split in splits.values()) <= _FEW_RECORDS else 1
    try:
        plans = [dataset.plan(epoch, world_size) for epoch in range(epochs if splits else 0)]
    except DataError:  # too little data, which training will say
        return None
    crops = (
        worst_pooled_crop(plan.of_source(number), split.records, split.source.sizes())
        for number, split in splits.items()
        for plan in plans
    )
    return max((crop for crop in crops if crop is not None), default=None)


def log_worst_crop(dataset: Dataset, world_size: int) -> None:
    if sum(len(split.records) for split in dataset.splits.train.values()) > _TOO_MANY_RECORDS:
        return
    if all((source.max_crop or 1) <= HEAVY_CROP for source in dataset.sources):
        return
    if share := worst_crop(dataset, world_size):
        log.log(logging.WARNING if share > HEAVY_CROP else logging.INFO, describe_crop(share))


def describe_crop(share: float) -> str:
    text = f"The worst crop of an image that is pooled with other buckets is {share:.0%}."
    if share > HEAVY_CROP:
        text += (
            " A lower max_crop puts such leftovers into shorter steps. In a mix with rows, give "
            "the other sources images of the first one's shapes."
        )
    return text
