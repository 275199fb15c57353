"""Dealing under `max_crop`: a leftover that has no near bucket goes into a shorter step.

Buckets are taken in order of aspect ratio. Each one's leftovers wait, and the next bucket's records
fill their step up if one size suits them all. If none does, the step goes out short. With a global
batch of 8, where only the last two buckets are near each other:

    bucket        records    steps
    tall                3    3 tall
    square             18    8 square, 8 square
    a little wide       5    5 of these with 3 wide
    wide               11    8 wide

The walk goes from both ends to the fullest bucket. What remains there, such as these two squares,
is the epoch's usual remainder, and is other records each time. The steps depend on the counts and
the global batch alone, so all epochs are equally long, and the number of ranks does not matter.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from datamodules.plan.batching import Batching
from datamodules.plan.dealing import BucketedRecords, histogram
from datamodules.plan.draws import permutation
from datamodules.plan.steps import Plan
from datamodules.plan.summary import fit


class EqualSteps(NamedTuple):
    times: int
    bucket: int
    members: Counter[int]  # records in each step, by their own bucket


@dataclass(frozen=True, eq=False, kw_only=True)
class CropLimitedRecords(BucketedRecords):
    extremes: np.ndarray  # for each bucket, the (height, width) of its tallest and widest image

    @property
    def limit(self) -> float:
        return 1.0 if self.max_crop is None else self.max_crop

    def steps_for(self, rows: np.ndarray, batching: Batching) -> int:
        if self.has_full_steps:
            return super().steps_for(rows, batching)
        if self.repeats:
            return sum(steps.times for steps in self._layout_in_pools(rows, batching)[1])
        return sum(steps.times for steps in self.layout(self.counts_of(rows), batching))

    @cached_property
    def has_full_steps(self) -> bool:
        """They are if the limit lets any record be pooled anywhere, as with a single bucket."""
        used = np.flatnonzero(self.counts)
        if self.keeps_all:
            return False
        if len(used) < 2 and len(self.buckets.sets) == 1:
            return True
        if self.fixed_grids:
            return len(self.buckets.sets) == 1 and self.host_for(Counter(used.tolist())) is not None
        moves = (
            self.buckets.moved_into(ids)[used] for ids in self.buckets.ranges if ids[0] > used[0]
        )
        hosts = np.unique(np.concatenate([used, *moves]))
        lost = fit(self.extremes[used], np.array(self.sizes)[hosts, None, None])[1].max(2)
        return bool(((lost <= self.limit) | (hosts[:, None] == used)).all())

    def layout(self, counts: np.ndarray, batching: Batching) -> list[EqualSteps]:
        batches = self.global_batches(batching)
        layout = Walk(self, counts, batches).joined_steps()
        return layout if self.keeps_all else without_remainder(layout, counts, batches)

    def kinds(self, rows: np.ndarray, batching: Batching) -> np.ndarray:
        pool_of = np.arange(len(self.sizes), dtype=np.uint16)
        for pool in self._pools(batching):
            pool_of[list(pool)] = min(pool)
        return pool_of[self.bucket_ids(rows)]

    def _pools(self, batching: Batching) -> list[Counter[int]]:
        """Near buckets that are dealt as one, since one has too few records to fill a batch.

        Otherwise its batches would hold several copies of a record.
        """
        pools, batches = list[Counter[int]](), self.global_batches(batching)
        for ids in self.buckets.ranges:
            pools.append(Counter())
            for bucket in (bucket for bucket in ids if self.counts[bucket]):
                alone = Counter({bucket: int(self.counts[bucket])})
                is_wanted = 0 < pools[-1].total() < batches[bucket]
                is_wanted |= alone.total() < batches[bucket]
                if is_wanted and self.host_for(pools[-1] + alone) is not None:
                    pools[-1] += alone
                else:
                    pools.append(alone)
        return [pool for pool in pools if len(pool) > 1]

    def _layout_in_pools(
        self, rows: np.ndarray, batching: Batching
    ) -> tuple[np.ndarray, list[EqualSteps]]:
        """(`kinds`, a layout whose members are those)."""
        kinds, layout = self.kinds(rows, batching), list[EqualSteps]()
        counts, batches = histogram(kinds, len(self.sizes)), self.global_batches(batching)
        for pool in self._pools(batching):
            first, host = min(pool), self.host_for(pool) or 0
            full, rest = divmod(
                int(counts[first]), size := int(batches[first : max(pool) + 1].min())
            )
            layout += [EqualSteps(full, host, Counter({first: size}))] * bool(full)
            layout += [EqualSteps(1, host, Counter({first: rest}))] * bool(rest)
            counts[first] = 0
        return kinds, layout + self.layout(counts, batching)

    def _fill_steps(self, rows: np.ndarray, batching: Batching, key: int) -> Plan:
        if self.has_full_steps:
            return super()._fill_steps(rows, batching, key)
        rows = rows.take(permutation(key, len(rows)))
        if self.repeats:
            pools = self._layout_in_pools(rows, batching)
            return self._steps(*laid_out(rows, *pools), batching.world_size)
        ids = self.bucket_ids(rows).astype(np.min_scalar_type(len(self.sizes)))
        layout = self.layout(histogram(ids, len(self.sizes)), batching)
        return self._steps(*laid_out(rows, ids, layout), batching.world_size)

    def host_for(self, members: Counter[int]) -> int | None:
        """The bucket that costs these records least, if none of them loses more than max_crop."""
        own, sizes = np.array(list(members)), np.array(self.sizes)
        if len(own) == 1:
            return int(own[0])
        hosts = np.arange(own.min(), own.max() + 1)
        if self.fixed_grids:  # the step shrinks to the shape that all share, whichever it is called
            kept = sizes[own].min(0).prod() / sizes[own].prod(1)
            lost = 1 - (1 - fit(self.extremes[own], sizes[own, None])[1].max(1)) * kept
            return int(own[0]) if (lost[kept < 1] <= self.limit).all() else None
        lost = fit(self.extremes[own], sizes[hosts, None, None])[1].max(2)  # [host, member]
        is_allowed = ((lost <= self.limit) | (hosts[:, None] == own)).all(1)
        costs = np.where(is_allowed, lost @ np.array(list(members.values())), np.inf)
        return int(hosts[costs.argmin()]) if is_allowed.any() else None


def extreme_shapes(records: BucketedRecords, image_sizes: np.ndarray) -> np.ndarray:
    """For `CropLimitedRecords.extremes`. A bucket with no image of known size has its own shape."""
    own = np.array([width / height for height, width in records.sizes])
    lowest, highest = np.full(len(own), np.inf), np.zeros(len(own))
    for start in range(0, len(records), 1 << 16):
        indices = records.indices[start : start + (1 << 16)]
        heights, widths = image_sizes.take(indices, axis=0).T
        is_known = (heights > 0) & (widths > 0)
        ids, ratios = records.bucket_ids(indices[is_known]), widths[is_known] / heights[is_known]
        np.minimum.at(lowest, ids, ratios)
        np.maximum.at(highest, ids, ratios)
    extremes = np.where(highest > 0, [lowest, highest], own).T
    return np.stack([np.ones_like(extremes), extremes], axis=-1)


def laid_out(
    rows: np.ndarray, ids: np.ndarray, layout: list[EqualSteps]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(the rows step by step, each step's bucket, its length). `ids` are the rows' buckets."""
    counts = histogram(ids, int(ids.max(initial=0)) + 1)
    grouped, taken = rows[np.argsort(ids, kind="stable")], np.cumsum(counts) - counts
    pieces, buckets, lengths = [rows[:0]], [], []
    for steps in layout:
        for bucket, each in steps.members.items():
            pieces.append(grouped[taken[bucket] :][: each * steps.times])
            taken[bucket] += each * steps.times
        buckets += [steps.bucket] * steps.times
        lengths += [steps.members.total()] * steps.times
    return np.concatenate(pieces), np.array(buckets, int), np.array(lengths, int)


def without_remainder(
    layout: list[EqualSteps], counts: np.ndarray, batches: np.ndarray
) -> list[EqualSteps]:
    """Without the last step, if it is short and most of its buckets' records have other steps."""
    if not layout or layout[-1].members.total() >= batches[layout[-1].bucket]:
        return layout
    is_minor = all(2 * count <= counts[bucket] for bucket, count in layout[-1].members.items())
    return layout[:-1] if is_minor else layout


class Walk:
    """With `ranks`, it leaves out the few records of a short step that do not divide among them."""

    def __init__(
        self, records: CropLimitedRecords, counts: np.ndarray, batches: np.ndarray, ranks: int = 1
    ) -> None:
        self.steps: list[EqualSteps] = []
        self._records, self._left, self._batches, self._ranks = (
            records,
            counts.copy(),
            batches,
            ranks,
        )
        self._waiting = Counter[int]()  # for one step, the outermost bucket first
        for bucket_set in records.buckets.ranges:
            fullest = bucket_set[counts[bucket_set].argmax()]
            for side in (range(bucket_set.start, fullest), range(bucket_set.stop - 1, fullest, -1)):
                for bucket in side:
                    self.take_all(bucket)
                self.fill_up(fullest)
                self.send()
            self.take_all(fullest)
            self.send()

    def joined_steps(self) -> list[EqualSteps]:
        """Two short steps that fit into one, as those of the two ends may, become one."""
        steps: list[EqualSteps] = []
        for step in (step for step in self.steps if step.times):
            for at, earlier in enumerate(steps if step.times == 1 else ()):
                members = earlier.members + step.members
                is_one_set = any(
                    {min(members), max(members)} <= {*ids} for ids in self._records.buckets.ranges
                )
                fits = is_one_set and members.total() <= self._batch_for(members)
                if fits and (host := self._records.host_for(members)) is not None:
                    step = EqualSteps(1, host, members)
                    del steps[at]
                    break
            steps.append(step)
        return steps

    def take_all(self, bucket: int) -> None:
        self.fill_up(bucket)
        if self._left[bucket]:
            full, rest = divmod(int(self._left[bucket]), batch := int(self._batches[bucket]))
            self.steps.append(EqualSteps(full, bucket, Counter({bucket: batch})))
            self._waiting, self._left[bucket] = +Counter({bucket: rest}), 0

    def fill_up(self, bucket: int) -> None:
        """Afterwards, nothing is waiting unless the bucket is used up."""
        if not self._waiting or not self._left[bucket]:
            return
        if not self._room_for(bucket):
            self._waiting = self.send()  # those that do not divide among the ranks may yet fit
        if self._waiting and (room := self._room_for(bucket)):
            self._waiting[bucket] = added = min(room, int(self._left[bucket]))
            self._left[bucket] -= added
            if added < room:
                return
        self.send()

    def send(self) -> Counter[int]:
        """Makes a step of those who are waiting. Gives back the few that it cannot hold."""
        members, places = Counter[int](), self._waiting.total() // self._ranks * self._ranks
        for bucket, count in self._waiting.items():
            members[bucket] = min(count, places - members.total())
        if places:
            host = self._records.host_for(+members)
            assert host is not None  # since it was for all who were waiting
            self.steps.append(EqualSteps(1, host, +members))
        rest, self._waiting = self._waiting - members, Counter()
        return rest

    def _room_for(self, bucket: int) -> int:
        together = self._waiting + Counter({bucket: 1})
        if self._records.host_for(together) is None:
            return 0
        return max(0, self._batch_for(together) - self._waiting.total())

    def _batch_for(self, members: Counter[int]) -> int:
        return int(self._batches[min(members) : max(members) + 1].min())
