"""The records of one split, and how they are dealt into single-bucket steps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from datamodules.errors import DataError
from datamodules.plan.buckets import Buckets
from datamodules.plan.draws import key_of, permutation
from datamodules.plan.steps import PADDING, STEP, Plan, join

# For records that have no size to choose: one bucket, which steps report as None.
NO_BUCKETS = Buckets((((0, 1),),))


@dataclass(frozen=True)
class Batching:
    """How many records a step holds."""

    batch_size: int
    world_size: int = 1
    pixels_per_batch: int | None = None

    def __str__(self) -> str:
        share = f"{self.pixels_per_batch} pixels" if self.pixels_per_batch else self.batch_size
        return f"{share} x {self.world_size} ranks"

    def global_sizes(self, buckets: Buckets) -> np.ndarray:
        """The global batch of each bucket."""
        areas = np.prod(buckets.sizes, axis=1)
        if self.pixels_per_batch is None:
            return np.full(len(areas), self.batch_size * self.world_size)
        if not 0 < areas.max() <= self.pixels_per_batch:
            raise DataError(
                f"pixels_per_batch={self.pixels_per_batch} must hold one image of the largest "
                f"bucket ({areas.max()} pixels), and needs a source with buckets."
            )
        return self.pixels_per_batch // areas * self.world_size


@dataclass(frozen=True, eq=False)
class Pool:
    records: np.ndarray  # positions in the source, ascending
    bucket_of: np.ndarray  # for every position in the source
    buckets: Buckets
    # Stored grids cannot be resized, so a step shrinks to the shape that its records share.
    fixed_grids: bool = False

    def count(self, batching: Batching) -> int:
        """The number of training steps, which is the same in every epoch."""
        return int(self._quotas(self._counts, batching).sum())

    def deal(self, records: np.ndarray, batching: Batching, key: int) -> Plan:
        """Shuffle `records` into training steps, leaving out less than one global batch.

        Each bucket gets a quota of steps and fills it with its own records. The leftovers are
        pooled, in order of aspect ratio, into the places that remain.
        """
        # In the narrowest type, since shuffling them is bound by the processor's cache.
        ids = self.bucket_of[records].astype(np.min_scalar_type(len(self.buckets.sizes)))
        quotas = self._quotas(_histogram(ids, len(self.buckets.sizes)), batching)
        sizes = batching.global_sizes(self.buckets)
        order = permutation(key, len(records))
        records, ids = records.take(order), ids.take(order)
        del order

        plans, spare, spare_ids = [], records[:0], ids[:0]
        for own in self.buckets.ranges:
            members, member_ids = records, ids
            if len(self.buckets.sets) > 1:  # what a larger set leaves over is scaled down
                inside = (ids >= own.start) & (ids < own.stop)
                members = np.concatenate([spare, records[inside]])
                member_ids = np.concatenate([self._moved(own)[spare_ids], ids[inside]])
                order = permutation(key_of(key, own.start), len(members))
                members, member_ids = members[order], member_ids[order]
            steps = np.repeat(np.array(own), quotas[own.start : own.stop])
            places = np.zeros_like(quotas)
            places[own.start : own.stop] = (quotas * sizes)[own.start : own.stop]
            # The remainder is cut from the shuffle, not from the leftovers, or rare shapes would
            # be the ones that are always missed.
            kept = places.sum()
            spare, spare_ids = members[kept:], member_ids[kept:]
            filled = _fill(members[:kept], member_ids[:kept], places)
            plans.append(self.plan(filled, steps, sizes[steps], batching.world_size))
        plan = join(plans)
        return plan[permutation(key_of(key, "steps"), len(plan))]

    def sweep(self, batching: Batching) -> Plan:
        """Steps that hold every record once, in its own bucket, padded to even out the ranks."""
        world_size, sizes = batching.world_size, batching.global_sizes(self.buckets)
        ids, plans = self.bucket_of[self.records], []
        for bucket in np.flatnonzero(self._counts):
            members = self.records[ids == bucket]
            members = np.pad(members, (0, -len(members) % world_size), constant_values=PADDING)
            starts = np.arange(0, len(members), sizes[bucket])
            lengths = np.diff(starts, append=len(members))
            plans.append(self.plan(members, np.full(len(lengths), bucket), lengths, world_size))
        return join(plans)

    def plan(
        self, records: np.ndarray, buckets: np.ndarray, lengths: np.ndarray, world_size: int
    ) -> Plan:
        """`records` cut into steps of these buckets and lengths."""
        table = np.zeros(len(buckets), STEP)
        table["start"], table["length"] = np.cumsum(lengths) - lengths, lengths
        table["bucket"] = buckets
        shapes = np.array(self.buckets.sizes, np.int32)
        sizes = shapes[buckets]
        if self.fixed_grids and len(table):
            ids = np.where(records == PADDING, np.repeat(buckets, lengths), self.bucket_of[records])
            sizes = np.minimum.reduceat(shapes[ids], table["start"])
        table["height"], table["width"] = sizes.T
        return Plan(records, table, world_size)

    @cached_property
    def _counts(self) -> np.ndarray:
        return _histogram(self.bucket_of[self.records], len(self.buckets.sizes))

    def _quotas(self, counts: np.ndarray, batching: Batching) -> np.ndarray:
        """Steps for each bucket. They depend on the counts alone, so no epoch is longer."""
        sizes = batching.global_sizes(self.buckets)
        quotas, spare = np.zeros(len(counts), np.int64), np.zeros(len(counts))
        # The smallest set has none to pass its records to. So that they are not missed in every
        # epoch, the others leave it enough for a step, unless that is most of the data.
        smallest = self.buckets.ranges[-1]
        reserve = sizes[smallest].max() * counts[smallest].any()
        reserve *= counts.sum() >= 2 * reserve
        for own in self.buckets.ranges:
            span = slice(own.start, own.stop)
            expected = counts[span] + np.bincount(self._moved(own), spare, len(counts))[span]
            total = round(expected.sum())
            room = min(total, counts.sum() - quotas @ sizes - reserve * (own != smallest))
            quotas[span] = _apportion(expected * (room / max(total, 1)), room, sizes[span])
            spare[:] = 0
            spare[span] = expected * (1 - quotas[span] @ sizes[span] / max(total, 1))
        return quotas

    def _moved(self, own: range) -> np.ndarray:
        """For every bucket, the one of nearest shape in another set."""
        return self.buckets.nearest(np.array(self.buckets.sizes), own).astype(np.uint16)


def _histogram(ids: np.ndarray, bins: int) -> np.ndarray:
    counts = np.zeros(bins, np.int64)
    for start in range(0, len(ids), 1 << 16):  # bincount widens its input to 64 bits
        counts += np.bincount(ids[start : start + (1 << 16)], minlength=bins)
    return counts


def _apportion(counts: np.ndarray, total: int, sizes: np.ndarray) -> np.ndarray:
    """Whole steps for buckets in order of aspect ratio, each passing its rounding to the next."""
    shares = counts * (1 - total % sizes.max() / max(total, 1))
    steps, carried = np.zeros(len(counts), np.int64), 0.0
    for bucket in np.flatnonzero(counts):
        carried += shares[bucket]
        steps[bucket] = max(0, round(carried / sizes[bucket]))
        carried -= steps[bucket] * sizes[bucket]
    # With batches of unequal size, the total can still be a step out either way.
    while steps @ sizes > total:
        steps[np.argmax(np.where(steps > 0, steps * sizes - counts, -np.inf))] -= 1
    while (fits := (sizes <= total - steps @ sizes) & (counts > 0)).any():
        steps[np.argmax(np.where(fits, counts - steps * sizes, -np.inf))] += 1
    return steps


def _fill(records: np.ndarray, ids: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`records` laid out bucket after bucket, `places[b]` of them for bucket b."""
    grouped = records[np.argsort(ids, kind="stable")]
    groups = np.split(grouped, np.cumsum(_histogram(ids, len(places)))[:-1])
    leftovers = np.concatenate([group[room:] for group, room in zip(groups, places, strict=True)])
    pieces = []
    for group, room in zip(groups, places, strict=True):
        lacking = max(0, room - len(group))
        pieces += [group[:room], leftovers[:lacking]]
        leftovers = leftovers[lacking:]
    return np.concatenate(pieces)
