"""JourneyDB's annotations: JSON Lines with the caption nested under "Task2"."""

import re
from pathlib import Path
from typing import Any

from datamodules.sources.index import Records
from datamodules.sources.layouts.rows import RowReader
from datamodules.sources.layouts.text import blocks, json_rows
from datamodules.sources.records import Reading


def begins(text: str) -> bool:
    return '"img_path"' in text and bool(re.search(r'(?<!\\)"[Tt]ask[123]"\s*:', text))


def read(path: Path, reading: Reading) -> Records:
    reading.facts.partial = True  # it comes as many archives, and few people fetch them all
    rows = (row for block in blocks(path, reading) for row in json_rows(*block, reading))
    return RowReader(reading, "JourneyDB").read_all((n, _flatten(row)) for n, row in rows)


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
