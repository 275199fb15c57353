"""Rows of named values, from any kind of table, to records."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import combinations
from typing import Any

from datamodules.errors import DataError
from datamodules.plan.draws import key_of
from datamodules.sources.fields import LOSER, REFERENCE, SINGLE, WINNER
from datamodules.sources.layouts.cells import Cells
from datamodules.sources.layouts.columns import SHAPES, choose_shape, match_columns, plain
from datamodules.sources.layouts.extras import ABSENT, ExtraReader, Untyped, lookup
from datamodules.sources.records import IndexRow, ReadContext

_WEIGHTED = "prompt columns"  # stands for the caption's column, where several are chosen among


class RowReader:
    """The first row decides what the table holds, and which columns to take."""

    def __init__(self, context: ReadContext, kind: str) -> None:
        self.context, self.kind = context, kind
        self.shape = ""
        self.extras, self.rows_read = ExtraReader(context), 0
        self._wanted, self._chosen = context.options.wanted, dict(context.options.columns)
        self._taken = {plain(image.column) for image in self._wanted.images if image.column}
        if any(image.name == REFERENCE for image in self._wanted.images):
            self._chosen["ref_img_path"] = ""
        if self._wanted.prompts:
            self._chosen["prompt"] = _WEIGHTED
        self._columns: dict[tuple[str, ...], dict[str, str]] = {}
        self._rankings: dict[tuple[str, ...], list[tuple[float, IndexRow]]] = {}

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
            row |= {_WEIGHTED: None} if self._wanted.prompts else {}
            try:
                self.shape = self.shape or choose_shape(row, self.context.options)
                self._columns[names] = match_columns(row, self.shape, self._chosen)
            except DataError as error:
                raise type(error)(self.context.error(number, str(error))) from None
            self._chosen |= {f: self._columns[names][f] for f in SHAPES[self.shape][0].split()}
            self.context.info.layout = f"{self.kind}: {self.shape}"
        return self._columns[names]

    def read(self, number: int, row: Any) -> list[IndexRow]:
        columns = self.columns(number, row)
        cells = Cells(self.context, number, row, columns, partial(self._complete, row))
        records = self._records(cells)
        self.rows_read += 1
        return records

    def _complete(self, row: Mapping[str, Any], cells: Cells, record: IndexRow) -> IndexRow:
        """Adds what the user wants besides."""
        if self._wanted.images:
            extras = (cells.extra_image(image, record.images[0]) for image in self._wanted.images)
            record = record._replace(extra_images=tuple(extras))
        if not self._wanted.text_columns:
            return record
        if self.kind in ("CSV", "TSV"):
            row = {name: Untyped(cell) for name, cell in row.items()}
        record = self.extras.complete(record, row, self.context.name, self.rows_read)
        if self.kind in ("CSV", "TSV", "Parquet"):  # all rows have the same columns
            self.extras.finish()
        return record

    def _records(self, cells: Cells) -> list[IndexRow]:
        number = cells.row_number
        if self.shape == "prompts":
            return [cells.record()]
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
            return self._ranked(cells.candidates("human_preference", sign=-1))
        if isinstance(cells.get("img_path"), list | tuple):
            return self._ranked(cells.candidates("rank", sign=1))
        if (rank := cells.score("rank", cells.get("rank"))) is None:
            return self._leave_out("unlabelled")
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
            yield from self._ranked(candidates)

    def _labelled(self, cells: Cells) -> list[IndexRow]:
        first, second, labelled, different = (
            cells.number(field, cells.get(field))
            for field in ("label_0", "label_1", "has_label", "are_different")
        )
        if labelled == 0 or first is None or first < 0:
            return self._leave_out("unlabelled")
        if different == 0:
            return self._leave_out("identical")
        labels = (first, second if "label_1" in cells.columns else 1 - first)
        if labels not in ((1, 0), (0, 1)):
            return self._leave_out("unlabelled" if second is None and first != 0.5 else "tied")
        return [cells.record(*(("jpg_0", "jpg_1") if first else ("jpg_1", "jpg_0")))]

    def _ranked(self, candidates: list[tuple[float, IndexRow]]) -> list[IndexRow]:
        """Every two candidates of different rank. The lower rank wins."""
        if len(candidates) < 2:
            return self._leave_out("unlabelled")
        pairs = []
        for one, other in combinations(candidates, 2):
            if one[0] == other[0]:
                self._leave_out("tied")
                continue
            (_, win), (_, lose) = (one, other) if one[0] < other[0] else (other, one)
            pairs.append(win._replace(images=win.images + lose.images))
        return pairs

    def _leave_out(self, reason: str) -> list[IndexRow]:
        self.context.info.left_out[reason] += 1
        return []
