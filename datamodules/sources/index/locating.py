"""Finds the folder that an index's paths start from, and the files that its patterns lead to."""

import posixpath
from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.io.failures import MissingFile, UnusableFile
from datamodules.io.remote.files import WEB_LINKS
from datamodules.io.storage import DataPath, list_folders_of
from datamodules.io.threads import REQUESTS_AT_ONCE, map_in_threads
from datamodules.io.urls import is_url
from datamodules.sources.account import NAMES
from datamodules.sources.index.mapped import FIRST_IMAGE, ImageColumn, IndexedFile
from datamodules.sources.keys import hash_of
from datamodules.sources.paths import images_like
from datamodules.sources.reading import SOUGHT, ImageRef
from datamodules.sources.tables.images import as_column, by_row
from datamodules.sources.tables.records import EXTRA_IMAGE


def locate_images(indexed: IndexedFile, base: DataPath) -> None:
    """Chooses, among the layout's usual folders under `base`, the one that holds the images."""
    indexed.root, columns = base, indexed.image_columns
    if indexed.info.is_read_in_place:
        indexed.is_remote = is_url(indexed.name)
        return
    rows = np.unique(np.linspace(0, len(indexed) - 1, 1000).astype(int))
    paths = _paths(indexed, FIRST_IMAGE, rows)
    indexed.is_remote = any(map(is_url, paths)) or (base.threads > 0 and len(paths) > 0)
    indexed.is_remote |= bool(indexed.info.shared_images) and is_url(base.storage.index_dir or "")
    if len(paths) == len(rows):
        indexed.root = _root_of(indexed, paths, base)
    for name in dict.fromkeys(column.name for column in columns[len(indexed.info.targets) :]):
        _seek(indexed, name)
        column = ImageColumn(name, 0 if name == "references" else None)
        present = np.flatnonzero(indexed.refs(column).is_valid())
        paths = _paths(indexed, column, present[:: max(1, len(present) // 1000)])
        if paths and not _has_any(indexed, indexed.root, paths):
            raise _none_found(indexed, name, paths[0])


def _paths(indexed: IndexedFile, column: ImageColumn, rows: np.ndarray) -> list[str]:
    """Of the images in these rows that have files of their own."""
    is_wanted = np.zeros(len(indexed), bool)
    is_wanted[rows] = True
    refs = indexed.refs(column).filter(is_wanted).to_pylist()  # `take` would copy the whole column
    return [ref["path"] for ref in refs if ref["offset"] < 0]


def _root_of(indexed: IndexedFile, paths: list[str], base: DataPath) -> DataPath:
    roots = [(base / folder).normalized() for folder in indexed.info.folders]
    # Where each look is a request, one image is sought in all folders before any more are.
    for sample in [paths[:1], paths[::10], paths] if indexed.is_remote else [paths]:
        for root in roots:
            if _has_any(indexed, root, sample):
                return root
    expected = roots[0] / paths[0]
    remedy = "Set image_root to the folder that its paths start from."
    if expected.is_link and not base.storage.web_links:
        remedy = f"It lists URLs. {WEB_LINKS}"
    elif indexed.name.endswith("/train_anno.jsonl"):
        remedy = "Use train_anno_realease_repath.jsonl, whose paths match JourneyDB's archives."
    elif not indexed.is_remote and (likely := _folders_with(base, paths[0])):
        options = ", or ".join(f'image_root="{folder}"' for folder in likely)
        remedy = f"If its paths start there, pass {options}."
    raise DataError(
        f"{indexed.name}: none of its images was found. The first should be {expected}. {remedy}"
    )


def _has_any(indexed: IndexedFile, root: DataPath, paths: list[str]) -> bool:
    def is_there(path: str) -> bool:
        return (root / path).is_file()

    threads = REQUESTS_AT_ONCE if indexed.is_remote else 0
    return is_there(paths[0]) or any(map_in_threads(is_there, paths[1:], threads, waits=True))


def _folders_with(base: DataPath, path: str) -> list[DataPath]:
    """The folders near the manifest in which this path leads to a file."""
    roots = []
    for near in (base, base.parent):
        with suppress(UnusableFile):
            roots += [near, *(near / name for name in near.listing().folders[:100])]
        if found := [root for root in dict.fromkeys(roots) if (root / path).is_file()]:
            return found[:8]
    return []


def _seek(indexed: IndexedFile, name: str) -> None:
    """Replaces each SOUGHT path in a column by the files that it stands for."""
    column, is_list = indexed.table[name], name == "references"
    images = pc.list_flatten(column) if is_list else column
    if pc.min(pc.struct_field(images, "offset")).as_py() != SOUGHT:
        return
    refs = [ImageRef(**ref) for ref in images.to_pylist()]
    list_folders_of(indexed.root / ref.path for ref in refs if ref.offset == SOUGHT)

    @cache
    def names_in(folder: str) -> list[str]:
        with suppress(MissingFile):
            return (indexed.root / folder).listing().files
        return []

    def files_for(ref: ImageRef) -> list[ImageRef]:
        folder, slash, pattern = ref.path.rpartition("/")
        if ref.offset != SOUGHT:
            return [ref]
        if "*" not in pattern:
            return [ImageRef(ref.path)] * (indexed.root / ref.path).is_file()
        return [ImageRef(folder + slash + file) for file in images_like(pattern, names_in(folder))]

    found = list(map_in_threads(files_for, refs, indexed.root.threads, waits=True))
    if is_list:
        parents = pc.list_parent_indices(column).to_numpy().repeat(list(map(len, found)))
        if not len(parents):
            raise _none_found(indexed, name, refs[0].path)
        column = by_row(len(indexed), parents, as_column(ref for files in found for ref in files))
        if lacking := len(indexed) - len(set(parents.tolist())):
            which = f"{lacking:,} records of {indexed.name}"
            indexed.info.account.note(f"The patterns find no reference for {NAMES}.", which)
        indexed.info.most_references = int(np.bincount(parents).max())
    else:
        for files in (files for files in found if len(files) > 1):
            raise DataError(
                f"{indexed.name}: the pattern of extra_images fits both {files[0].path} and "
                f"{files[1].path}. Narrow it, or remove one of them."
            )
        # One that is not there is a bad record, like any missing file.
        pairs = zip(found, refs, strict=True)
        column = as_column(files[0] if files else ImageRef(ref.path) for files, ref in pairs)
    indexed.found_images[name] = column
    indexed.info.paths_digests[name] = f"{hash_of(repr(found)):x}"
    names = [[posixpath.basename(ref.path) for ref in files] for files in found]
    indexed.info.digests[name] = f"{hash_of(repr(names)):x}"


def _none_found(indexed: IndexedFile, column: str, first: str) -> DataError:
    what, remedy = f'"{column.removeprefix(EXTRA_IMAGE)}" images', "Correct extra_images"
    if column == "references":
        what, remedy = (
            "references",
            'Correct references. A ref_img_path is ignored with columns={"ref_img_path": ""}',
        )
    return DataError(
        f"{indexed.name}: none of its {what} was found. The first should be "
        f"{indexed.root / first}. {remedy}."
    )
