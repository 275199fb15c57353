"""From cells that hold paths or pictures, and from patterns, to the index's columns of images."""

import re
import shlex
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.sources.fields import REFERENCE
from datamodules.sources.paths import contains
from datamodules.sources.reading import IN_A_FILE, SOUGHT, ImageRef
from datamodules.sources.tables.cells import (
    LIST,
    NULL,
    PICTURE,
    TEXT,
    UNTYPED,
    Cells,
    PythonCells,
    as_mask,
    is_blank,
)
from datamodules.sources.tables.columns import Columns
from datamodules.sources.tables.rows import Rows
from datamodules.sources.wanted import ExtraImage

IMAGE_TYPE = pa.struct(
    {"path": pa.string(), "offset": pa.int64(), "length": pa.int64()}
    | {"height": pa.int32(), "width": pa.int32(), "key": pa.uint64()}
)


def images_in(
    rows: Rows,
    columns: Columns,
    name: str,
    items: tuple[Cells, np.ndarray] | None = None,
    sizes: tuple[np.ndarray, np.ndarray] | None = None,
    needs_size: bool = False,
) -> pa.StructArray:
    """One image for each row: its cell, or else one of `items`, with its place in the cell's list.

    `sizes` are those that the rows state. With `needs_size`, an embedded image's header is read.
    """
    context, cells = columns.context, items[0] if items else columns.needed(rows, name)
    paths = _tidy(cells.text())
    is_path = cells.are(TEXT, UNTYPED) & as_mask(pc.not_equal(paths, ""))
    images = in_files(paths, sizes=sizes)
    if is_path.all():
        return images

    # A failed download among embedded images is a bad record, and not a bad table.
    is_embedded = cells.are(PICTURE, *[NULL] * (context.info.unit == "row"))
    values, embedded = cells.values(), []
    for at in np.flatnonzero(~is_path).tolist():
        if not is_embedded[at]:
            raise columns.wrong(rows, at, name, values[at], "one image or its path")
        ref, size = values[at], (int(sizes[0][at]), int(sizes[1][at])) if sizes else (0, 0)
        if not isinstance(ref, ImageRef):
            cell = f"{name}/{items[1][at]}" if items and items[1][at] >= 0 else name
            picture = b"" if ref is None else ref
            ref = context.embed(picture, cell, int(rows.numbers[at]), needs_size and not size[0])
        embedded.append(ref._replace(height=size[0], width=size[1]) if size[0] else ref)
    return either(is_path, images.filter(is_path), as_column(embedded))


def places_in_lists(parents: np.ndarray, cells: Cells) -> np.ndarray:
    """For each item of `cells`, its place in its list, or -1 if the cell is no list."""
    places = np.arange(len(parents)) - parents.searchsorted(parents)
    return np.where(cells.are(LIST)[parents], places, -1)


def extra_images(
    rows: Rows, columns: Columns, extra: ExtraImage, targets: pa.StructArray
) -> pa.StructArray:
    if extra.column:
        return images_in(rows, columns, extra.column)
    parents, found = _by_pattern(rows, columns, extra, targets)
    for at in np.flatnonzero(np.bincount(parents, minlength=len(rows)) != 1)[:1].tolist():
        raise DataError(
            f'{columns.context.name}: "{extra.pattern}" must lead from {targets[at]["path"]} to '
            "one member. Correct extra_images, or add it to the shard."
        )
    return found


def references_of(rows: Rows, columns: Columns, targets: pa.StructArray) -> pa.ListArray:
    """Any number for each row. An empty cell holds none."""
    references = columns.context.options.wanted.references
    if "ref_img_path" in columns.names:
        references = (ExtraImage(REFERENCE, columns.names["ref_img_path"]),)
    found = [(np.zeros(0, int), as_column([]))]
    for reference in references:
        if reference.column:
            found.append(_listed_in(rows, columns, reference.column))
        else:
            found.append(_by_pattern(rows, columns, reference, targets))
    parents = np.concatenate([parents for parents, _ in found])
    images = pa.concat_arrays([images for _, images in found])
    return by_row(len(rows), parents, images.take(np.argsort(parents, kind="stable")))


def by_row(count: int, parents: np.ndarray, images: pa.StructArray) -> pa.ListArray:
    starts = np.append(0, np.bincount(parents, minlength=count).cumsum())
    return pa.ListArray.from_arrays(starts.astype(np.int32), images)


def either(is_first: np.ndarray, first: pa.Array, second: pa.Array) -> pa.Array:
    """Two arrays that hold one row each for the True and for the False places, interleaved."""
    places = np.where(is_first, is_first.cumsum(), len(first) + (~is_first).cumsum()) - 1
    return pa.concat_arrays([first, second]).take(places)


def as_column(refs: Iterable[ImageRef]) -> pa.StructArray:
    return pa.array(map(tuple, refs), IMAGE_TYPE)


def in_files(
    paths: pa.StringArray, offset: int = IN_A_FILE, sizes: tuple[np.ndarray, ...] | None = None
) -> pa.StructArray:
    count = len(paths)
    sizes = sizes or (np.zeros(count, np.int32),) * 2
    numbers = [np.full(count, offset), np.full(count, -1), *sizes, np.zeros(count, np.uint64)]
    return pa.StructArray.from_arrays([paths, *map(pa.array, numbers)], fields=list(IMAGE_TYPE))


def _listed_in(rows: Rows, columns: Columns, name: str) -> tuple[np.ndarray, pa.StructArray]:
    cells = columns.named(rows, name)
    if (cells.types == UNTYPED).any():
        cells = _with_lists(cells)
    parents, items = cells.items()
    used = np.flatnonzero((items.types != NULL) & ~as_mask(is_blank(items.text())))
    chosen = (items.take(used), places_in_lists(parents, cells)[used])
    return parents[used], images_in(
        rows.take(parents[used]), columns, name, chosen, needs_size=True
    )


def _with_lists(cells: Cells) -> Cells:
    """In a CSV file, a list is spelt as JSON or pandas writes it."""
    if not as_mask(pc.match_substring_regex(cells.text(), r"^\s*\[")).any():
        return cells

    def parsed(cell: object) -> object:
        is_list = isinstance(cell, str) and re.fullmatch(
            r"\s*\[\s*([\"'].*[\"'])?[\s,]*\]\s*", cell
        )
        return (
            shlex.split(re.sub(r"(?<=[\"'])\s*,", " ", str(cell).strip()[1:-1]))
            if is_list
            else cell
        )

    return PythonCells(map(parsed, cells.values()))


def _by_pattern(
    rows: Rows, columns: Columns, extra: ExtraImage, targets: pa.StructArray
) -> tuple[np.ndarray, pa.StructArray]:
    """(each image's row, the images). Files are looked for later, when the root is known."""
    context, paths = columns.context, extra.beside_all(targets.field("path"))
    if context.find_members:
        members = list(map(context.find_members, paths.to_pylist()))
        parents = np.arange(len(rows)).repeat(list(map(len, members)))
        return parents, as_column(member for found in members for member in found)
    for at in np.flatnonzero(targets.field("offset").to_numpy() >= 0)[:1].tolist():
        message = f"its image has no path for {extra.pattern} to start from. Name a column."
        raise context.error(rows.numbers[at], message)
    return np.arange(len(rows)), in_files(paths, SOUGHT if extra.is_sought else IN_A_FILE)


def _tidy(paths: pa.StringArray) -> pa.StringArray:
    paths = pc.utf8_trim_whitespace(paths)
    if contains(paths, b"\\"):
        paths = pc.replace_substring(paths, "\\", "/")
    if pc.any(pc.starts_with(paths, "./")).as_py():
        paths = pc.replace_substring_regex(paths, r"^\./", "", max_replacements=1)
    return paths
