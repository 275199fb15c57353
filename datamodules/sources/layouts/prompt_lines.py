"""A text file with a prompt on each line."""

from collections.abc import Iterator

from datamodules.io.files.text import blocks, lines
from datamodules.io.storage import DataPath
from datamodules.sources.reading import ReadContext, ReadOptions
from datamodules.sources.tables.rows import Rows, rows_of_dicts
from datamodules.sources.wanted import SOURCE_ROW

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")


def begins(text: str, suffix: str, options: ReadOptions) -> bool:
    return options.prompts_only and suffix not in _TABLES and not text.startswith('{"')


def read(path: DataPath, context: ReadContext) -> Iterator[Rows]:
    rows = (
        (number, {"prompt": line.strip(), SOURCE_ROW: number - 1})
        for block in blocks(path, context.limits)
        for number, line in lines(*block, context.name, context.limits)
        if line.strip()
    )
    return rows_of_dicts(rows, context)
