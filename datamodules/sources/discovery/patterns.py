"""From what the user wrote, with any braces and wildcards, to the paths that it means."""

import os
from itertools import islice

from braceexpand import braceexpand

from datamodules.errors import DataError
from datamodules.io.storage import DataPath, Storage, versions_of

_MOST_PATHS = 1_000_000


def expand(given: str | os.PathLike[str], storage: Storage) -> list[DataPath]:
    """Whatever exists is a name, not a pattern, even with brackets or braces in it."""
    path, only_folders = DataPath.of(given, storage), os.fspath(given).endswith("/")
    if _is_a_name(path) and path.exists():
        return [path]
    fixed, rest = path.parent, path.name
    while not _is_a_name(fixed):
        fixed, rest = fixed.parent, f"{fixed.name}/{rest}"
    found, patterns = [], _without_braces(rest, path)
    if path.url:  # all at once
        versions_of([fixed / own for own in patterns if not has_pattern(own)])
    for pattern in patterns:
        matches = [(fixed / match).normalized() for match in fixed.glob(pattern)]
        matches = [match for match in matches if not only_folders or match.is_folder()]
        if not matches and len(patterns) > 1:
            raise DataError(
                f"{fixed / pattern}: no such file, though {path.name} takes it in. Narrow the "
                "range, or use * to take what there is."
            )
        found += matches
    if not found and path.url and path.exists():
        return [path]
    if not found:
        raise DataError(f"{path}: no such file or folder, and no match as a glob. Check the path.")
    return found


def has_pattern(text: str) -> bool:
    return any(mark in text for mark in "*?[{")


def _is_a_name(path: DataPath) -> bool:
    """A server is asked only of brackets, since it may refuse to say what it lacks."""
    if path.url and not has_pattern(path.url.path):
        return True
    if path.url and has_pattern(path.url.path.replace("[", "")):
        return False
    return path.exists()


def _without_braces(pattern: str, path: DataPath) -> list[str]:
    try:
        patterns = list(islice(braceexpand(pattern, escape=False), _MOST_PATHS + 1))
    except ValueError:  # a brace is not closed
        return [pattern]
    if len(patterns) > _MOST_PATHS:
        raise DataError(f"{path} names over {_MOST_PATHS:,} files. Narrow the range.")
    return patterns
