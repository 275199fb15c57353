"""Rows of named values, from any kind of table, to records."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import Any

from datamodules.errors import DataError
from datamodules.plan.draws import key_of
from datamodules.sources.fields import LOSER, REFERENCE, SINGLE, WINNER
from datamodules.sources.layouts.columns import SHAPES, choose_shape, match_columns
from datamodules.sources.records import UNKNOWN, ImageRef, IndexRow, ReadContext

_WHOLE = re.compile(r"(\d{1,9})(?:[.,]0{1,2})?")
_ABSENT = ("", "none", "nan", "null", "n/a", "na")
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class RowReader:
    """The first row decides what the table holds, and which columns to take."""

    def __init__(self, context: ReadContext, kind: str) -> None:
        self.context, self.kind = context, kind
        self.shape = ""
        self._chosen = dict(context.options.columns)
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
            try:
                self.shape = self.shape or choose_shape(row, self.context.options)
                self._columns[names] = match_columns(row, self.shape, self._chosen)
            except DataError as error:
                raise type(error)(self.context.error(number, str(error))) from None
            self._chosen |= {f: self._columns[names][f] for f in SHAPES[self.shape][0].split()}
            self.context.info.layout = f"{self.kind}: {self.shape}"
        return self._columns[names]

    def read(self, number: int, row: Any) -> list[IndexRow]:
        cells = _Cells(self.context, number, row, self.columns(number, row))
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
        group = (str(cells.get("prompt_id")), *record.captions)
        self._rankings.setdefault(group, []).append((rank, record))
        return []

    def finish(self) -> Iterator[IndexRow]:
        for group, candidates in self._rankings.items():
            self.context.info.rankings.append(key_of(*group))
            yield from self._ranked(candidates)

    def _labelled(self, cells: "_Cells") -> list[IndexRow]:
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


class _Cells:
    """One row's values by field, checked and converted."""

    def __init__(
        self, context: ReadContext, row_number: int, row: Mapping[str, Any], columns: dict[str, str]
    ) -> None:
        self.context, self.row_number, self.row, self.columns = context, row_number, row, columns

    def get(self, field: str) -> Any:
        return self.row[self.columns[field]] if field in self.columns else None

    def has(self, field: str) -> bool:
        value = self.get(field)
        return value is not None and not (isinstance(value, str) and not value.strip())

    def record(self, *fields: str) -> IndexRow:
        images = tuple(self._image(field, self.get(field)) for field in fields)
        size = (self._side("height"), self._side("width"))
        return IndexRow(self.row_number, images, self._captions(), size if all(size) else UNKNOWN)

    def candidates(self, field: str, sign: int) -> list[tuple[float, IndexRow]]:
        """(rank, image) from a list of images and a list of scores."""
        images, scores = self.get("img_path"), self.get(field)
        if scores is None:
            return []
        lists = isinstance(images, list | tuple) and isinstance(scores, list | tuple)
        if not lists or len(images) != len(scores):
            raise self._wrong(field, scores, "a list with one number for each image")
        captions = self._captions()
        return [
            (sign * rank, IndexRow(self.row_number, (self._image("img_path", image, n),), captions))
            for n, (image, score) in enumerate(zip(images, scores, strict=True))
            if (rank := self.score(field, score)) is not None
        ]

    def score(self, field: str, value: Any) -> float | None:
        """A negative rank marks an image that was not ranked; it must not win."""
        number = self.number(field, value)
        return None if field == "rank" and number is not None and number < 0 else number

    def number(self, field: str, value: Any) -> float | None:
        text = str(value).strip().lower()
        try:
            return None if text in _ABSENT else float(_TRUTH.get(text, text.replace(",", ".")))
        except ValueError:
            raise self._wrong(field, value, "a number") from None

    def _side(self, field: str) -> int:
        text = str(self.get(field)).strip()
        if match := _WHOLE.fullmatch(text):
            return int(match[1])
        if text.lower() in (*_ABSENT, "-1"):
            return 0
        raise self._wrong(field, self.get(field), "a whole number of pixels, or empty")

    def _captions(self) -> list[str]:
        value = self.get("prompt")
        values = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(each, str | int | float | None) for each in values):
            raise self._wrong("prompt", value, "text, or a list of texts")
        return [str(each) for each in values if each is not None] or [""]

    def _image(self, field: str, value: Any, item: int | None = None) -> ImageRef:
        if isinstance(value, Mapping):  # Hugging Face's Image struct
            value = value.get("path") if value.get("bytes") is None else value["bytes"]
        if hasattr(value, "__fspath__"):
            value = str(value)
        if isinstance(value, str) and value.strip():
            return ImageRef(value.strip().replace("\\", "/").removeprefix("./"))
        if value is None and self.context.info.unit == "row":
            value = b""  # a failed download among embedded images: a bad record, not a bad table
        if isinstance(value, str | list | tuple | int | float | None):
            raise self._wrong(field, value, "one image or its path")
        column = self.columns[field] + ("" if item is None else f"/{item}")
        return self.context.embed(value, column, self.row_number)

    def _wrong(self, field: str, value: Any, wanted: str) -> DataError:
        return self.context.error(
            self.row_number,
            f'"{self.columns[field]}" is {repr(value)[:80]}, but must be {wanted}. '
            "Mend or remove the record.",
        )
