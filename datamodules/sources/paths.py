"""Whole columns of paths at once."""

import posixpath
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.sources.discovery.file_kinds import is_image, stem_of


def contains(texts: pa.StringArray, part: bytes) -> bool:
    """Whether any of them may. It is far quicker than asking each."""
    _, offsets, data = texts.buffers()
    if not data or not len(texts):
        return False
    ends = np.frombuffer(offsets, np.int32)
    return part in data[ends[texts.offset] : ends[texts.offset + len(texts)]].to_pybytes()


def leads_outside(paths: pa.StringArray) -> bool:
    """Whether any may be absolute, or other than the plainest way to its file."""
    is_absolute = pc.any(pc.starts_with(paths, "/")).as_py()
    return bool(is_absolute) or contains(paths, b"./") or contains(paths, b"//")


def split_at_last(texts: pa.StringArray, mark: str) -> tuple[pa.StringArray, pa.StringArray]:
    """(up to and with the last mark, after it). A text with no mark is all of the second."""
    parts = pc.split_pattern(texts, mark, max_splits=1, reverse=True)
    starts, pieces = parts.offsets.to_numpy(), parts.flatten()
    first = pc.binary_join_element_wise(pieces.take(starts[:-1]), "", mark)
    return pc.if_else(np.diff(starts) > 1, first, ""), pieces.take(starts[1:] - 1)


def for_each_distinct(texts: pa.StringArray, change: Callable[[str], str]) -> pa.StringArray:
    encoded = texts.dictionary_encode()
    changed = pa.array(map(change, encoded.dictionary.to_pylist()), pa.string())
    return changed.take(encoded.indices)


def with_folders_changed(paths: pa.StringArray, change: Callable[[str], str]) -> pa.StringArray:
    """`change` gets and gives a folder with its slash, or ""."""
    folders, names = split_at_last(paths, "/")
    return pc.binary_join_element_wise(for_each_distinct(folders, change), names, "")


def normalized(folder: str) -> str:
    """With its slash, and without any `.` or `..` that can be resolved."""
    if "://" in folder:
        scheme, _, rest = folder.partition("://")
        return f"{scheme}://{posixpath.normpath(rest)}/"
    return f"{posixpath.normpath(folder).rstrip('/')}/".removeprefix("./")


def without_secrets(paths: pa.StringArray) -> pa.StringArray:
    if not contains(paths, b"://"):
        return paths
    paths = pc.replace_substring_regex(paths, r"^(\w+://[^?]*)\?.*", r"\1")
    login = r"^(https?://)[^/]*@|^(\w+://)[^/\[]*:(?:[^/]*|\d*[^\d/][^@]*)@"
    return pc.replace_substring_regex(paths, login, r"\1\2")


def images_like(pattern: str, names: Sequence[str]) -> list[str]:
    """The names that a pattern with `*` fits, with 2 before 10. A last `.*` is any suffix."""
    start, found = pattern.partition("*")[0], []
    any_suffix = pattern.endswith(".*")
    parts = pattern.removesuffix(".*").split("*")
    for at in range(bisect_left(names, start), len(names)):
        if not names[at].startswith(start):
            break
        name = stem_of(names[at]) if any_suffix else names[at]
        fits = (
            re.fullmatch("[^/]*".join(map(re.escape, parts)), name)
            if parts[1:]
            else [name] == parts
        )
        found += [names[at]] * bool(fits and is_image(names[at]))
    return sorted(found, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))


def with_normal_folders(paths: pa.StringArray) -> pa.StringArray:
    return with_folders_changed(paths, normalized) if contains(paths, b"./") else paths
