"""Dealing under `max_crop`: a leftover that has no near bucket goes into a shorter step.

Buckets are taken in order of aspect ratio. Each one's leftovers wait, and the next bucket's records
fill their step up if one size suits them all. If none does, the step goes out short. With a batch
of 8 on one rank, where only the last two buckets are near each other:

    bucket        records    steps
    tall                3    3 tall
    square             18    8 square, 8 square, 2 square
    a little wide       5    5 of these with 3 wide
    wide               11    8 wide

A step must divide evenly among the ranks, so less than one record for each rank may be missed where
a step goes out short. To spare rare shapes that, the walk goes from both ends to the fullest
bucket. The steps depend on the counts alone, so all epochs are equally long.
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


class _Steps(NamedTuple):
    """So many equal steps."""

    repeats: int
    bucket: int
    members: Counter[int]  # records in each step, by their own bucket


@dataclass(frozen=True, eq=False, kw_only=True)
class CropLimitedRecords(BucketedRecords):
    max_crop: float
    image_sizes: np.ndarray  # for every position in the source; 0 where unknown

    def step_count(self, batching: Batching) -> int:
        return sum(steps.repeats for steps in self._layout(self.counts, batching))

    def same_steps(self, one: Batching, other: Batching) -> bool:
        return one == other

    @property
    def has_full_steps(self) -> bool:
        return False

    def _fill_steps(self, indices: np.ndarray, batching: Batching, key: int) -> Plan:
        indices = indices.take(permutation(key, len(indices)))
        ids = self.bucket_ids(indices)
        counts = histogram(ids, len(self.sizes))
        grouped, taken = indices[np.argsort(ids, kind="stable")], np.cumsum(counts) - counts
        pieces, buckets, lengths = [indices[:0]], [], []
        for steps in self._layout(counts, batching):
            for bucket, each in steps.members.items():
                pieces.append(grouped[taken[bucket] :][: each * steps.repeats])
                taken[bucket] += each * steps.repeats
            buckets += [steps.bucket] * steps.repeats
            lengths += [steps.members.total()] * steps.repeats
        table = (np.array(buckets, int), np.array(lengths, int))
        return self._steps(np.concatenate(pieces), *table, batching.world_size)

    def _layout(self, counts: np.ndarray, batching: Batching) -> list[_Steps]:
        walk = _Walk(self, counts.copy(), self.global_batches(batching), batching.world_size)
        for bucket_set in self.buckets.ranges:
            fullest = bucket_set[counts[bucket_set].argmax()]
            for side in (range(bucket_set.start, fullest), range(bucket_set.stop - 1, fullest, -1)):
                for bucket in side:
                    walk.take_all(bucket)
                walk.fill_up(fullest)
                walk.send()
            walk.take_all(fullest)
            walk.send()
        return walk.steps

    def host_for(self, members: Counter[int]) -> int | None:
        """The bucket that costs these records least, if none of them loses more than max_crop."""
        own, sizes = np.array(list(members)), np.array(self.sizes)
        if len(own) == 1:
            return int(own[0])
        hosts = np.arange(own.min(), own.max() + 1)
        if self.fixed_grids:  # the step shrinks to the shape that all share, whichever it is called
            kept = sizes[own].min(0).prod() / sizes[own].prod(1)
            lost = 1 - (1 - fit(self._extremes[own], sizes[own, None])[1].max(1)) * kept
            return int(own[0]) if (lost[kept < 1] <= self.max_crop).all() else None
        lost = fit(self._extremes[own], sizes[hosts, None, None])[1].max(2)  # [host, member]
        is_allowed = ((lost <= self.max_crop) | (hosts[:, None] == own)).all(1)
        costs = np.where(is_allowed, lost @ np.array(list(members.values())), np.inf)
        return int(hosts[costs.argmin()]) if is_allowed.any() else None

    @cached_property
    def _extremes(self) -> np.ndarray:
        """For each bucket, the (height, width) of its tallest and of its widest image."""
        own = np.array([width / height for height, width in self.sizes])
        lowest, highest = np.full(len(own), np.inf), np.zeros(len(own))
        for start in range(0, len(self), 1 << 16):
            indices = self.indices[start : start + (1 << 16)]
            heights, widths = self.image_sizes.take(indices, axis=0).T
            is_known = (heights > 0) & (widths > 0)
            ids, ratios = self.bucket_ids(indices[is_known]), widths[is_known] / heights[is_known]
            np.minimum.at(lowest, ids, ratios)
            np.maximum.at(highest, ids, ratios)
        extremes = np.where(highest > 0, [lowest, highest], own).T
        return np.stack([np.ones_like(extremes), extremes], axis=-1)


class _Walk:
    def __init__(
        self, records: CropLimitedRecords, left: np.ndarray, batches: np.ndarray, world_size: int
    ) -> None:
        self.steps: list[_Steps] = []
        self._records, self._left, self._batches, self._ranks = records, left, batches, world_size
        self._waiting = Counter[int]()  # for one step, the outermost bucket first

    def take_all(self, bucket: int) -> None:
        self.fill_up(bucket)
        if self._left[bucket]:
            full, rest = divmod(int(self._left[bucket]), batch := int(self._batches[bucket]))
            self.steps.append(_Steps(full, bucket, Counter({bucket: batch})))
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
            self.steps.append(_Steps(1, host, +members))
        rest, self._waiting = self._waiting - members, Counter()
        return rest

    def _room_for(self, bucket: int) -> int:
        together = self._waiting + Counter({bucket: 1})
        if self._records.host_for(together) is None:
            return 0
        batch = self._batches[min(together) : max(together) + 1].min()
        return max(0, int(batch) - self._waiting.total())
