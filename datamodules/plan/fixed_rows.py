"""A mix with `rows`: every batch has a fixed number of rows from each source, in one bucket.

The first source is dealt as if it were alone, and its steps are the *hosts*. Each other source is
shared out among the hosts' buckets, as their steps need and as near in shape as `max_crop` asks.
A bucket goes round its share, from step to step and from epoch to epoch.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from datamodules.errors import DataError
from datamodules.plan.batching import Batching
from datamodules.plan.dealing import BucketedRecords, Records
from datamodules.plan.draws import key_of, permutation
from datamodules.plan.position import EpochPart, Position, Seen
from datamodules.plan.rows import as_rows, equals_before, indices_of
from datamodules.plan.schedules import Schedule, SingleSchedule
from datamodules.plan.short_steps import CropLimitedRecords
from datamodules.plan.steps import Plan
from datamodules.plan.summary import fit


class FixedRowsSchedule(Schedule):
    @cached_property
    def _hosts(self) -> Schedule:
        return SingleSchedule(self.sources[:1], self.seed)

    def step_count(self, batching: Batching) -> int:
        return self._hosts.step_count(batching.of_source(0))

    def epoch(self, epoch: int, batching: Batching) -> Plan:
        return self.after(Position(epoch), batching)

    def same_steps(self, one: Batching, other: Batching) -> bool:
        sizes = [[size * own.world_size for size, _ in own.by_source] for own in (one, other)]
        return sizes[0] == sizes[1]

    def seen(self, position: Position, batching: Batching, lengths: Sequence[int]) -> Seen:
        (first,) = self._hosts.seen(_of_first(position), batching.of_source(0), lengths[:1])
        return [first, *(np.zeros(length, np.uint8) for length in lengths[1:])]

    def after(self, position: Position, batching: Batching) -> Plan:
        first = batching.of_source(0)
        hosts = whole = self._hosts.epoch(position.epoch, first)
        if position.history or position.carried:
            hosts = self._hosts.after(_of_first(position), first)
        table, beside = hosts.table.copy(), []
        for source, records in enumerate(self.sources[1:], 1):
            width = batching.of_source(source).global_batch
            rows = self._companions(source, hosts, whole, position.epoch, width)
            _shrink_to_stored_grids(table, records, rows)
            occurrences = equals_before(rows.ravel()) * len(self.sources) + source
            beside.append(as_rows(rows.ravel(), occurrences))  # with draws unlike any host's
        plans = []
        for source, rows in enumerate(beside, 1):
            own, width = table.copy(), batching.of_source(source).global_batch
            own["start"], own["length"], own["source"] = np.arange(len(own)) * width, width, source
            own["bucket"] = self.sources[source].bucket_ids(rows[::width])
            plans.append(Plan(rows, own, batching.world_size))
        return replace(hosts, table=table, beside=tuple(plans), least_width=first.batch_size)

    def _companions(
        self, source: int, hosts: Plan, whole: Plan, epoch: int, width: int
    ) -> np.ndarray:
        """[step, row]: the source's records for each of `hosts`, the last steps of `whole`."""
        records, sizes = self.sources[source], np.array(self.sources[0].sizes or [(1, 1)])
        indices = indices_of(records.rows(epoch))
        indices = indices[permutation(key_of(self.seed, "line", source), len(indices))]
        ids, lost = records.bucket_ids(indices), _lost(records, sizes)
        needs = np.bincount(whole.table["bucket"], minlength=len(sizes))
        limit = 1.0 if records.max_crop is None else records.max_crop
        host_of = _shared_out(ids, lost, needs, sizes, limit)
        found = np.empty((len(hosts), width), np.int64)
        for host in np.unique(hosts.table["bucket"]):
            steps, line = np.flatnonzero(hosts.table["bucket"] == host), indices[host_of == host]
            if len(line) < width:  # it borrows the nearest, so that a batch holds none twice
                costs = np.where(host_of == host, -1.0, lost[ids, host])
                nearest = np.argsort(costs, kind="stable")[:width]
                line = indices[
                    costs <= costs[nearest][costs[nearest] <= max(limit, costs.min())].max()
                ]
            start = (int(needs[host]) * (epoch + 1) - len(steps)) * width
            found[steps] = line[(start + np.arange(len(steps) * width)) % len(line)].reshape(
                -1, width
            )
        return found


def _of_first(position: Position) -> Position:
    history = tuple(EpochPart(own.of_source(0), stop) for own, stop in position.history)
    return replace(position, history=history, carried=position.carried and position.carried[:1])


def _lost(records: Records, sizes: np.ndarray) -> np.ndarray:
    """[own bucket, host]: the most that a record is cropped by."""
    shapes = np.array(records.sizes or [(1, 1)])[:, None]
    if isinstance(records, CropLimitedRecords):
        shapes = records.extremes
    return fit(shapes[:, None], sizes[None, :, None])[1].max(2)


def _shared_out(
    ids: np.ndarray, lost: np.ndarray, needs: np.ndarray, sizes: np.ndarray, limit: float
) -> np.ndarray:
    """Each record's host: by their order from tall to wide, or the nearest if that is too far."""
    hosts = np.flatnonzero(needs)
    hosts = hosts[np.argsort(sizes[hosts, 1] / sizes[hosts, 0], kind="stable")]
    nearest = lost[:, hosts].argmin(1)
    order = np.argsort((nearest * len(lost) + np.arange(len(lost)))[ids], kind="stable")
    ends = needs[hosts].cumsum() * len(ids) / needs.sum()
    host_of = np.empty(len(ids), np.int64)
    host_of[order] = hosts[ends.searchsorted(np.arange(len(ids)) + 0.5)]
    return np.where(lost[ids, host_of] <= limit, host_of, hosts[nearest[ids]])


def _shrink_to_stored_grids(table: np.ndarray, records: Records, rows: np.ndarray) -> None:
    if not (isinstance(records, BucketedRecords) and records.fixed_grids and len(table)):
        return
    shapes = np.array(records.sizes)[records.bucket_ids(rows)]
    if records.max_crop == 0 and (shapes != np.c_[table["height"], table["width"]][:, None]).any():
        raise DataError(
            "A store of this mix may not be cropped, and lacks some of the first source's shapes. "
            "Pack both with one bucket."
        )
    table["height"] = np.minimum(table["height"], shapes[..., 0].min(1))
    table["width"] = np.minimum(table["width"], shapes[..., 1].min(1))
