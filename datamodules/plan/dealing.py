"""The records of one split, and how they are dealt into steps."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from datamodules.plan.batching import Batching
from datamodules.plan.buckets import Buckets, Size
from datamodules.plan.draws import key_of, permutation
from datamodules.plan.forms import Forms
from datamodules.plan.quotas import step_quotas
from datamodules.plan.repeats import Repeats
from datamodules.plan.rows import PADDING, indices_of
from datamodules.plan.spreading import spread
from datamodules.plan.steps import Plan, cut_into_steps, join

_BLOCK = 4096  # records


@dataclass(frozen=True, eq=False)
class Records:
    """Records that all have one shape, as a feature set's do. Any of them can share a step."""

    indices: np.ndarray  # positions in the source, ascending
    forms: Forms | None = field(default=None, kw_only=True)  # where records have references
    max_crop: float | None = field(default=None, kw_only=True)
    repeats: Repeats | None = field(default=None, kw_only=True)
    # If so, what remains of an epoch goes into a short step, and is not left out.
    keeps_all: bool = field(default=False, kw_only=True)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def sizes(self) -> list[Size]:
        """The (height, width) of each bucket."""
        return []

    def bucket_ids(self, indices: np.ndarray) -> np.ndarray:
        return np.zeros(len(indices), np.uint16)

    @property
    def counts(self) -> np.ndarray:
        """Of records, for each bucket id."""
        return np.array([len(self)])

    def in_bucket(self, bucket: int, places: np.ndarray) -> np.ndarray:
        """The records at these places among those of one bucket."""
        return self.indices[places]

    def global_batches(self, batching: Batching) -> np.ndarray:
        """For each bucket id."""
        return np.array([batching.global_batch])

    @property
    def has_full_steps(self) -> bool:
        """Whether every training step holds a whole global batch."""
        return not self.keeps_all

    def same_steps(self, one: Batching, other: Batching) -> bool:
        return np.array_equal(self.global_batches(one), self.global_batches(other))

    def step_count(self, batching: Batching) -> int:
        """The number of training steps, which is the same in every epoch."""
        if batching not in self._step_counts:
            counts = [
                self.steps_for(self.rows(epoch), batching) for epoch in self._sampled_epochs()
            ]
            spare = len(set(counts)) > 1 and max(counts) < len(self.rows(0))
            self._step_counts[batching] = max(counts) + spare
        return self._step_counts[batching]

    def _sampled_epochs(self) -> range:
        """Fractions of repeats go to other buckets in each epoch, which may need other steps."""
        is_steady = not self.repeats or not self.repeats.has_fractions
        return range(1 if is_steady else min(64, max(2, 2_000_000 // len(self))))

    @cached_property
    def _step_counts(self) -> dict[Batching, int]:
        return {}

    def steps_for(self, rows: np.ndarray, batching: Batching) -> int:
        """The number of steps that `deal` makes of these rows."""
        steps, rest = divmod(len(rows), batching.global_batch)
        return steps + (self.keeps_all and rest > 0)

    def rows(self, epoch: int) -> np.ndarray:
        """What an epoch is dealt from, ascending by record."""
        return self.repeats.rows(self.indices, epoch) if self.repeats else self.indices

    def kinds(self, rows: np.ndarray, batching: Batching) -> np.ndarray:
        """A number that rows share if they may trade places in a plan of just these rows."""
        return self.bucket_ids(rows)

    def counts_of(self, rows: np.ndarray) -> np.ndarray:
        """For each bucket id."""
        return (
            self.counts
            if rows is self.indices
            else histogram(self.bucket_ids(rows), len(self.counts))
        )

    def deal(self, indices: np.ndarray, batching: Batching, key: int) -> Plan:
        """Shuffles `indices` into training steps, leaving out less than a global batch."""
        plan = self._fill_steps(indices, batching, key)
        if self.repeats and len(plan):
            kinds = np.zeros(len(plan.rows), np.int64)
            kinds[plan.rows != PADDING] = self.kinds(plan.rows[plan.rows != PADDING], batching)
            rows, order = spread(plan, kinds, key)
            return self._steps(rows, plan.table["bucket"], plan.table["length"], plan.world_size)[
                order
            ]
        return plan[permutation(key_of(key, "steps"), len(plan))]

    def whole_pass(self, number: int, batching: Batching, key: int) -> Plan:
        """One epoch's rows, in `step_count` steps."""
        plan = self.deal(self.rows(number), batching, key)
        return plan.with_steps(self.step_count(batching), keeps_ranks=self.forms is not None)

    def in_order(self, batching: Batching) -> Plan:
        """Steps that hold every record once, in its own bucket, padded to even out the ranks."""
        world_size, batches = batching.world_size, self.global_batches(batching)
        ids, plans = self.bucket_ids(self.indices), []
        groups = ((n, self.indices[ids == n]) for n in np.flatnonzero(self.counts))
        for bucket, members in (
            (n, alike) for n, group in groups for alike in self._by_form(group)
        ):
            members = np.pad(members, (0, -len(members) % world_size), constant_values=PADDING)
            starts = np.arange(0, len(members), batches[bucket])
            lengths = np.diff(starts, append=len(members))
            plans.append(self._steps(members, np.full(len(lengths), bucket), lengths, world_size))
        return join(plans)

    def _by_form(self, indices: np.ndarray) -> list[np.ndarray]:
        if self.forms is None:
            return [indices]
        order = np.argsort(forms := self.forms.form_of[indices], kind="stable")
        return np.split(indices[order], np.flatnonzero(np.diff(forms[order])) + 1)

    def _fill_steps(self, indices: np.ndarray, batching: Batching, key: int) -> Plan:
        count, size = self.steps_for(indices, batching), batching.global_batch
        lengths = np.minimum(size, len(indices) - size * np.arange(count))
        shuffled = indices.take(permutation(key, len(indices)))[: lengths.sum()]
        return self._steps(shuffled, np.zeros(count, int), lengths, batching.world_size)

    def _steps(
        self, indices: np.ndarray, buckets: np.ndarray, lengths: np.ndarray, world_size: int
    ) -> Plan:
        """`indices` cut into steps of these buckets and lengths."""
        return cut_into_steps(indices, buckets, lengths, world_size)


@dataclass(frozen=True, eq=False)
class BucketedRecords(Records):
    """Records of many shapes. All those of one step are brought to the size of one bucket."""

    buckets: Buckets
    bucket_of: np.ndarray  # for every position in the source
    # Stored grids cannot be resized, so a step shrinks to the shape that its records share.
    fixed_grids: bool = False

    @property
    def sizes(self) -> list[Size]:
        return self.buckets.sizes

    def bucket_ids(self, indices: np.ndarray) -> np.ndarray:
        return self.bucket_of[indices_of(indices)]

    def global_batches(self, batching: Batching) -> np.ndarray:
        return batching.global_batches(self.buckets)

    def steps_for(self, rows: np.ndarray, batching: Batching) -> int:
        batches = self.global_batches(batching)
        return int(step_quotas(self.counts_of(rows), batches, self.buckets).sum())

    @property
    def counts(self) -> np.ndarray:
        return self._counts_before[:, -1]

    def in_bucket(self, bucket: int, places: np.ndarray) -> np.ndarray:
        before, found = self._counts_before[bucket], []
        for place, block in zip(places, before.searchsorted(places, "right") - 1, strict=True):
            own = self.indices[block * _BLOCK :][:_BLOCK]
            found.append(own[self.bucket_ids(own) == bucket][place - before[block]])
        return np.array(found, np.int64)

    @cached_property
    def _counts_before(self) -> np.ndarray:
        """[bucket, block]: its records in all earlier blocks. So a search looks at one block."""
        blocks = (self.indices[at : at + _BLOCK] for at in range(0, len(self), _BLOCK))
        counts = [np.bincount(self.bucket_ids(own), minlength=len(self.sizes)) for own in blocks]
        return np.cumsum([np.zeros(len(self.sizes), np.int64), *counts], axis=0).T.copy()

    def _fill_steps(self, indices: np.ndarray, batching: Batching, key: int) -> Plan:
        """Each bucket gets a quota of steps, and fills it with its own records.

        The leftovers are pooled, in order of aspect ratio, into the places that remain.
        """
        # In the narrowest type, since shuffling them is bound by the processor's cache.
        ids = self.bucket_ids(indices).astype(np.min_scalar_type(len(self.sizes)))
        batches = self.global_batches(batching)
        quotas = step_quotas(histogram(ids, len(self.sizes)), batches, self.buckets)
        indices, ids = self._shuffled(key, indices, ids)
        plans, left_over, left_over_ids = [], indices[:0], ids[:0]
        for bucket_set in self.buckets.ranges:
            members, member_ids = indices, ids
            if len(self.buckets.sets) > 1:  # what a larger set leaves over is scaled down
                inside = (ids >= bucket_set.start) & (ids < bucket_set.stop)
                moved_ids = self.buckets.moved_into(bucket_set)[left_over_ids]
                members, member_ids = self._shuffled(
                    key_of(key, bucket_set.start),
                    np.concatenate([left_over, indices[inside]]),
                    np.concatenate([moved_ids, ids[inside]]),
                )
            own_quotas = np.zeros_like(quotas)
            own_quotas[bucket_set] = quotas[bucket_set]
            places = own_quotas * batches
            # The remainder is cut from the shuffle, not from the leftovers, or rare shapes would
            # be the ones that are always missed.
            kept = places.sum()
            left_over, left_over_ids = members[kept:], member_ids[kept:]
            filled = _fill_places(members[:kept], member_ids[:kept], places)
            buckets = np.repeat(np.arange(len(quotas)), own_quotas)
            plans.append(self._steps(filled, buckets, batches[buckets], batching.world_size))
        return join(plans)

    def _steps(
        self, indices: np.ndarray, buckets: np.ndarray, lengths: np.ndarray, world_size: int
    ) -> Plan:
        plan = cut_into_steps(indices, buckets, lengths, world_size)
        shapes = np.array(self.sizes, np.int32)
        sizes = shapes[buckets]
        if self.fixed_grids and len(plan):
            ids = np.where(
                indices == PADDING, np.repeat(buckets, lengths), self.bucket_ids(indices)
            )
            sizes = np.minimum.reduceat(shapes[ids], plan.table["start"])
        plan.table["height"], plan.table["width"] = sizes.T
        return plan

    def _shuffled(
        self, key: int, rows: np.ndarray, ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        order = permutation(key, len(rows))
        return rows.take(order), ids.take(order)


def histogram(ids: np.ndarray, bins: int) -> np.ndarray:
    counts = np.zeros(bins, np.int64)
    for start in range(0, len(ids), 1 << 16):  # bincount widens its input to 64 bits
        counts += np.bincount(ids[start : start + (1 << 16)], minlength=bins)
    return counts


def _fill_places(indices: np.ndarray, ids: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`indices` laid out bucket after bucket, `places[b]` of them for bucket b."""
    grouped = indices[np.argsort(ids, kind="stable")]
    groups = np.split(grouped, np.cumsum(histogram(ids, len(places)))[:-1])
    leftovers = np.concatenate([group[room:] for group, room in zip(groups, places, strict=True)])
    pieces = []
    for group, room in zip(groups, places, strict=True):
        lacking = max(0, room - len(group))
        pieces += [group[:room], leftovers[:lacking]]
        leftovers = leftovers[lacking:]
    return np.concatenate(pieces)
