"""Which split a file belongs to, by its name and those of its folders.

The words are those of Hugging Face's `datasets`. It takes "test_tube" for a split wherever it
stands, which for class folders and single images would lose most of the data, so here such a name
needs more to back it.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from posixpath import basename, dirname

from datamodules.errors import DataError
from datamodules.sources.account import Account

TRAIN, UNMARKED = "train", ""
_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("holdout", "heldout"), "holdout"),
}
HELD_OUT = set(_SPLIT_OF.values()) - {TRAIN}
_KEYWORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_OF)})(?![a-z])")
_FILLERS = {"set", "data", "dataset", "split", "images", "image", "imgs", "img", "files", "my"}
_RUN_TOGETHER = re.compile(r"(?<=[a-z])(?=[A-Z]|(?:set|data|images)$)")
_SHARDED = re.compile(r"(.+)-\d{5}-of-\d{5}.*\..*")


class NoTrainingSplit(DataError):
    """All that a folder holds is held out."""

    def __init__(self, message: str, found: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.found = sorted(found)


def split_in(name: str) -> str:
    """By the first word of a split that it holds."""
    match = _KEYWORD.search(name.lower())
    return _SPLIT_OF[match[1]] if match else UNMARKED


def split_of_folder(folder: str) -> str:
    """A folder's words may also be run together, as in "trainA" and "testset"."""
    return split_in(_spaced(basename(folder)))


def usual_name(split: str) -> str:
    return _SPLIT_OF.get(split.lower(), split)


def is_only_a_split(name: str) -> bool:
    """Whether it only names a split: "val2014" does, and "test_tube" or "10_test" does not."""
    return bool(split_of_folder(name)) and not _other_words(name) and not re.match(r"\d+_", name)


def splits_of_tables(names: Collection[str]) -> dict[str, str]:
    """For manifests and shards. In data/NAME-00000-of-00001.parquet, a split has any name."""
    sharded = {name: _SHARDED.fullmatch(basename(name)) for name in names}
    own = {name: usual_name(match[1]) if match else UNMARKED for name, match in sharded.items()}
    if TRAIN in (exact := set(own.values())):  # validation_unique will do for validation
        loose = {mark: split_in(mark) for mark in exact if split_in(mark) not in exact}
        return {name: loose.get(mark) or mark for name, mark in own.items()}
    return {name: split_in(basename(name)) for name in names}


def splits_of_images(names: Collection[str]) -> dict[str, str]:
    """The splits in names such as train_0.png. Empty unless most images are named so."""
    marks = {name: split_in(basename(name)) for name in names}
    found = [mark for mark in marks.values() if mark]
    return marks if 2 * len(found) > len(names) and {TRAIN} < set(found) else {}


def split_folders(
    folders: Collection[str], *, may_be_classes: bool = False, classes: Collection[str] = ()
) -> dict[str, str]:
    """For each folder of data, the outermost one above it that is a split's, or "".

    `classes` are known to be none.
    """
    ignored = set(classes)
    while True:
        tops = {folder: _outermost(folder, ignored) for folder in folders}
        if not (unlikely := _unlikely_splits(tops, may_be_classes)):
            return tops
        ignored |= unlikely


def chosen_splits(
    marks: Mapping[str, str], wanted: str, where: object, instead: str = ""
) -> set[str]:
    """Which of the marks to read. Naming one of their keys, or `instead`, would take that data."""
    found = set(marks.values())
    if wanted in found:
        return {wanted}
    if wanted == TRAIN and found - HELD_OUT:
        return found - HELD_OUT
    if wanted == "val" and "test" in found:
        return {"test"}
    if wanted != TRAIN and len(found) == 1:
        return found
    first = next((name for name, mark in marks.items() if mark != TRAIN and name), "")
    option = wanted if wanted in (TRAIN, "val", "test") else TRAIN
    message = (
        f"{where} has no {wanted} split (found {', '.join(sorted(filter(None, found)))}). Name "
        f'the data that you mean, as in {option}="{where}/{instead or first}".'
    )
    raise NoTrainingSplit(message, found) if wanted == TRAIN else DataError(message)


def reason_for_split(mark: str) -> tuple[str, str]:
    """(why data with this mark is left out, the remedy). Nobody expects training data elsewhere."""
    if mark == UNMARKED:
        return "outside the splits", "To read them too, name them in a list."
    return "" if mark == TRAIN else f"of the {mark} split", ""


def leave_out_split(
    account: Account, mark: str, *examples: str, count: int = 1, remedy: str = ""
) -> None:
    reason, usual_remedy = reason_for_split(mark)
    account.leave_out(
        reason,
        *examples,
        remedy=usual_remedy and (remedy or usual_remedy),
        count=count * bool(reason),
    )
    if mark:
        account.found_split(mark)


def _spaced(name: str) -> str:
    return _RUN_TOGETHER.sub(" ", name).lower()


def _other_words(name: str) -> tuple[str, ...]:
    words = re.findall(r"[^\W\d_]+", _KEYWORD.sub(" ", _spaced(name)))
    return tuple(word for word in words if word not in _FILLERS)


def _outermost(folder: str, ignored: set[str]) -> str:
    parts = folder.split("/")
    for depth, part in enumerate(parts, 1):
        named = {_SPLIT_OF[word] for word in _KEYWORD.findall(_spaced(part))}
        if len(named) == 1 and (top := "/".join(parts[:depth])) not in ignored:
            return top
    return ""


def _unlikely_splits(tops: Mapping[str, str], may_be_classes: bool) -> set[str]:
    marks = {top: split_of_folder(top) for top in tops.values() if top}
    unmarked = [folder for folder, top in tops.items() if not top]
    are_like_classes = may_be_classes and marks.keys() <= tops.keys()
    if not unmarked and len(set(marks.values())) > 1 and not are_like_classes:
        return set()
    if unmarked and set(marks.values()) == {TRAIN}:
        # Beside bus/ and car/, train/ is a class or a topic. Beside kohya's reg/, it is no split.
        others = {folder.partition("/")[0] for folder in unmarked}
        is_kohya = all(re.search(r"(^|/)\d+_", folder) for folder in unmarked)
        if are_like_classes or is_kohya or (len(others) > 1 and marks.keys() <= tops.keys()):
            return set(marks)
    # Two names that differ only in the split, such as coco_train and coco_val, back each other.
    twins: dict[tuple[str, ...], set[str]] = {}
    for path in (*marks, *(folder.partition("/")[0] for folder in unmarked)):
        key = (dirname(path), *_other_words(basename(path)))
        twins.setdefault(key, set()).add(marks.get(path, UNMARKED))

    def is_unlikely(top: str) -> bool:
        name = basename(top)
        if is_only_a_split(name):
            return False
        if re.match(r"\d+_", name):
            return True
        if len(twins[dirname(top), *_other_words(name)]) > 1:
            return False
        return may_be_classes or not unmarked or marks[top] == TRAIN

    return set(filter(is_unlikely, marks))
