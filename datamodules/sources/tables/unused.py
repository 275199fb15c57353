"""Names the columns that hold images which no option loads."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.imaging.formats import SUFFIXES
from datamodules.sources.account import NAMES
from datamodules.sources.paths import split_at_last
from datamodules.sources.tables.cells import LIST, OBJECT, PICTURE, TEXT, UNTYPED, Cells, as_mask
from datamodules.sources.tables.columns import Columns
from datamodules.sources.tables.names import example, holds_image
from datamodules.sources.tables.rows import CAPTIONS, Rows, plain
from datamodules.sources.wanted import SOURCE_FILE

_IMAGE_NAME = rf"(?i)\.({'|'.join(suffix[1:] for suffix in SUFFIXES)})\s*$"
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8")


class UnusedImages:
    def __init__(self, columns: Columns) -> None:
        self._columns, self._row_count = columns, 0
        self._examples: dict[str, str] = {}
        self._in_objects: set[str] = set()  # that lie in lists, which no option reaches
        self._rows_with_one = Counter[str]()  # by column: that hold an image, and no list

    def look_at(self, rows: Rows) -> None:
        names, wanted = self._columns.names.values(), self._columns.context.options.wanted
        used = {*map(plain, (*names, *wanted.all_columns, SOURCE_FILE)), CAPTIONS}
        self._row_count += len(rows)
        leaves = [
            leaf
            for name in rows.names
            if plain(name) not in used
            for leaf in _leaves(name, self._columns.named(rows, name), np.arange(len(rows)), True)
            if plain(leaf[0]) not in used
        ]
        texts = [cells.text() for _, cells, _, _ in leaves]
        # All columns in one call, since a table may have thousands.
        joined = pa.concat_arrays([pa.array([], pa.string()), *texts])
        is_named = as_mask(pc.match_substring_regex(joined, _IMAGE_NAME))
        marks = np.split(is_named, np.cumsum(list(map(len, texts))))
        for (name, cells, parents, is_single), text, found in zip(
            leaves, texts, marks, strict=False
        ):
            if found.any():
                found = found & ~self._names_a_target(rows.take(parents), text)
            for at in np.flatnonzero(cells.types == PICTURE).tolist():
                found = found if found.flags.writeable else found.copy()
                found[at] = _is_picture(cells.values()[at])
            if found.any():
                self._examples.setdefault(name, example(cells.values()[found.argmax()]))
                self._in_objects |= {name} if rows.column(name) is None else set()
                self._rows_with_one[name] += int(found.sum()) * is_single

    def report(self) -> None:
        for name, cell in self._examples.items():
            offer = (
                ""
                if name in self._in_objects
                else f' If an edit starts from them, pass references="{name}".'
            )
            if self._rows_with_one[name] == self._row_count:
                offer += (
                    f' For a condition or a mask, pass extra_images={{"{plain(name)}": "{name}"}}.'
                )
            note = f'The column "{name}" holds images too, such as {NAMES}.{offer}'
            self._columns.context.info.account.note(note, cell)

    def _names_a_target(self, rows: Rows, text: pa.StringArray) -> np.ndarray:
        """Whether each is only another name of an image that is loaded, such as its URL."""
        is_other_name = np.zeros(len(rows), bool)
        for field in ("img_path", "img_path_win", "img_path_lose", "jpg_0", "jpg_1"):
            paths = (targets := self._columns.field(rows, field)).text().fill_null("")
            is_link = as_mask(pc.match_substring(text, "://")) & targets.are(TEXT, UNTYPED, LIST)
            is_other_name |= is_link & ~as_mask(pc.match_substring(paths, "://"))
            is_other_name |= targets.are(PICTURE)
            same = pc.equal(split_at_last(paths, "/")[1], split_at_last(text.fill_null(""), "/")[1])
            at = np.flatnonzero(as_mask(same) & ~is_other_name)
            pairs = zip(paths.take(at).to_pylist(), text.take(at).to_pylist(), strict=True)
            is_other_name[at] = [f"/{path}".endswith(f"/{name}") for path, name in pairs]
        return is_other_name


def _leaves(
    name: str, cells: Cells, parents: np.ndarray, is_single: bool
) -> Iterator[tuple[str, Cells, np.ndarray, bool]]:
    """(name, cells that may be images, their rows, whether they are in no list)."""
    types = set(np.flatnonzero(np.bincount(cells.types)).tolist())
    if LIST in types:
        rows, items = cells.items()
        yield from _leaves(name, items, parents[rows], False)
        return
    if types & {TEXT, UNTYPED, PICTURE}:
        yield name, cells, parents, is_single
    for field, inner in cells.fields().items() if OBJECT in types else ():
        yield from _leaves(f"{name}.{field}", inner, parents, is_single)


def _is_picture(value: object) -> bool:
    return value.startswith(_MAGIC) if isinstance(value, bytes) else holds_image(value)
