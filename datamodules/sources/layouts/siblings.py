"""The files that share an image's name, in a folder or in a shard: x.txt and x.json for x.jpg."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from datamodules.errors import DataError
from datamodules.io.failures import StorageError
from datamodules.io.text import parse_json
from datamodules.sources.layouts.columns import plain, split_of
from datamodules.sources.layouts.extras import ABSENT, Untyped, lookup
from datamodules.sources.records import ReadContext

_FIELDS = ("prompt", "caption", "text", "captions")


@dataclass
class Siblings:
    context: ReadContext
    json_name: str  # for messages
    read: Callable[[str], str | None]  # by extension

    @cached_property
    def fields(self) -> dict[str, Any]:
        text = self.read("json")
        content = None if text is None else parse_json(text, self.json_name, self.context.limits)
        return content if isinstance(content, dict) else {}

    def split(self) -> str | None:
        """JSON that can't be parsed is an error only where a caption or a column is in it."""
        try:
            return split_of(self.fields)
        except StorageError:
            raise
        except DataError:
            return None

    def chosen_captions(self) -> list[str]:
        """Those of the file, or else the JSON field, that `columns` names."""
        chosen = self.context.options.columns.get("prompt")
        return (self.in_files([chosen]) or captions_in(self.fields, chosen)) if chosen else []

    def in_files(self, extensions: Iterable[str]) -> list[str]:
        texts = (text for text in map(self.read, extensions) if text is not None)
        text = next(texts, None)
        return [] if text is None else caption_file(text, self.context)

    def row(self, columns: Iterable[str]) -> dict[str, Any]:
        """Its JSON's fields, and any other file by its extension."""
        row = dict(self.fields)
        for column in columns:
            if lookup(row, column) is ABSENT and (text := self.read(column)) is not None:
                row[column] = Untyped(text.strip())
        return row


def caption_file(text: str, context: ReadContext) -> list[str]:
    text = text.strip()
    lines = list(filter(None, map(str.strip, text.replace("\r", "\n").split("\n"))))
    if len(lines) > 1 and context.options.caption_lines == "alternatives":
        return lines
    if len(lines) > 1:
        context.info.account.note(
            "A caption file with several lines is one caption. To draw one of its lines each "
            'time, pass caption_lines="alternatives".'
        )
    return [text]


def captions_in(fields: dict[str, Any], chosen: str | None = None) -> list[str]:
    """Empty if it has none."""
    values = {plain(key): value for key, value in fields.items()}
    value = next((values[name] for name in _FIELDS if name in values), None)
    return as_captions(lookup(fields, chosen) if chosen else value)


def as_captions(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return list(map(str, values)) if all(isinstance(each, str) for each in values) else []
