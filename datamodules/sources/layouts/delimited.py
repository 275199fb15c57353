"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import Any

from datamodules.errors import DataError
from datamodules.io.storage import DataPath
from datamodules.io.text import blocks, lines
from datamodules.sources.index import IndexRows, NoRecords
from datamodules.sources.layouts.columns import is_known, plain
from datamodules.sources.layouts.rows import RowReader
from datamodules.sources.records import ReadContext

_DELIMITERS = ",\t;|"


def read(path: DataPath, context: ReadContext) -> IndexRows:
    start, dialect = _find_header(path, context)
    if dialect["delimiter"] == "\t" and _is_unquoted(path, context, start, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    kind = "TSV" if dialect["delimiter"] == "\t" else "CSV"
    reader = RowReader(context, kind)
    if dialect["delimiter"] == ";":  # as spreadsheets write it where the comma is the decimal mark
        reader.extras.allow_decimal_commas()
    return reader.read_all(_rows(path, context, start, dialect))


def _is_unquoted(path: DataPath, context: ReadContext, start: int, dialect: dict[str, Any]) -> bool:
    """TSV is often written with no quoting at all, so a caption may open with a bare quote."""

    def count(**quoting: int) -> int:
        try:
            return sum(1 for _ in _rows(path, context, start, dialect | quoting))
        except DataError:
            return -1

    # If every line is a whole row by itself, then quotes that join lines have swallowed rows.
    return count(quoting=csv.QUOTE_NONE) > count()


def _lines(path: DataPath, context: ReadContext) -> Iterator[str]:
    for block in blocks(path, context.limits):
        yield from (line + "\n" for _, line in lines(*block, context.name, context.limits))


def _find_header(path: DataPath, context: ReadContext) -> tuple[int, dict[str, Any]]:
    """(lines above the header, dialect). The header is the early line with most known names."""
    best = None
    for above, line in enumerate(islice(_lines(path, context), 50)):
        for delimiter in _DELIMITERS if line.strip() else ():
            cells = line[:10_000].split(delimiter)
            known = len(
                {plain(cell) for cell in cells if is_known(cell.strip('"\n '), context.options)}
            )
            could_be = len(cells) > 1 or context.options.prompts_only
            score = (min(known, 2) if could_be else 0, len(cells) > 1, -above, known)
            spaced = delimiter != "\t" and all(cell.startswith(" ") for cell in cells[1:])
            if best is None or score > best[0]:
                best = (score, above, {"delimiter": delimiter, "skipinitialspace": spaced})
    if best is None:
        raise NoRecords(f"{path} is empty. Check that it is the right file.")
    return best[1], best[2]


def _rows(
    path: DataPath, context: ReadContext, start: int, dialect: dict[str, Any]
) -> Iterator[tuple[int, dict[str, str]]]:
    reader = csv.reader(islice(_lines(path, context), start, None), strict=True, **dialect)
    number = start + 1
    try:
        header = next(reader)
        names = [name.strip() for name in header]
        while names and not names[-1]:
            names.pop()
        for name in names:
            if names.count(name) > 1 and is_known(name, context.options):
                raise context.error(number, f'two columns are called "{name}". Rename one.')
        number = start + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells)) and cells != header:
                if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                    raise context.error(
                        number,
                        f"{len(cells)} fields, but the header has {len(names)}. Put double quotes "
                        f"round any text that holds {dialect['delimiter']!r} or a line break.",
                    )
                yield number, dict(zip(names, cells, strict=False))
            number = start + reader.line_num + 1
    except csv.Error as error:
        message = f'not valid CSV ({error}). Close each quote, and double (") those inside text.'
        raise context.error(number, message) from error
