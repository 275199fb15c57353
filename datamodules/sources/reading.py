"""What a layout is given to read a file with, and what is found out about the file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from datamodules.errors import DataError
from datamodules.imaging.formats import undecodable_suffixes
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath, Storage
from datamodules.io.urls import hide_in_text
from datamodules.sources.account import EXAMPLES, Account
from datamodules.sources.wanted import Wanted

IN_A_FILE, SOUGHT = -1, -2  # offsets. A SOUGHT path is where a pattern leads, and may hold a `*`.


class NoPairs(DataError):
    """Pairs were asked for, and the data holds single images."""


class ImageRef(NamedTuple):
    """Where an image is: a file, or with an offset, a named stretch of a container."""

    path: str
    offset: int = IN_A_FILE
    length: int = -1
    height: int = 0  # 0 where the size is not known
    width: int = 0
    key: int = 0  # of an image in a container; a file's follows from its path


class Folder(NamedTuple):
    """A folder of images, as far as it is of one split."""

    root: DataPath
    files: list[str]  # relative to it. Some that could hold captions may lie above it.
    skipped: frozenset[str] = frozenset()  # its folders that are of other splits
    keyed: str = ""  # a JSON file of captions that the user has named
    place: str = ""  # where it lies in the folder that the user has named, with its slash

    def path(self, name: str) -> DataPath:
        return (self.root / name).normalized() if name.startswith("../") else self.root / name


@dataclass(frozen=True)
class ReadOptions:
    """The user's settings that bear on reading."""

    pairs: bool = False
    split: str = "train"
    columns: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    wanted: Wanted = field(default_factory=Wanted)
    prompts_only: bool = False
    layout: str | None = None
    caption_lines: str = "whole"
    expands_repeats: bool = False  # kohya's, into a record each, as states of version 1 count them
    undecodable: tuple[str, ...] = field(default_factory=undecodable_suffixes)
    # The cache knows the options by repr(), and these don't change an index.
    storage: Storage = field(default=Storage(), repr=False)
    filtered: frozenset[str] = field(default=frozenset(), repr=False)  # the columns of `filters`
    obeys_split_column: bool = field(default=False, repr=False)  # even with a filter on it

    @property
    def needs_caption(self) -> bool:
        """Whether each record's caption is to be found in one usual place."""
        return not self.wanted.prompts and self.layout != "uncaptioned"


@dataclass
class IndexInfo:
    """What is found out about a file as a whole."""

    layout: str = ""
    unit: str = "line"  # what a row's number counts; empty if it means nothing to the user
    folders: list[str] = field(default_factory=lambda: ["", "imgs", "images"])  # of the images
    account: Account = field(default_factory=Account)
    records: int = 0
    digest: str = ""  # of the targets and captions
    digests: dict[str, str] = field(default_factory=dict)  # of each other column
    paths_digests: dict[str, str] = field(default_factory=dict)  # by column of images
    targets: list[str] = field(default_factory=list)  # the names of those images
    extra_images: dict[str, bool] = field(default_factory=dict)  # by name: whether it is a mask
    has_repeats: bool = False  # by kohya's folders
    most_references: int = 0  # of one record
    absent_references: list[str] = field(default_factory=list)  # named columns that it lacks
    kinds: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # of the wanted columns
    classes: list[str] = field(default_factory=list)  # what labels count
    rankings: list[int] = field(default_factory=list)  # hashes of those with a row for each image
    layouts_taken: list[str] = field(default_factory=lambda: ["uncaptioned"])  # for `layout`
    # For a folder: (why an image there is no record, the remedy).
    why_unused: list[str] = field(default_factory=list)
    captions_file: str = ""  # a folder's, if one JSON file has them all
    partial: bool = False  # absent images are normal, and are left out
    may_vary: bool = False  # it is an object, whose code may give other captions each time
    is_read_in_place: bool = False  # offsets are into the file itself, not into the cache's copy
    shared_images: str = ""  # the name of the copy of its embedded images, if that is in index_dir
    has_splits: bool = False  # some records say which split they are of
    has_outside_paths: bool = False  # absolute ones, or with `..`
    has_decimal_commas: bool = False


@dataclass
class ReadContext:
    """One file, folder or data set as it is being read."""

    name: str
    options: ReadOptions
    # Keeps an image that was found in a cell. It takes (value, column, row, needs_size).
    embed: Callable[[Any, str, int, bool], ImageRef]
    info: IndexInfo = field(default_factory=IndexInfo)
    # In a shard, the members that a pattern's path leads to.
    find_members: Callable[[str], list[ImageRef]] | None = None

    @property
    def limits(self) -> Limits:
        return self.options.limits

    def where(self, number: int) -> str:
        return f"{self.name}, {self.info.unit or 'record'} {number}"

    def error(self, number: int, message: str) -> DataError:
        return DataError(f"{self.where(number)}: {hide_in_text(message)}")

    def leave_out(self, reason: str, numbers: Any) -> None:
        """Counts the rows with these numbers."""
        unit, file = self.info.unit or "record", self.name.rpartition("/")[2]
        examples = (f"{unit} {number} of {file}" for number in numbers[:EXAMPLES])
        self.info.account.leave_out(reason, *examples, count=len(numbers))

    def refuse_pairs(self) -> None:
        """For a layout that cannot hold them."""
        if self.options.pairs:
            raise NoPairs(
                f"{self.name} holds no pairs ({self.info.layout}). Use ImageTextDataModule."
            )
