"""How many records a step holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.errors import DataError
from datamodules.plan.buckets import Buckets


@dataclass(frozen=True)
class Batching:
    batch_size: int
    world_size: int = 1
    pixels_per_batch: int | None = None
    # In a mix whose sources differ: (batch_size, pixels_per_batch) of each.
    by_source: tuple[tuple[int, int | None], ...] = ()

    @classmethod
    def from_list(cls, values: list[Any]) -> "Batching":
        by_source = tuple(map(tuple, values[3])) if values[3:] else ()
        return cls(values[0], values[1], values[2], by_source)

    def as_list(self) -> list[Any]:
        by_source = list(map(list, self.by_source))
        return [self.batch_size, self.world_size, self.pixels_per_batch, by_source]

    def __str__(self) -> str:
        return f"{self.share} x {self.world_size} ranks"

    @property
    def share(self) -> str:
        """What one rank's batch holds."""
        sizes = self.by_source or [(self.batch_size, self.pixels_per_batch)]
        return " and ".join(f"{pixels} pixels" if pixels else str(size) for size, pixels in sizes)

    def of_source(self, source: int) -> "Batching":
        if not self.by_source:
            return self
        batch_size, pixels_per_batch = self.by_source[source]
        return Batching(batch_size, self.world_size, pixels_per_batch)

    @property
    def global_batch(self) -> int:
        """Records in a step, on all ranks together, where that is the same for all steps."""
        if self.pixels_per_batch is not None:
            raise DataError(
                f"pixels_per_batch={self.pixels_per_batch} needs a source with buckets. "
                "Use batch_size."
            )
        return self.batch_size * self.world_size

    def global_batches(self, buckets: Buckets) -> np.ndarray:
        """Records in a step of each bucket."""
        areas = np.prod(buckets.sizes, axis=1)
        if self.pixels_per_batch is None:
            return np.full(len(areas), self.global_batch)
        if self.pixels_per_batch < areas.max():
            raise DataError(
                f"pixels_per_batch={self.pixels_per_batch} must hold one image of the largest "
                f"bucket ({areas.max()} pixels)."
            )
        return self.pixels_per_batch // areas * self.world_size
