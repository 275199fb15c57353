"""A text file with a prompt on each line."""

from datamodules.io.storage import DataPath
from datamodules.io.text import blocks, lines
from datamodules.sources.index import IndexRows
from datamodules.sources.layouts.rows import RowReader
from datamodules.sources.records import ReadContext
from datamodules.sources.wanted import SOURCE_ROW

TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")


def read(path: DataPath, context: ReadContext) -> IndexRows:
    rows = (
        (number, {"prompt": line.strip(), SOURCE_ROW: number - 1})
        for block in blocks(path, context.limits)
        for number, line in lines(*block, context.name, context.limits)
        if line.strip()
    )
    return RowReader(context, "text").read_all(rows)
