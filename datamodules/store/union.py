"""Several stores as one: the parts of a pack, or packs of different data.

The parts of one pack keep their records' positions in the source, so together they are the store
that a whole pack would have made. Each further pack's positions follow on.
"""

import hashlib
import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError
from datamodules.io.cache.arrays import kept
from datamodules.io.storage import DataPath
from datamodules.io.threads import map_in_threads
from datamodules.store.agreement import check_agreement, check_contents
from datamodules.store.reader import Store


def open_stores(roots: Sequence[DataPath]) -> Store:
    def opened(root: DataPath) -> Store:
        (store := Store(root)).check_sizes()
        return store

    packs = _by_pack(list(map_in_threads(opened, roots, roots[0].threads, waits=True)))
    store = packs[0][0] if len(roots) == 1 else StoreUnion(packs)
    store.prepare()
    return store


def _by_pack(stores: list[Store]) -> list[list[Store]]:
    """The parts of each pack, in order. It raises if any is missing or doubled."""
    packs = defaultdict[object, dict[int, Store]](dict)
    for store in stores:
        number, count = store.info.part or (0, 1)
        pack = (store.info.whole, count) if store.info.part else _digest(store.info.splits)
        if (first := packs[pack].setdefault(number, store)) is not store:
            raise DataError(f"{first.root} and {store.root} hold the same records. Name only one.")
    by_content: dict[int, Store] = {}
    for parts in packs.values():
        _, count = (first := next(iter(parts.values()))).info.part or (0, 1)
        if missing := sorted(set(range(count)) - parts.keys()):
            raise DataError(
                f"{first.root} is one of {count} parts, and those with these numbers are missing: "
                f"{', '.join(map(str, missing[:20]))}. Name them all, with a list or a pattern. A "
                "part that was packed from other data, or with another N, must be packed again."
            )
        # The sum of the records' hashes does not depend on how they are shared out.
        splits = [split for own in parts.values() for split in own.info.splits.values()]
        total = sum(split.get("sum", 0) for split in splits) % 2**63
        if total and (other := by_content.setdefault(total, first)) is not first:
            raise DataError(
                f"{other.root} and {first.root} are packs of the same records. Name only one."
            )
    return [[parts[number] for number in sorted(parts)] for parts in packs.values()]


class StoreUnion(Store):
    """Its indexes are those of its members end to end, with their numbers shifted."""

    def __init__(self, packs: list[list[Store]]) -> None:
        self._packs, self._members = packs, [store for parts in packs for store in parts]
        check_agreement(self._members)
        infos = [store.info for store in self._members]
        self._first_shards = [0, *accumulate(len(info.shards) for info in infos)]
        every_file = _digest([list(info.bytes) for info in infos])
        names = dict.fromkeys(name for info in infos for name in info.splits)
        info = replace(
            infos[0],
            splits={name: self._split(name, f"{name} {every_file}") for name in names},
            prompts=f"prompts {every_file}",
            shards=[shard for info in infos for shard in info.shards],
            bytes={name: size for info in infos for name, size in info.bytes.items()},
            has_repeats=any(info.has_repeats for info in infos),
        )
        super().__init__(self._members[0].root, info)
        kept("agreement", every_file, None, lambda: np.array([check_contents(self._members)]))

    @property
    def members(self) -> Sequence[Store]:
        return self._members

    @property
    def name(self) -> str:
        return f"{self.root} and {len(self._members) - 1} more"

    def starts_in(self, split: str) -> list[tuple[int, str]]:
        return [
            (first + start, folder)
            for _, first, parts in self._packs_with(split)
            for start, folder in parts[0].starts_in(split)
        ]

    def _packs_with(self, split: str) -> Iterator[tuple[int, int, list[Store]]]:
        """(the members before a pack, the positions before it, its parts)."""
        members = positions = 0
        for parts in self._packs:
            if split in parts[0].info.splits:
                yield members, positions, parts
                positions += parts[0].info.splits[split]["records"]
            members += len(parts)

    def path_of(self, shard: int) -> DataPath:
        member = bisect_right(self._first_shards, shard) - 1
        return self._members[member].root / self.info.shards[shard]

    def pieces(self, name: str, columns: list[str]) -> Iterator[pa.Table]:
        if name == self.info.prompts:
            for store, first in zip(self._members, self._first_shards, strict=False):
                for piece in store.pieces(store.info.prompts, columns):
                    yield _shifted(piece, {"shard": first})
            return
        split = name.partition(" ")[0]
        for first, start, parts in self._packs_with(split):
            yield self._of_pack(parts, first, split, start, columns)

    def _of_pack(
        self, parts: list[Store], first: int, split: str, start: int, columns: list[str]
    ) -> pa.Table:
        """Its records in their source's order. `first` counts the members before it."""
        tables = []
        for number, store in enumerate(parts, first):
            table = store.table(store.info.splits[split]["index"], list({*columns, "index"}))
            shifts = {"shards": self._first_shards[number], "index": start, "group": start}
            if "prompts" in columns:
                shifts["prompts"] = self._first_prompts[number]
            tables.append(_shifted(table, shifts))
        return pa.concat_tables(tables).sort_by("index").select(columns)

    @cached_property
    def _first_prompts(self) -> list[int]:
        counts = (len(store.table(store.info.prompts, ["row"])) for store in self._members)
        return [0, *accumulate(counts)]

    def _split(self, name: str, index: str) -> dict[str, object]:
        packs = [[own.info.splits[name] for own in parts] for *_, parts in self._packs_with(name)]
        return packs[0][0] | {
            "index": index,
            "records": sum(parts[0]["records"] for parts in packs),
            "digest": _digest([part["digest"] for parts in packs for part in parts]),
        }


def _shifted(table: pa.Table, shifts: dict[str, int]) -> pa.Table:
    """A number below 0, which stands for no shard, stays as it is."""
    for name in shifts.keys() & table.column_names:
        column = table[name].combine_chunks()
        is_list = pa.types.is_list(column.type)
        numbers = (column.values if is_list else column).to_numpy()
        shifted = pa.array(np.where(numbers < 0, numbers, numbers + shifts[name]))
        column = pa.ListArray.from_arrays(column.offsets, shifted) if is_list else shifted
        table = table.set_column(table.column_names.index(name), name, column)
    return table


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
