"""Which records a run has seen, in a form that outlasts changes to the data.

A state holds a *roster*: the training records' keys in blocks, which records were in use, and how
often each had come in the epoch. Keys are unique only within a folder, since two data sets may each
have a 0.png. A folder is known by the end of its path, or else by a few of its captions.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from datamodules.datasets.split import Split
from datamodules.plan.encoding import as_text, counts_as_text, counts_from_text, from_text
from datamodules.plan.key_blocks import Blocks, cut, matches, span_for
from datamodules.plan.position import Seen
from datamodules.sources.keys import hash_of

SavedRoster = Mapping[str, Any]

_SAMPLES = 8  # records of each folder whose captions tell it from another
_MOST_COMPARED = 20_000  # of a source's records that have the key of some sample
_DEEPEST = 64  # names in a path
_TYPES = (np.uint64, np.int32, np.int32)  # of the fields of Blocks


class Folder(NamedTuple):
    """The records of one source whose paths start at one place."""

    source: int
    path: str  # in a state, this too is a hash in hexadecimal, of the path's last names
    name: str  # its last one, which only decides between equals
    buckets: str
    samples: dict[str, str]  # {a record's key: its first caption}


class Changes(NamedTuple):
    seen: Seen  # for today's records
    added: int
    removed: int
    span: int  # the two counts are exact if this is 1
    # What was seen of the records that are absent, should they return.
    gone: tuple[SavedRoster, ...]

    def __str__(self) -> str:
        rough = f", counted in blocks of about {self.span:,}" if self.span > 1 else ""
        return f"{self.added:,} records added and {self.removed:,} removed{rough}"


class Roster:
    """Of the training splits' sources, end to end."""

    def __init__(self, splits: Sequence[Split]) -> None:
        self._splits = splits
        self.lengths = [len(split.source) for split in splits]

    def saved(
        self, seen: Seen, gone: Sequence[SavedRoster], *, whole_paths: bool, names: bool
    ) -> SavedRoster:
        """Without `whole_paths` and the folders' `names`, it is the same wherever the data lies."""
        depth = _DEEPEST if whole_paths else self._telling_depth
        depth = max([depth, *(own["depth"] for own in gone)])
        return self._saved_records | {
            "depth": depth,
            "folders": [
                list(own._replace(path=_tail(own.path, depth), name=own.name * names))
                for own in self._folders
            ],
            "seen": counts_as_text(np.concatenate(seen)),
        }

    @cached_property
    def _telling_depth(self) -> int:
        """How many names at the end of a path tell the folders apart."""
        paths = {own.path for own in self._folders}
        depths = (n for n in range(_DEEPEST) if len({_tail(own, n) for own in paths}) == len(paths))
        return next(depths, _DEEPEST)

    def changes_since(self, roster: SavedRoster, gone: Sequence[SavedRoster]) -> Changes:
        is_found = np.zeros(sum(self.lengths), bool)
        seen, still_gone, stayed = np.zeros(len(is_found), np.uint32), [], 0
        for saved in (roster, *gone):
            blocks, counts = _blocks_in(saved), counts_from_text(saved["seen"])
            found, positions = self._find(saved, is_found)
            earlier = blocks.records_in(found)
            seen[positions], is_found[positions] = counts[earlier], True
            if saved is roster:
                was_used = counts_from_text(saved["used"]).astype(bool)
                stayed = int(np.count_nonzero(was_used[earlier] & self._is_used()[positions]))
            counts[earlier] = 0
            if len(lost := np.flatnonzero(np.maximum.reduceat(counts, blocks.starts))):
                rest = _as_saved(Blocks(*(own[lost] for own in blocks)))
                rest |= {name: saved[name] for name in ("span", "depth", "folders")}
                still_gone.append(rest | {"seen": counts_as_text(counts[blocks.records_in(lost)])})
        by_source = np.split(seen.astype(np.min_scalar_type(seen.max())), np.cumsum(self.lengths))
        added = sum(len(split.records) for split in self._splits) - stayed
        removed = int(np.count_nonzero(was_used)) - stayed
        return Changes(by_source[:-1], added, removed, roster["span"], tuple(still_gone))

    def _find(self, saved: SavedRoster, is_taken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(the saved blocks that are here, the positions of their records)."""
        now = self._blocks(saved["span"])
        earlier_folders = self._earlier_folders(
            [Folder(*own) for own in saved["folders"]], saved["depth"]
        )
        folders = np.where(is_taken[now.starts], -1, earlier_folders[now.folders])
        found, here = matches(_blocks_in(saved), now._replace(folders=folders))
        return found, now.records_in(here)

    def _earlier_folders(self, then: list[Folder], depth: int) -> np.ndarray:
        """For each of today's folders, the number that it had, or -1. Likeliest pairs go first."""
        by_path, (same_keys, same_captions) = defaultdict(list), self._votes(then)
        for earlier, folder in enumerate(then):
            by_path[folder.path].append(earlier)
        unmoved = {
            (old, new)
            for new, own in enumerate(self._folders)
            for old in by_path[_tail(own.path, depth)]
        }

        def likeness(pair: tuple[int, int]) -> tuple[int, ...]:
            old, new = then[pair[0]], self._folders[pair[1]]
            votes = (pair in unmoved, same_captions[pair], same_keys[pair])
            return (
                *votes,
                old.name == new.name,
                old.buckets == new.buckets,
                old.source == new.source,
            )

        moved = {pair for pair, count in same_captions.items() if 2 * count > same_keys[pair]}
        numbers, taken = np.full(len(self._folders), -1), set()
        for old, new in sorted(sorted(unmoved | moved), key=likeness, reverse=True):
            if numbers[new] < 0 and old not in taken:
                numbers[new] = old
                taken.add(old)
        return numbers

    def _votes(self, then: list[Folder]) -> tuple[Counter[Any], Counter[Any]]:
        """By (earlier folder, today's): the samples found, and those with the same caption."""
        samples = defaultdict(list)
        for earlier, folder in enumerate(then):
            for digits, caption in folder.samples.items():
                samples[int(digits, 16)].append((earlier, caption))
        same_keys, same_captions = set(), set()
        for split, (starts, folders) in zip(self._splits, self._files, strict=True):
            keys = split.source.keys()
            found = np.flatnonzero(np.isin(keys, np.array(list(samples), np.uint64)))
            for index in found[:_MOST_COMPARED].tolist():
                key, caption = int(keys[index]), _caption_of(split, index)
                later = int(folders[starts.searchsorted(index, "right") - 1])
                same_keys |= {(earlier, later, key) for earlier, _ in samples[key]}
                same_captions |= {
                    (old, later, key) for old, own in samples[key] if own == caption != ""
                }
        return Counter(own[:2] for own in same_keys), Counter(own[:2] for own in same_captions)

    @cached_property
    def _saved_records(self) -> dict[str, Any]:
        span = span_for(sum(self.lengths))
        return _as_saved(self._blocks(span)) | {
            "span": span,
            "used": counts_as_text(self._is_used().view(np.uint8)),
        }

    def _is_used(self) -> np.ndarray:
        is_used = np.zeros(sum(self.lengths), bool)
        for part, split in zip(
            np.split(is_used, np.cumsum(self.lengths)), self._splits, strict=False
        ):
            part[split.records.indices] = True
        return is_used

    def _blocks(self, span: int) -> Blocks:
        sources = zip(self._splits, self._files, strict=True)
        blocks = [cut(split.source.keys(), *files, span) for split, files in sources]
        return Blocks(*map(np.concatenate, zip(*blocks, strict=True)))

    @cached_property
    def _files(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each source: (where each of its files begins, the number of the file's folder)."""
        numbers, files = dict[tuple[int, str], int](), []
        for source, split in enumerate(self._splits):
            starts, paths = zip(*split.source.file_starts(), strict=True)
            folders = [numbers.setdefault((source, path), len(numbers)) for path in paths]
            files.append((np.array(starts), np.array(folders)))
        return files

    @cached_property
    def _folders(self) -> list[Folder]:
        folders = dict[int, Folder]()
        for source, (split, (starts, numbers)) in enumerate(
            zip(self._splits, self._files, strict=True)
        ):
            keys, buckets = split.source.keys(), _hash(repr(split.records.sizes))
            by_file = np.split(
                split.records.indices, split.records.indices.searchsorted(starts[1:])
            )
            for (_, path), number, indices in zip(
                split.source.file_starts(), numbers, by_file, strict=True
            ):
                samples = folders.setdefault(
                    number, Folder(source, path, _tail(path, 1), buckets, {})
                ).samples
                for index in indices[:: len(indices) // _SAMPLES or 1][: _SAMPLES - len(samples)]:
                    samples[f"{keys[index]:x}"] = _caption_of(split, int(index))
        return list(folders.values())


def _hash(text: str) -> str:
    return f"{hash_of(text.encode(errors='replace')):x}"


def _tail(path: str, depth: int) -> str:
    return _hash("/".join(path.split("/")[::-1][:depth]))


def _caption_of(split: Split, index: int) -> str:
    """Its hash, or "" if it says nothing of which image this is, as a class's name doesn't."""
    caption = "" if split.source.fields.has_labels else split.source.first_caption(index)
    return caption and _hash(caption)


def _as_saved(blocks: Blocks) -> dict[str, Any]:
    return {"blocks": list(map(as_text, blocks))}


def _blocks_in(saved: SavedRoster) -> Blocks:
    return Blocks(*map(from_text, saved["blocks"], _TYPES))
