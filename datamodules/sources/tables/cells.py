"""One column of some rows, whether Arrow or Python has parsed it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.io.files.text import JSONNumber
from datamodules.sources.reading import ImageRef

# What a cell holds. UNTYPED is text from a file with no types, such as CSV, and may spell a number.
NULL, TEXT, UNTYPED, NUMBER, BOOL, LIST, OBJECT, PICTURE = range(8)
BLANKS = ("", "none", "nan", "null", "n/a", "na", "#n/a")  # nulls, where a number is expected


class Untyped(str):
    """The content of an UNTYPED cell."""


class Cells(ABC):
    @property
    @abstractmethod
    def types(self) -> np.ndarray:
        """NULL, TEXT, ... for each cell."""

    @abstractmethod
    def text(self) -> pa.StringArray:
        """Texts, numbers and booleans as they are spelt. Any other cell is a null."""

    @abstractmethod
    def values(self) -> list[Any]: ...

    @abstractmethod
    def take(self, rows: np.ndarray) -> "Cells": ...

    @abstractmethod
    def fields(self) -> Mapping[str, "Cells"]:
        """The columns inside OBJECT cells."""

    @abstractmethod
    def items(self) -> tuple[np.ndarray, "Cells"]:
        """(each item's row, the items). A cell that is no list is one item."""

    def typed_numbers(self) -> pa.Array | None:
        """The column, if Arrow holds it as numbers."""
        return None

    def are(self, *types: int) -> np.ndarray:
        return np.isin(np.arange(PICTURE + 1), types)[self.types]


def cells_of(array: pa.Array, is_untyped: bool = False) -> Cells:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind, types = array.type, pa.types
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return _ArrowCells(array, UNTYPED if is_untyped else TEXT)
    if types.is_integer(kind) or types.is_floating(kind):
        return _ArrowCells(array, NUMBER)
    if types.is_boolean(kind) or types.is_null(kind):
        return _ArrowCells(array, BOOL)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _ArrowCells(array, LIST)
    if types.is_struct(kind) and not {"bytes", "path"} <= {field.name for field in kind}:
        return _ArrowCells(array, OBJECT)
    return PythonCells(array.to_pylist())


def no_cells(count: int) -> Cells:
    return cells_of(pa.nulls(count))


def is_blank(text: pa.Array) -> pa.Array:
    return pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(text)), pa.array(BLANKS))


def as_mask(flags: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A null is False."""
    return np.asarray(flags.fill_null(False))


class _ArrowCells(Cells):
    def __init__(self, array: pa.Array, cell_type: int) -> None:
        self._array, self._type = array, cell_type

    @cached_property
    def types(self) -> np.ndarray:
        is_null = np.asarray(self._array.is_null(nan_is_null=True))
        return np.where(is_null, np.uint8(NULL), np.uint8(self._type))

    def text(self) -> pa.StringArray:
        if self._type in (LIST, OBJECT):
            return pa.nulls(len(self._array), pa.string())
        text = (self.typed_numbers() or self._array).cast(pa.string())
        return pc.utf8_capitalize(text) if self._type == BOOL else text

    def typed_numbers(self) -> pa.Array | None:
        if self._type != NUMBER or pa.types.is_integer(self._array.type):
            return self._array if self._type == NUMBER else None
        numbers = self._array.cast(pa.float64())
        return pc.if_else(pc.is_nan(numbers), None, numbers)

    def values(self) -> list[Any]:
        return self._array.to_pylist()

    def take(self, rows: np.ndarray) -> Cells:
        return _ArrowCells(self._array.take(rows), self._type)

    def fields(self) -> Mapping[str, Cells]:
        if self._type != OBJECT:
            return {}
        columns = zip(self._array.type, self._array.flatten(), strict=True)
        return {field.name: cells_of(column) for field, column in columns}

    def items(self) -> tuple[np.ndarray, Cells]:
        rows = np.arange(len(self._array))
        if self._type != LIST:
            return rows, self
        counts = pc.list_value_length(self._array).fill_null(0).to_numpy()
        return rows.repeat(counts), cells_of(self._array.flatten())


class PythonCells(Cells):
    """Cells of any types, which may differ from row to row."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = [value if type(value) in _TYPES else _plain(value) for value in values]

    @cached_property
    def types(self) -> np.ndarray:
        return np.array([_TYPES.get(type(value), PICTURE) for value in self._values], np.uint8)

    def text(self) -> pa.StringArray:
        is_spelt = self.are(TEXT, UNTYPED, NUMBER, BOOL).tolist()
        cells = zip(self._values, is_spelt, strict=True)
        texts = [str(value) if has_text else None for value, has_text in cells]
        try:
            return pa.array(texts, pa.string())
        except UnicodeEncodeError:  # JSON can spell half an emoji, which UTF-8 cannot
            return pa.array([text and _without_halves(text) for text in texts], pa.string())

    def values(self) -> list[Any]:
        return self._values

    def take(self, rows: np.ndarray) -> Cells:
        return PythonCells(self._values[row] for row in rows.tolist())

    def fields(self) -> Mapping[str, Cells]:
        objects = [value if isinstance(value, _Object) else {} for value in self._values]
        names = dict.fromkeys(name for fields in objects for name in fields)
        return {str(name): PythonCells(fields.get(name) for fields in objects) for name in names}

    def items(self) -> tuple[np.ndarray, Cells]:
        rows = np.arange(len(self._values))
        if not self.are(LIST).any():
            return rows, self
        lists: list[Sequence[Any]] = [own if type(own) is list else [own] for own in self._values]
        return rows.repeat(list(map(len, lists))), PythonCells(x for own in lists for x in own)


class _Object(dict[str, Any]):
    """A dict that is known to be no image."""


class _Float(float):
    """A float that is known to be no NaN."""


_TYPES = {
    type(None): NULL,
    str: TEXT,
    Untyped: UNTYPED,
    **dict.fromkeys((JSONNumber, int, _Float), NUMBER),
    bool: BOOL,
    list: LIST,
    _Object: OBJECT,
    **dict.fromkeys((bytes, ImageRef), PICTURE),
}


def _plain(value: Any) -> Any:
    """The value as one of `_TYPES`, unless it may be a picture."""
    if isinstance(value, Mapping):
        if value and value.keys() <= {"bytes", "path"}:  # Hugging Face's Image
            return value.get("path") if value.get("bytes") is None else value["bytes"]
        return _Object(value)
    if isinstance(value, float | Decimal):
        return None if value != value else _Float(value)  # pandas holds a null as NaN
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, list | tuple):
        return list(value)
    if getattr(value, "ndim", 2) < 2 and not isinstance(value, memoryview):  # numpy's and torch's
        return _plain(value.tolist())
    return value


def _without_halves(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
