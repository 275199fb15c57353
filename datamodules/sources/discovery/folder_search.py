"""Finds, among all that lies below a folder, what holds one split. The folder is listed once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from posixpath import dirname, relpath

from datamodules.errors import DataError
from datamodules.io.cache.indexes import SHARED_SUFFIX
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath
from datamodules.sources.account import Account
from datamodules.sources.discovery.file_kinds import is_image, is_shard
from datamodules.sources.discovery.split_names import (
    TRAIN,
    UNMARKED,
    chosen_splits,
    leave_out_split,
    split_of_folder,
)
from datamodules.sources.discovery.split_rules import RULES_FOR_FILES, Marks, Place
from datamodules.sources.discovery.tables import is_data, tables_below, top_folders
from datamodules.sources.reading import Folder, ReadOptions


@dataclass(eq=False)
class Found:
    """Each file below `top` is in an item, in `rest`, in `outside` or in the account."""

    top: DataPath
    items: list[DataPath | Folder] = field(default_factory=list)
    rest: list[str] = field(default_factory=list)  # the tables' images, and what nothing reads
    outside: list[str] = field(default_factory=list)  # images that are of no split
    account: Account = field(default_factory=Account)
    is_settled: bool = False  # names have said which split the items are of


def find_in(folder: DataPath, options: ReadOptions) -> Found:
    search = _Search(Found(folder), options)
    files = [name for name in folder.walk(keep_refused=True) if not name.endswith(SHARED_SUFFIX)]
    search.look_in("", files, above=[])
    return search.found


@dataclass
class _Search:
    """A `way` is a folder relative to the top, with its slash. Its files are relative to it."""

    found: Found
    options: ReadOptions

    def look_in(self, way: str, files: list[str], above: list[str]) -> None:
        """`above` are files outside it, relative to the top, that could hold its captions."""
        folder = self.found.top / way.rstrip("/")
        if "store.json" in files and any(name.startswith("shards/") for name in files):
            raise DataError(f"{folder} is a packed store. Use PackedDataModule (--data {folder}).")
        place, tables, inner = self._narrowed(way, Place(folder, files, self.options))
        if not tables and not inner:
            tables, inner = place.tables, [] if place.tables else _wrapper(place)
        if not tables and not inner:
            tables = tables_below(place.files, self.options)
        if not tables and {n.partition("/")[0] for n in filter(is_data, place.files)} == {"data"}:
            inner = ["data"]  # as in a Hugging Face repository

        if tables:
            self._take(way, place, tables, above)
        elif inner:
            starts = tuple(f"{name}/" for name in inner)
            above = above + [way + name for name in place.files if not name.startswith(starts)]
            for start in starts:
                inside = [
                    name.removeprefix(start) for name in place.files if name.startswith(start)
                ]
                self.look_in(way + start, inside, above)
        else:
            skipped = frozenset(top_folders(files) - top_folders(place.files))
            names = place.files + [relpath(name, way or ".") for name in above]
            self.found.items.append(Folder(folder, names, skipped, place=way))

    def _narrowed(self, way: str, place: Place) -> tuple[Place, Sequence[str], Sequence[str]]:
        """(the place without other splits, any tables that a rule knows, folders to go into)."""
        for rule in RULES_FOR_FILES:
            if self.found.is_settled:
                break
            if (marks := rule(place)) is None:
                continue
            chosen = self._select(way, place, marks)
            files = [
                name for name in place.files if marks.of_files.get(name, min(chosen)) in chosen
            ]
            place = Place(place.folder, files, place.options)
            folders = [name for name in marks.folders if marks.names[name] in chosen]
            # In cat/train/ and dog/train/, the classes lie above the split.
            are_siblings = all(folders) and len(set(map(dirname, folders))) == 1
            if marks.tables or are_siblings:
                tables = [name for name in marks.tables if marks.of_files[name] in chosen]
                return place, tables, folders
        return place, (), ()

    def _select(self, way: str, place: Place, marks: Marks) -> set[str]:
        """The marks to read. It counts the data that has others."""
        split, found = self.options.split, set(marks.names.values())
        chosen = chosen_splits(marks.names, split, place.folder)
        if split != TRAIN and found == {TRAIN}:
            first = place.folder / next(iter(marks.names))
            notice(f"{split}= finds only training data ({first}), and uses that.")
        # A lone train/ may only be a wrapper round the real splits.
        self.found.is_settled = len(found) > 1 if marks.folders else found != {UNMARKED}
        for name, mark in marks.of_files.items():
            if mark in chosen or not (is_data(name) or name in marks.tables):
                continue
            if mark == UNMARKED and is_image(name):
                self.found.outside.append(way + name)
            else:
                leave_out_split(self.found.account, mark, way + name)
        return chosen

    def _take(self, way: str, place: Place, tables: Sequence[str], above: list[str]) -> None:
        folder, taken = place.folder, set(tables)
        manifests = [name for name in tables if not is_shard(name) and "/" not in name]
        if len(manifests) > 1:
            names = ", or ".join(
                f'{self.options.split}="{folder / name}"' for name in manifests[:8]
            )
            raise DataError(
                f"{folder} holds several manifests. Name the one that you mean: {names}. Or take "
                "them all with a list or a glob."
            )
        self.found.items += [folder / name for name in tables]
        self.found.rest += [way + name for name in place.files if name not in taken] + above


def _wrapper(place: Place) -> list[str]:
    """What is left of a saved DatasetDict, or the train/train/ that an archive unpacks to."""
    data = list(filter(is_data, place.files))
    if len(tops := top_folders(data)) != 1:
        return []
    (only,) = tops
    is_doubled = only == place.folder.name and all("/" in name for name in data)
    is_wrapper = f"{only}/state.json" in place.files or (is_doubled and split_of_folder(only))
    return [only] if is_wrapper else []
