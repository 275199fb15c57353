"""Dealing for records with references. Those of one rank's batch agree in their form.

Ranks need agree only on the target's bucket. So the records of each bucket and form are first cut
into rank batches, and those are then dealt into steps as single records are. A batch that is short,
or that a step lacks, is filled with padding.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from datamodules.plan.batching import Batching
from datamodules.plan.dealing import Records, histogram
from datamodules.plan.draws import key_of, permutation
from datamodules.plan.rows import PADDING, indices_of, places_in_runs
from datamodules.plan.short_steps import CropLimitedRecords, EqualSteps, Walk, laid_out
from datamodules.plan.steps import Plan


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordsOfManyForms(CropLimitedRecords):
    ignoring_forms: Records  # as states of version 1 count their steps

    @property
    def has_full_steps(self) -> bool:
        return False

    def same_steps(self, one: Batching, other: Batching) -> bool:
        return one == other

    def steps_for(self, rows: np.ndarray, batching: Batching) -> int:
        kinds, counts = np.unique(self.kinds(rows, batching), return_counts=True)
        buckets = kinds // self._form_count
        batches = -(-counts // self._rank_batches(batching)[buckets])
        return sum(steps.times for steps in self._layout_of(buckets.repeat(batches), batching))

    def _fill_steps(self, rows: np.ndarray, batching: Batching, key: int) -> Plan:
        rows = rows.take(permutation(key, len(rows)))
        order = np.argsort(kinds := self.kinds(rows, batching), kind="stable")
        rows, kinds = rows[order], kinds[order]
        place = np.arange(len(rows)) - kinds.searchsorted(kinds)
        starts = np.flatnonzero(
            place % self._rank_batches(batching)[kinds // self._form_count] == 0
        )
        lengths, buckets = np.diff(starts, append=len(rows)), kinds[starts] // self._form_count

        batches = permutation(key_of(key, "forms"), len(starts))
        layout = self._layout_of(buckets, batching)
        batches, step_buckets, in_step = laid_out(batches, buckets[batches], layout)
        starts, lengths, firsts = starts[batches], lengths[batches], in_step.cumsum() - in_step
        widths = np.maximum.reduceat(lengths, firsts) if len(firsts) else firsts
        places = widths * batching.world_size
        ranks = places_in_runs(in_step)
        targets = (places.cumsum() - places).repeat(in_step) + ranks * widths.repeat(in_step)

        within = places_in_runs(lengths)
        padded = np.full(places.sum(), PADDING, rows.dtype)
        padded[targets.repeat(lengths) + within] = rows[starts.repeat(lengths) + within]
        return self._steps(padded, step_buckets, places, batching.world_size)

    def _layout_of(self, buckets: np.ndarray, batching: Batching) -> list[EqualSteps]:
        """For rank batches of these buckets."""
        counts = histogram(buckets, len(self.sizes))
        return Walk(self, counts, np.full(len(counts), batching.world_size)).joined_steps()

    def _rank_batches(self, batching: Batching) -> np.ndarray:
        """For each bucket. All of one set have one size, so that any of them can share a step."""
        sizes = self.global_batches(batching) // batching.world_size
        return np.concatenate([np.full(len(ids), sizes[ids].min()) for ids in self.buckets.ranges])

    def kinds(self, rows: np.ndarray, batching: Batching) -> np.ndarray:
        """Each row's bucket and form, as one number."""
        assert self.forms is not None
        buckets = self.bucket_ids(rows).astype(np.int64)
        return buckets * self._form_count + self.forms.form_of[indices_of(rows)]

    @cached_property
    def _form_count(self) -> int:
        return len(self.forms.table) if self.forms else 1
