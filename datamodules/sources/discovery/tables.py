"""Which of a folder's files are its manifests or shards."""

import re
from collections.abc import Callable, Iterable
from posixpath import basename, dirname

from datamodules.io.files.text import head
from datamodules.io.storage import DataPath
from datamodules.sources.discovery.data_cards import saved_arrow_files
from datamodules.sources.discovery.file_kinds import (
    CAPTION_SUFFIXES,
    MANIFEST_SUFFIXES,
    is_harmless,
    is_image,
    is_shard,
    sidecar_stems,
    stem_of,
    suffix_of,
)
from datamodules.sources.layouts.delimited import lists_captioned_images
from datamodules.sources.layouts.registry import LAYOUTS
from datamodules.sources.reading import ReadOptions
from datamodules.sources.tables.names import mentions_images

METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def tables_in(folder: DataPath, files: list[str], options: ReadOptions) -> list[str]:
    """The tables that the folder holds itself, by the first rule that finds any."""
    if _reads_images(files, options):
        return []
    near = [name for name in files if "/" not in name]
    rules: list[Callable[[], list[str]]] = [
        lambda: _metadata(near),
        lambda: [n for n in files if re.fullmatch(r"annotations/captions_[^/]*\.json", n)],
        lambda: ending_in(near, ".tar"),
        lambda: _parquet_files(near, files),
        lambda: saved_arrow_files(folder, near, options.limits),
        lambda: ending_in(near, *(layout.suffix for layout in LAYOUTS if layout.suffix)),
        lambda: _manifests(folder, near, files, options),
    ]
    return next(filter(None, (rule() for rule in rules)), [])


def tables_below(files: list[str], options: ReadOptions) -> list[str]:
    if _reads_images(files, options):
        return []
    near = sorted(name for name in files if name.count("/") == 1)
    found = _metadata(near) or ending_in(near, ".tar") or _parquet_files(near, files)
    if found or any(map(is_image, files)):
        return found
    deep = sorted(files)
    arrow_files = [name for name in ending_in(deep, ".arrow") if not is_harmless(name)]
    return ending_in(deep, ".tar") or ending_in(deep, ".parquet") or arrow_files


def is_data(name: str) -> bool:
    """Whether it shows that its folder holds records."""
    return is_image(name) or is_shard(name) or name.endswith((".jsonl", *METADATA))


def ending_in(names: Iterable[str], *suffixes: str) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes)]


def top_folders(names: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in names if "/" in name}


def _reads_images(files: list[str], options: ReadOptions) -> bool:
    return options.layout is not None and any(map(is_image, files))


def _manifests(
    folder: DataPath, near: list[str], files: list[str], options: ReadOptions
) -> list[str]:
    stems = sidecar_stems(list(filter(is_image, files)))
    candidates = (
        name for name in ending_in(near, *MANIFEST_SUFFIXES) if stem_of(name) not in stems
    )
    heads = {name: head(folder / name) for name in candidates}
    found = [name for name, text in heads.items() if mentions_images(text, options)]
    # With no header to vouch for it, a list of images gives way to their own caption files.
    if found or any(stem_of(name) in stems for name in ending_in(files, *CAPTION_SUFFIXES)):
        return found
    return [name for name, text in heads.items() if lists_captioned_images(text)]


def _metadata(names: list[str]) -> list[str]:
    """One for each folder that has any."""
    best: dict[str, str] = {}
    for kind in METADATA:
        best = {dirname(name): name for name in names if basename(name) == kind} | best
    return [best[folder] for folder in sorted(best)]


def _parquet_files(names: list[str], files: list[str]) -> list[str]:
    """Without those that img2dataset leaves beside each folder of images, which hold none."""
    if not (found := ending_in(names, ".parquet")):
        return []
    folders = {dirname(name) for name in files if suffix_of(name) != ".parquet"}
    with_logs = any(is_harmless(name) and stem_of(name) in folders for name in found)
    return [name for name in found if not (with_logs and is_harmless(name))]
