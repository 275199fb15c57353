"""How many records a step holds."""

from dataclasses import dataclass

import numpy as np

from datamodules.errors import DataError
from datamodules.plan.buckets import Buckets


@dataclass(frozen=True)
class Batching:
    """Checkpoints hold these fields as a list, in this order."""

    batch_size: int
    world_size: int = 1
    pixels_per_batch: int | None = None

    def __str__(self) -> str:
        share = f"{self.pixels_per_batch} pixels" if self.pixels_per_batch else self.batch_size
        return f"{share} x {self.world_size} ranks"

    def of_source(self, source: int) -> "Batching":
        return self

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
