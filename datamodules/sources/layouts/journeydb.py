"""JourneyDB's annotations: JSON Lines with the caption nested under "Task2"."""

import re
from collections.abc import Iterator
from typing import Any

from datamodules.io.files.text import blocks, json_rows
from datamodules.io.storage import DataPath
from datamodules.sources.reading import ReadContext
from datamodules.sources.tables.rows import Rows, rows_of_dicts


def begins(text: str) -> bool:
    return '"img_path"' in text and bool(re.search(r'(?<!\\)"[Tt]ask[123]"\s*:', text))


def read(path: DataPath, context: ReadContext) -> Iterator[Rows]:
    context.info.partial = True  # it comes as many archives, and few people fetch them all
    name, limits = context.name, context.limits
    rows = (row for block in blocks(path, limits) for row in json_rows(*block, name, limits))
    return rows_of_dicts(((number, _flatten(row)) for number, row in rows), context)


def _flatten(row: Any) -> Any:
    """Where the prompt or the caption is absent, the other stands in."""
    if not isinstance(row, dict):
        return row
    caption = _get(_get(row, "task2"), "caption") or _get(row, "prompt")
    prompt = _get(row, "prompt") or caption
    rest = {key: value for key, value in row.items() if key.lower() not in ("prompt", "caption")}
    return {**rest, "prompt": prompt, "caption": caption, "Task2.Caption": caption}


def _get(mapping: Any, name: str) -> Any:
    items = mapping.items() if isinstance(mapping, dict) else ()
    return next((value for key, value in items if key.lower() == name), None)
