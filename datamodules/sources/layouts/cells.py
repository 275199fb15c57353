"""One row's values by field, checked and converted."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.errors import DataError
from datamodules.io.text import JSONNumber
from datamodules.sources.layouts.columns import listed, plain
from datamodules.sources.records import UNKNOWN, ImageRef, IndexRow, ReadContext
from datamodules.sources.wanted import ExtraImage

_WHOLE = re.compile(r"(\d{1,9})(?:[.,]0{1,2})?")
_ABSENT = ("", "none", "nan", "null", "n/a", "na")
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@dataclass
class Cells:
    context: ReadContext
    row_number: int
    row: Mapping[str, Any]
    columns: dict[str, str]
    complete: Callable[["Cells", IndexRow], IndexRow]  # is applied to each record that is made

    def get(self, field: str) -> Any:
        return self.row.get(self.columns[field]) if field in self.columns else None

    def has(self, field: str) -> bool:
        value = self.get(field)
        return value is not None and not (isinstance(value, str) and not value.strip())

    def record(self, *fields: str) -> IndexRow:
        size = (self._side("height"), self._side("width"))
        images = tuple(
            self._image(self.columns[field], self.get(field), needs_size=not slot and not all(size))
            for slot, field in enumerate(fields)
        )
        record = IndexRow(self.row_number, images, self._captions(), size if all(size) else UNKNOWN)
        return self.complete(self, record)

    def extra_image(self, extra: ExtraImage, first: ImageRef) -> ImageRef:
        if extra.column:
            alike = (name for name in self.row if plain(name) == plain(extra.column))
            column = extra.column if extra.column in self.row else next(alike, None)
            if column is None:
                message = f'no "{extra.column}" (found {listed(self.row)}). Correct extra_images.'
                raise self.context.error(self.row_number, message)
            return self._image(column, self.row[column], needs_size=False)
        if first.offset >= 0:
            message = f"its image has no path for {extra.pattern} to start from. Name a column."
            raise self.context.error(self.row_number, message)
        return ImageRef(extra.beside(first.path))

    def candidates(self, field: str, sign: int) -> list[tuple[float, IndexRow]]:
        """(rank, image) from a list of images and a list of scores."""
        images, scores = self.get("img_path"), self.get(field)
        if scores is None:
            return []
        lists = isinstance(images, list | tuple) and isinstance(scores, list | tuple)
        if not lists or len(images) != len(scores):
            raise self._wrong(field, scores, "a list with one number for each image")
        captions = self._captions()
        found = []
        for n, (image, score) in enumerate(zip(images, scores, strict=True)):
            if (rank := self.score(field, score)) is not None:
                ref = self._image(self.columns["img_path"], image, n)
                record = self.complete(self, IndexRow(self.row_number, (ref,), captions))
                found.append((sign * rank, record))
        return found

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
        account = self.context.info.account
        if any(each != each for each in values):  # NaN, which is how pandas holds a null
            account.corrected('it took NaN for the caption "nan"')
        if any(isinstance(each, JSONNumber) and each == "NaN" for each in values):
            account.note('A bare NaN is read as the caption "NaN". If it means none, write null.')
        return [str(each) for each in values if each is not None and each == each] or [""]

    def _image(
        self, column: str, value: Any, item: int | None = None, *, needs_size: bool = True
    ) -> ImageRef:
        if isinstance(value, Mapping):  # Hugging Face's Image struct
            value = value.get("path") if value.get("bytes") is None else value["bytes"]
        if hasattr(value, "__fspath__"):
            value = str(value)
        if isinstance(value, str) and value.strip():
            return ImageRef(value.strip().replace("\\", "/").removeprefix("./"))
        if value is None and self.context.info.unit == "row":
            value = b""  # a failed download among embedded images: a bad record, not a bad table
        if isinstance(value, str | list | tuple | int | float | None):
            raise self._wrong(column, value, "one image or its path")
        column += "" if item is None else f"/{item}"
        return self.context.embed(value, column, self.row_number, needs_size)

    def _wrong(self, field: str, value: Any, wanted: str) -> DataError:
        return self.context.error(
            self.row_number,
            f'"{self.columns.get(field, field)}" is {repr(value)[:80]}, but must be {wanted}. '
            "Mend or remove the record.",
        )
