"""Finds, among all that lies below a folder, what holds one split."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from posixpath import basename, dirname, relpath

from datamodules.errors import DataError
from datamodules.io.indexes import SHARED_SUFFIX
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath
from datamodules.io.text import head
from datamodules.sources.account import Account
from datamodules.sources.declared_splits import declared_splits, saved_arrow_files
from datamodules.sources.file_kinds import (
    CAPTION_SUFFIXES,
    MANIFEST_SUFFIXES,
    SHARD_SUFFIXES,
    is_harmless,
    is_image,
    is_shard,
    sidecar_stems,
    stem_of,
    suffix_of,
)
from datamodules.sources.layouts.columns import mentions_images
from datamodules.sources.layouts.delimited import lists_captioned_images
from datamodules.sources.records import Folder, ReadOptions
from datamodules.sources.splits import (
    TRAIN,
    UNMARKED,
    chosen_splits,
    is_only_a_split,
    leave_out_split,
    split_folders,
    split_in,
    split_of_folder,
    splits_of_images,
    splits_of_tables,
)

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
TRAINED_ON_ALL = "it also read files of other splits, or of none"


@dataclass
class Found:
    """Each file below `top` is in an item, in `rest` or in the account."""

    top: DataPath
    items: list[DataPath | Folder] = field(default_factory=list)
    rest: list[str] = field(default_factory=list)  # the items' images, and what nothing reads
    account: Account = field(default_factory=Account)
    is_settled: bool = False  # names have said which split the items are of


def find_in(folder: DataPath, options: ReadOptions) -> Found:
    search = _Search(Found(folder), options)
    files = [name for name in folder.walk(keep_refused=True) if not name.endswith(SHARED_SUFFIX)]
    search.look_in("", files, outside=[])
    return search.found


@dataclass
class _Search:
    """A `place` is a folder relative to the top, with its slash. Its files are relative to it."""

    found: Found
    options: ReadOptions

    def look_in(self, place: str, files: list[str], outside: list[str]) -> None:
        """`outside` are files above it, relative to the top, that could hold its captions."""
        folder = self.found.top / place.rstrip("/")
        if "store.json" in files and any(name.startswith("shards/") for name in files):
            raise DataError(f"{folder} is a packed store. Use PackedDataModule (--data {folder}).")
        files, declared_shards = self._of_declared_split(place, folder, files)
        tables = declared_shards or self._tables_in(folder, files)
        is_all = self.found.is_settled or not _lie_beside_splits(tables, files)
        if is_all and self._take(place, tables, files, outside):
            return
        all_files, (files, tops) = files, self._of_split_folders(place, folder, files)
        only = _top_folders(filter(_is_data, files))
        if not tops and len(only) == 1 and _is_a_wrapper(min(only), folder, files):
            tops = list(only)
        tables = sorted(set(tables) & set(files))
        if not tops and self._take(place, tables or self._tables_below(files), files, outside):
            return
        if not tops and {name.partition("/")[0] for name in filter(_is_data, files)} == {"data"}:
            tops = ["data"]  # as in a Hugging Face repository
        inside = tuple(f"{top}/" for top in tops)
        if tops:
            outside = outside + [place + name for name in files if not name.startswith(inside)]
            for top in inside:
                own = [name.removeprefix(top) for name in files if name.startswith(top)]
                self.look_in(place + top, own, outside)
            return
        files = self._of_named_images(place, folder, files)
        skipped = _top_folders(all_files) - _top_folders(files)
        files += [relpath(name, place or ".") for name in outside]
        self.found.items.append(Folder(folder, files, frozenset(skipped)))

    def _take(self, place: str, tables: list[str], files: list[str], outside: list[str]) -> bool:
        if not tables:
            return False
        folder, chosen = self.found.top / place.rstrip("/"), tables
        if not self.found.is_settled:
            marks = splits_of_tables(tables)
            chosen = self._of_split(place, folder, marks, tables)
            if any(split_in(name) in (TRAIN, UNMARKED) for name in set(tables) - set(chosen)):
                self._note_correction()
        manifests = [name for name in chosen if not is_shard(name) and "/" not in name]
        if len(manifests) > 1:
            raise DataError(
                f"{folder} holds several manifests ({', '.join(manifests[:5])}). Name the one that "
                f'you mean, as in {self.options.split}="{folder / manifests[0]}", or take them all '
                "with a list or a glob."
            )
        self.found.items += [folder / name for name in chosen]
        taken = set(tables)
        self.found.rest += [place + name for name in files if name not in taken] + outside
        return True

    def _tables_in(self, folder: DataPath, files: list[str]) -> list[str]:
        """The files that describe the folder's data, and that it holds itself."""
        if self._reads_images(files):
            return []
        own = [name for name in files if "/" not in name]
        searches: list[Callable[[], list[str]]] = [
            lambda: _metadata(own),
            lambda: [n for n in files if re.fullmatch(r"annotations/captions_[^/]*\.json", n)],
            lambda: _ending(own, ".tar"),
            lambda: _parquet_files(own, files),
            lambda: saved_arrow_files(folder, own, self.options.limits),
            lambda: self._manifests(folder, own, files),
        ]
        return next(filter(None, (search() for search in searches)), [])

    def _tables_below(self, files: list[str]) -> list[str]:
        if self._reads_images(files):
            return []
        near = sorted(name for name in files if name.count("/") == 1)
        found = _metadata(near) or _ending(near, ".tar") or _parquet_files(near, files)
        if found or any(map(is_image, files)):
            return found
        deep = sorted(files)
        return _ending(deep, ".tar") or _ending(deep, ".parquet") or _arrow_files(deep)

    def _reads_images(self, files: list[str]) -> bool:
        return self.options.layout is not None and any(map(is_image, files))

    def _manifests(self, folder: DataPath, own: list[str], files: list[str]) -> list[str]:
        stems = sidecar_stems(list(filter(is_image, files)))
        candidates = (n for n in _ending(own, *MANIFEST_SUFFIXES) if stem_of(n) not in stems)
        heads = {name: head(folder / name) for name in candidates}
        found = [name for name, text in heads.items() if mentions_images(text, self.options)]
        # With no header to vouch for it, a list of images gives way to their own caption files.
        if found or any(stem_of(name) in stems for name in _ending(files, *CAPTION_SUFFIXES)):
            return found
        return [name for name, text in heads.items() if lists_captioned_images(text)]

    def _of_declared_split(
        self, place: str, folder: DataPath, files: list[str]
    ) -> tuple[list[str], list[str]]:
        """(the files that are of no other split, the shards that a card names for this one)."""
        if self.found.is_settled:
            return files, []
        declared = declared_splits(folder, set(files), self.options.limits)
        if not any(map(_is_data, declared)):
            return files, []
        marks = {name: declared.get(name, UNMARKED) for name in files if _is_data(name)}
        marks = {name: mark for name, mark in marks.items() if basename(name) not in _METADATA}
        kept = self._of_split(place, folder, marks | declared, files)
        if any(split_in(name) in (TRAIN, UNMARKED) for name in marks.keys() - set(kept)):
            self._note_correction()
        named = sorted(name for name in kept if name in declared and name in marks)
        return kept, named if all(name.endswith((".tar", ".parquet")) for name in named) else []

    def _of_split_folders(
        self, place: str, folder: DataPath, files: list[str]
    ) -> tuple[list[str], list[str]]:
        """(the files that are of no other split, the folders to go on in)."""
        if self.found.is_settled:
            return files, []
        data = list(filter(_is_data, files))
        folders = set(map(dirname, data))
        texts = _ending(files, *MANIFEST_SUFFIXES, *CAPTION_SUFFIXES, *SHARD_SUFFIXES)
        has_text = any("/" in name and not is_harmless(name) for name in texts)
        classes = [own for own in folders if "/" not in own and self.options.layout == "classes"]
        top_of = split_folders(folders, may_be_classes=not has_text, classes=classes)
        marks = {top: split_of_folder(top) for top in sorted(set(top_of.values()))}
        if not any(marks.values()):
            return files, []

        chosen = chosen_splits(marks, self.options.split, folder)
        tops = [top for top, mark in marks.items() if mark in chosen]
        self._warn_of_training_data(folder, marks)
        self.found.is_settled = len(set(marks.values())) > 1
        if UNMARKED in marks.values() or not all(map(_was_a_split, marks)):
            self._note_correction()
        others = {top: mark for top, mark in marks.items() if mark not in chosen}
        kept, stems = [], {stem_of(name) for name in data}
        for name in files:
            top = top_of.get(dirname(name))
            if top is None:
                top = next((own for own in marks if own and name.startswith(f"{own}/")), "")
            if top not in others or not (top or _is_data(name) or stem_of(name) in stems):
                kept.append(name)
            elif _is_data(name):
                self._leave_out(place + name, others[top])
        # In cat/train/ and dog/train/, the classes lie above the split.
        are_siblings = all(tops) and len(set(map(dirname, tops))) == 1
        return kept, tops if are_siblings else []

    def _of_named_images(self, place: str, folder: DataPath, files: list[str]) -> list[str]:
        marks = {} if self.found.is_settled else splits_of_images(list(filter(is_image, files)))
        if not marks:
            return files
        self._note_correction()
        kept = self._of_split(place, folder, marks, files)
        gone = set(map(stem_of, marks.keys() - set(kept)))
        return [name for name in kept if stem_of(name) not in gone]

    def _of_split(
        self, place: str, folder: DataPath, marks: dict[str, str], files: list[str]
    ) -> list[str]:
        """The files that are of the wanted split, or that have no mark at all."""
        chosen = chosen_splits(marks, self.options.split, folder)
        self._warn_of_training_data(folder, marks)
        self.found.is_settled = set(marks.values()) != {UNMARKED}
        for name, mark in marks.items():
            if mark not in chosen and (_is_data(name) or not is_harmless(name)):
                self._leave_out(place + name, mark)
        return [name for name in files if name not in marks or marks[name] in chosen]

    def _leave_out(self, name: str, mark: str) -> None:
        leave_out_split(self.found.account, mark, name)
        if mark:
            self.found.account.found_split(mark)

    def _note_correction(self) -> None:
        if self.options.split == TRAIN:
            self.found.account.corrected(TRAINED_ON_ALL)

    def _warn_of_training_data(self, folder: DataPath, marks: dict[str, str]) -> None:
        if self.options.split != TRAIN and set(marks.values()) == {TRAIN}:
            name = folder / next(iter(marks))
            notice(f"{self.options.split}= finds only training data ({name}), and uses that.")


def _was_a_split(top: str) -> bool:
    """In release 0.1.0."""
    return bool(re.fullmatch("(train|val|eval|dev|test)(ing|id|idation)?", top.lower()))


def _is_data(name: str) -> bool:
    """Whether it shows that its folder holds records."""
    return is_image(name) or is_shard(name) or name.endswith((".jsonl", *_METADATA))


def _lie_beside_splits(tables: list[str], files: list[str]) -> bool:
    """As 0.tar does beside test/0.tar."""
    if not tables or not all(map(is_shard, tables)) or _metadata(tables):
        return False
    return any(map(is_only_a_split, _top_folders(filter(is_shard, files))))


def _is_a_wrapper(only: str, folder: DataPath, files: list[str]) -> bool:
    """What is left of a saved DatasetDict, or the train/train/ that an archive unpacks to."""
    is_doubled = only == folder.name and not any("/" not in n for n in filter(_is_data, files))
    return f"{only}/state.json" in files or (is_doubled and bool(split_of_folder(only)))


def _ending(names: Iterable[str], *suffixes: str) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes)]


def _top_folders(names: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in names if "/" in name}


def _metadata(names: list[str]) -> list[str]:
    """One for each folder that has any."""
    best: dict[str, str] = {}
    for kind in _METADATA:
        best = {dirname(name): name for name in names if basename(name) == kind} | best
    return [best[folder] for folder in sorted(best)]


def _parquet_files(names: list[str], files: list[str]) -> list[str]:
    """Without those that img2dataset leaves beside each folder of images, which hold none."""
    if not (found := _ending(names, ".parquet")):
        return []
    folders = {dirname(name) for name in files if suffix_of(name) != ".parquet"}
    with_logs = any(is_harmless(name) and stem_of(name) in folders for name in found)
    return [name for name in found if not (with_logs and is_harmless(name))]


def _arrow_files(names: list[str]) -> list[str]:
    return [name for name in _ending(names, ".arrow") if not is_harmless(name)]
