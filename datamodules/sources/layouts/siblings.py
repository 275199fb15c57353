"""The files that share an image's name, in a folder or in a shard: x.txt and x.json for x.jpg."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from datamodules.errors import DataError
from datamodules.io.failures import StorageError
from datamodules.io.files.text import parse_json
from datamodules.sources.discovery.file_kinds import is_image
from datamodules.sources.reading import ReadContext
from datamodules.sources.tables.cells import Untyped
from datamodules.sources.tables.names import usual_column
from datamodules.sources.tables.rows import Row, find_name

ABSENT = object()


@dataclass
class Siblings:
    context: ReadContext
    stem: str  # the files' name without their extensions, for messages
    read: Callable[[str], str | None]  # by extension

    def captions(self, other_extensions: Iterable[str] = ()) -> list[str]:
        """Empty if there are none. As in kohya, x.caption comes before x.txt."""
        chosen = self.context.options.columns.get("prompt")
        if chosen and chosen.lower().endswith("json") and self.read(chosen) is not None:
            return captions_in(self._json(chosen), None, f"{self.stem}.{chosen}")
        for extension in [chosen] if chosen else ["caption", "txt", *other_extensions]:
            if (text := self.read(extension)) is not None:
                return [self._caption_file(text)]
        if chosen and ".json." in chosen:
            return as_captions(self._value(chosen))
        return captions_in(self.fields, chosen, f"{self.stem}.json")

    def row(self) -> dict[str, Any]:
        """Its JSON's fields, and each wanted file under its extension."""
        options = self.context.options
        named = [*options.wanted.all_columns, *filter(None, options.columns.values())]
        try:
            row = dict(self.fields)
        except DataError as error:
            if options.wanted.text_columns or isinstance(error, StorageError):
                raise
            row = {}  # JSON that nothing is taken from need not be sound
        for column in named:
            if lookup(row, column) is ABSENT and (value := self._value(column)) is not ABSENT:
                row[column] = value
        return row

    @cached_property
    def fields(self) -> dict[str, Any]:
        return self._json("json")

    def _json(self, extension: str) -> dict[str, Any]:
        text, name = self.read(extension), f"{self.stem}.{extension}"
        content = None if text is None else parse_json(text, name, self.context.limits)
        return content if isinstance(content, dict) else {}

    def _value(self, column: str) -> Any:
        """Of a file such as "score", or of a field in one, such as "meta.json.score"."""
        file, is_inside, field = column.partition(".json.")
        if is_inside:
            return lookup(self._json(f"{file}.json"), field)
        text = None if is_image(f".{column}") else self.read(column)
        return ABSENT if text is None else Untyped(text.strip())

    def _caption_file(self, text: str) -> str:
        text = text.strip()
        if self.context.options.caption_lines == "whole" and ("\n" in text or "\r" in text):
            self.context.info.account.note(
                "A caption file with several lines is one caption. To draw one of its lines each "
                'time, pass caption_lines="alternatives".'
            )
        return text


def lookup(row: Any, column: str) -> Any:
    """Looks a column up in one row, by the rules of `Rows.column`."""
    if not isinstance(row, dict):
        return ABSENT
    if (name := find_name(row, column)) is not None:
        return row[name]
    outer, dot, inner = column.partition(".")
    return lookup(lookup(row, outer), inner) if dot else ABSENT


def captions_in(fields: Row, chosen: str | None, where: str) -> list[str]:
    """From the field that a table would take them from. Empty if there is none."""
    try:
        name = chosen or usual_column(fields, "prompt")
    except DataError as error:
        raise DataError(f"{where}: {error}") from None
    return as_captions(lookup(fields, name)) if name else []


def as_captions(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return list(map(str, values)) if all(isinstance(each, str) for each in values) else []
