"""Rows of named values, from any kind of table, to records."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import Any

from datamodules.errors import DataError
from datamodules.plan.draws import key_of
from datamodules.sources.fields import LOSER, REFERENCE, SINGLE, WINNER
from datamodules.sources.file_kinds import is_image
from datamodules.sources.layouts.cells import Cells
from datamodules.sources.layouts.columns import (
    SHAPES,
    choose_shape,
    holds_image,
    match_columns,
    plain,
    split_of,
)
from datamodules.sources.layouts.extras import ABSENT, ExtraReader, Untyped, lookup
from datamodules.sources.records import IndexRow, ReadContext
from datamodules.sources.wanted import Wanted

_NO_COLUMN = "prompt columns"  # stands for the caption's, where there is none, or several


class RowReader:
    """The first row decides what the table holds, and which columns to take."""

    def __init__(self, context: ReadContext, kind: str) -> None:
        self.context, self.kind = context, kind
        self.shape, self.is_untyped = "", kind in ("CSV", "TSV")
        self.extras, self.rows_read = ExtraReader(context), 0
        self._chosen = dict(context.options.columns)
        self._taken = {plain(image.column) for image in self._wanted.images if image.column}
        if any(image.name == REFERENCE for image in self._wanted.images):
            self._chosen["ref_img_path"] = ""
        self._takes_no_caption = bool(
            self._wanted.prompts or context.options.layout == "uncaptioned"
        )
        if self._takes_no_caption:
            self._chosen["prompt"] = _NO_COLUMN
        self._columns: dict[tuple[str, ...], dict[str, str]] = {}
        self._rankings: dict[tuple[str, ...], list[tuple[float, IndexRow]]] = {}

    @property
    def _wanted(self) -> Wanted:
        return self.context.options.wanted

    def read_all(self, rows: Iterable[tuple[int, Any]]) -> Iterator[IndexRow]:
        for number, row in rows:
            yield from self.read(number, row)
        yield from self.finish()

    def columns(self, number: int, row: Any) -> dict[str, str]:
        """{field: column} for this row."""
        if not isinstance(row, Mapping):
            found = type(row).__name__
            raise self.context.error(number, f"a record must have named fields; this is a {found}.")
        if (names := tuple(row)) not in self._columns:
            row = {name: cell for name, cell in row.items() if plain(name) not in self._taken}
            row |= {_NO_COLUMN: None} if self._takes_no_caption else {}
            try:
                self.shape = self.shape or choose_shape(row, self.context.options)
                self._columns[names] = match_columns(row, self.shape, self._chosen)
            except DataError as error:
                raise type(error)(self.context.error(number, str(error))) from None
            self._chosen |= {f: self._columns[names][f] for f in SHAPES[self.shape][0].split()}
            if not self.context.info.layout and self.shape != "prompts":
                self._look_at_other_columns(row, self._columns[names])
            is_bare = self.context.options.layout == "uncaptioned"
            self.context.info.layout = f"{self.kind}: {self.shape}" + ", no captions" * is_bare
        return self._columns[names]

    def _look_at_other_columns(self, row: Mapping[str, Any], used: Mapping[str, str]) -> None:
        account, asked_for = self.context.info.account, set(map(plain, self._wanted.all_columns))
        if (
            plain(used.get("img_path")) == "target"
            and "img_path" not in self.context.options.columns
        ):
            account.corrected("it did not know ControlNet's manifest")
        paths = [str(row[name]) for name in used.values() if isinstance(row[name], str)]
        for name, cell in row.items():
            if name in used.values() or plain(name) in asked_for:
                continue
            if holds_image(cell) and not _is_another_name(cell, paths):
                account.note(
                    f'The column "{name}" holds images too. To load them, pass '
                    f'extra_images={{"{plain(name)}": "{name}"}}.'
                )

    def read(self, number: int, row: Any) -> list[IndexRow]:
        columns = self.columns(number, row)
        cells = Cells(self.context, number, row, columns, self._complete)
        records = self._records(cells)
        self.rows_read += 1
        return records

    def _complete(self, cells: Cells, record: IndexRow) -> IndexRow:
        """Adds its split, and what the user wants besides."""
        row = cells.row
        if (split := split_of(row)) is not None:
            record = record._replace(split=split)
        if self._wanted.images:
            extras = (cells.extra_image(image, record.images[0]) for image in self._wanted.images)
            record = record._replace(extra_images=tuple(extras))
        if not self._wanted.text_columns:
            return record
        if self.is_untyped:
            row = {name: Untyped(cell) for name, cell in row.items()}
        record = self.extras.complete(record, row, self.context.name, self.rows_read)
        if self.kind in ("CSV", "TSV", "Parquet", "Arrow"):  # all rows have the same columns
            self.extras.finish()
        return record

    def _records(self, cells: Cells) -> list[IndexRow]:
        number = cells.row_number
        if self.shape == "prompts":
            return [cells.record()]
        if self.shape == "images with text" and _download_failed(cells):
            self.context.info.account.corrected("it took failed downloads for records")
            return self._leave_out("whose download failed", number)
        if self.shape == "images with text" and cells.has("ref_img_path"):
            self.context.declare_images(number, SINGLE, REFERENCE)
            record = cells.record("img_path", "ref_img_path")
            extras = (record.images[1], *record.extra_images)
            return [record._replace(images=record.images[:1], extra_images=extras)]
        if self.shape == "images with text":
            self.context.declare_images(number, SINGLE)
            return [cells.record("img_path")]
        if self.shape == "pairs" and cells.has("ref_img_path"):
            self.context.declare_images(number, WINNER, LOSER, REFERENCE)
            return [cells.record("img_path_win", "img_path_lose", "ref_img_path")]
        self.context.declare_images(number, WINNER, LOSER)
        if self.shape == "pairs":
            return [cells.record("img_path_win", "img_path_lose")]
        if self.shape == "Pick-a-Pic":
            return self._labelled(cells)
        if self.shape == "preferences":
            return self._ranked(cells.candidates("human_preference", sign=-1), number)
        if isinstance(cells.get("img_path"), list | tuple):
            return self._ranked(cells.candidates("rank", sign=1), number)
        if (rank := cells.score("rank", cells.get("rank"))) is None:
            return self._leave_out("unlabelled", number)
        record = cells.record("img_path")  # a row for each image: its rivals may come later
        prompts = record.captions
        if self._wanted.prompts:  # the other columns may describe each image by itself
            shared = (
                cells.get("prompt_id") if cells.has("prompt_id") else lookup(cells.row, "prompt")
            )
            prompts = prompts[:1] if shared is ABSENT else [str(shared)]
        group = (str(cells.get("prompt_id")), *prompts)
        self._rankings.setdefault(group, []).append((rank, record))
        return []

    def finish(self) -> Iterator[IndexRow]:
        self.extras.finish()
        for group, candidates in self._rankings.items():
            self.context.info.rankings.append(key_of(*group))
            yield from self._ranked(candidates, candidates[0][1].number)

    def _labelled(self, cells: Cells) -> list[IndexRow]:
        first, second, labelled, different = (
            cells.number(field, cells.get(field))
            for field in ("label_0", "label_1", "has_label", "are_different")
        )
        if labelled == 0 or first is None or first < 0:
            return self._leave_out("unlabelled", cells.row_number)
        if different == 0:
            return self._leave_out("identical", cells.row_number)
        labels = (first, second if "label_1" in cells.columns else 1 - first)
        if labels not in ((1, 0), (0, 1)):
            reason = "unlabelled" if second is None and first != 0.5 else "tied"
            return self._leave_out(reason, cells.row_number)
        return [cells.record(*(("jpg_0", "jpg_1") if first else ("jpg_1", "jpg_0")))]

    def _ranked(self, candidates: list[tuple[float, IndexRow]], number: int) -> list[IndexRow]:
        """Every two candidates of different rank. The lower rank wins."""
        if len(candidates) < 2:
            return self._leave_out("unlabelled", number)
        pairs = []
        for one, other in combinations(candidates, 2):
            if one[0] == other[0]:
                self._leave_out("tied", number)
                continue
            (_, win), (_, lose) = (one, other) if one[0] < other[0] else (other, one)
            pairs.append(win._replace(images=win.images + lose.images))
        return pairs

    def _leave_out(self, reason: str, number: int) -> list[IndexRow]:
        self.context.leave_out(reason, number)
        return []


def _download_failed(cells: Cells) -> bool:
    """As img2dataset marks it."""
    status = cells.row.get("status")
    return isinstance(status, str) and status != "success" and not cells.has("img_path")


def _is_another_name(cell: object, paths: list[str]) -> bool:
    """Such as the URL or the bare name of an image that is loaded."""
    if not isinstance(cell, str):
        return False
    is_embedded = not any(map(is_image, paths))
    return "://" in cell or is_embedded or any(path.endswith(cell) for path in paths)
