"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.imaging.formats import SUFFIXES
from datamodules.io.files.text import blocks, lines
from datamodules.io.storage import DataPath
from datamodules.sources.discovery.file_kinds import is_image
from datamodules.sources.index.writing import NoRecords
from datamodules.sources.layouts.csv_blocks import Block, parse_block
from datamodules.sources.reading import ReadContext
from datamodules.sources.tables.names import choices, field_of, known_names, possible_captions
from datamodules.sources.tables.rows import Rows, plain, rows_of_arrow

_DELIMITERS = ",\t;|"
_IMAGE = rf"[^\t,;|]*?(?:{'|'.join(map(re.escape, SUFFIXES))})(?:#\d+)?\"? *"  # Flickr's have #0
_NUMBER = r"#[0-9]+$"
_IMAGE_FIRST = re.compile(rf"{_IMAGE}([,\t;|])(.*)", re.IGNORECASE)
_IMAGE_LAST = re.compile(rf"(.*)([,\t;|]){_IMAGE}", re.IGNORECASE)


def lists_captioned_images(text: str) -> bool:
    """Whether a file that starts so has images with words, and no header."""
    found = _first_row_of_data(text.splitlines()[:50])
    return found is not None and bool(re.search(r"[^\W\d_]", found[2])) and "://" not in found[2]


def read(path: DataPath, context: ReadContext) -> Iterator[Rows]:
    start, dialect = _find_header(path, context)
    if dialect["delimiter"] == "\t":
        context.info.layout = "TSV"
        if _is_unquoted(path, context, start, dialect):
            dialect["quoting"] = csv.QUOTE_NONE
    # Spreadsheets write semicolons where the comma is the decimal mark.
    context.info.has_decimal_commas = dialect["delimiter"] == ";"
    return map((table := _Table(path, context, start, dialect)).rows_of, table.blocks())


def _is_unquoted(path: DataPath, context: ReadContext, start: int, dialect: dict[str, Any]) -> bool:
    """TSV is often written with no quoting at all, so a caption may open with a bare quote."""

    def count(**quoting: int) -> int:
        try:
            table = _Table(path, context, start, dialect | quoting)
            return sum(len(block.numbers) for block in table.blocks())
        except DataError:
            return -1

    if not any(b'"' in block for _, block in blocks(path, context.limits)):
        return False
    # If every line is a whole row by itself, then quotes that join lines have swallowed rows.
    return count(quoting=csv.QUOTE_NONE) > count()


def _lines(path: DataPath, context: ReadContext) -> Iterator[str]:
    for block in blocks(path, context.limits):
        yield from (line + "\n" for _, line in lines(*block, context.name, context.limits))


def _find_header(path: DataPath, context: ReadContext) -> tuple[int, dict[str, Any]]:
    """(lines above the header, dialect). The header is the early line with most known names."""
    best, early = None, list(islice(_lines(path, context), 50))
    if not context.options.prompts_only and (found := _first_row_of_data(early)):
        return found[0], {"delimiter": found[1], "skipinitialspace": True, "has_header": False}
    names = known_names(context.options)
    for above, line in enumerate(early):
        for delimiter in _DELIMITERS if line.strip() else ():
            cells = line[: None if above < 5 else 10_000].split(delimiter)
            known = len({plain(c) for c in cells if plain(c) in names or field_of(c.strip('"\n '))})
            could_be = len(cells) > 1 or context.options.prompts_only
            score = (min(known, 2) if could_be else 0, len(cells) > 1, -above, known)
            spaced = delimiter != "\t" and all(cell.startswith(" ") for cell in cells[1:])
            if best is None or score > best[0]:
                best = (score, above, {"delimiter": delimiter, "skipinitialspace": spaced})
    if best is None:
        raise NoRecords(str(path))
    return best[1], best[2]


def _first_row_of_data(early: list[str]) -> tuple[int, str, str] | None:
    """(lines above it, the delimiter, what it has beside the image), if no header is above it."""
    for above, line in enumerate(line.strip()[:2000] for line in early):
        if line.startswith(("{", "[")):
            return None
        first, last = _IMAGE_FIRST.fullmatch(line), _IMAGE_LAST.fullmatch(line)
        if found := (first and (first[1], first[2])) or (last and (last[2], last[1])):
            has_header = any(found[0] in earlier for earlier in early[:above])
            return None if has_header else (above, *found)
    return None


def _names_for(cells: list[str], line: int, context: ReadContext) -> list[str]:
    """With no header, columns go by their numbers, except the image's and a lone caption's."""
    names = [str(number) for number in range(1, len(cells) + 1)]
    while not cells[len(names) - 1].strip() and len(names) > 2:
        names.pop()
    images = [at for at, cell in enumerate(cells) if is_image(_without_number(cell))]
    if images and "img_path" not in context.options.columns:
        names[images[0]] = "img_path"
        if len(names) == 2 and len(images) == 1 and "prompt" not in context.options.columns:
            names[1 - images[0]] = "prompt"
    options, row = context.options, dict(zip(names, cells, strict=False))
    if len(images) > 1 and "img_path" not in options.columns:
        advice = choices("img_path", [str(at + 1) for at in images], _by_number(cells))
        raise context.error(line, f"there is no header, and several images. {advice}")
    if len(names) > 2 and options.needs_caption and "prompt" not in options.columns:
        advice = choices("prompt", possible_captions(row), row)
        raise context.error(
            line,
            f"there is no header, and {len(names)} fields. A caption with the separator in it "
            f"needs double quotes. Otherwise, say which field it is. {advice}",
        )
    return names


def _by_number(cells: list[str]) -> dict[str, str]:
    return {str(number): cell for number, cell in enumerate(cells, 1)}


def _without_number(path: str) -> str:
    return re.sub(_NUMBER, "", path.strip())


class _Table:
    """The rows below the header: by the block where that can be done, and else one by one."""

    def __init__(
        self, path: DataPath, context: ReadContext, start: int, dialect: dict[str, Any]
    ) -> None:
        self._context, self._dialect = context, dict(dialect)
        self._has_header = self._dialect.pop("has_header", True)
        self._blocks = blocks(path, context.limits)
        self._waiting = deque[tuple[int, str]]()  # the rest of the block that is read by the line
        self._reader = csv.reader(islice(self._lines(), start, None), strict=True, **self._dialect)
        self._first = self._next_cells(start + 1)
        self._first_number = start + 1
        self._header = self._first
        if not self._has_header:
            self._header = _names_for(self._first, start + 1, context)
        self._names = [name.strip() for name in self._header]
        while self._names and not self._names[-1]:
            self._names.pop()
        known = known_names(context.options)
        for name, count in Counter(self._names).items():
            if count > 1 and (plain(name) in known or field_of(name)):
                raise context.error(start + 1, f'two columns are called "{name}". Rename one.')

    def blocks(self) -> Iterator[Block]:
        context, header = self._context, self._header
        if not self._has_header:
            yield from self._block_of([(self._first_number, self._first)])
        rest = "".join(line + "\n" for _, line in self._waiting).encode()
        first_block = [(self._waiting[0][0], rest)] if rest else []
        self._waiting.clear()
        for first, block in chain(first_block, self._blocks):
            if len(header) == len(self._names) and (
                parsed := parse_block(first, block, header, self._dialect, context.limits)
            ):
                yield parsed
            else:
                self._waiting.extend(lines(first, block, context.name, context.limits))
                yield from self._block_of(self._waiting_rows())

    def rows_of(self, block: Block) -> Rows:
        columns = dict(zip(self._names, block.columns, strict=True))
        if not self._has_header and "img_path" in columns:
            paths = pc.utf8_trim_whitespace(columns["img_path"])
            columns["img_path"] = pc.replace_substring_regex(paths, _NUMBER, "")
        return rows_of_arrow(pa.record_batch(columns), block.numbers, is_untyped=True)

    def _waiting_rows(self) -> Iterator[tuple[int, list[str]]]:
        while self._waiting:
            number = self._waiting[0][0]
            yield number, self._next_cells(number)

    def _block_of(self, rows: Iterable[tuple[int, list[str]]]) -> Iterator[Block]:
        numbers, table, width = [], [], len(self._names)
        for number, cells in rows:
            if not any(map(str.strip, cells)) or cells == self._header:
                continue
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise self._context.error(
                    number,
                    f"{len(cells)} fields, but the {'header' if self._has_header else 'first row'} "
                    f"has {width}. Put double quotes round any text that holds "
                    f"{self._dialect['delimiter']!r} or a line break.",
                )
            numbers.append(number)
            table.append(cells)
        if table:
            columns = islice(zip(*table, strict=False), width)
            yield Block(np.array(numbers), [pa.array(column, pa.string()) for column in columns])

    def _next_cells(self, number: int) -> list[str]:
        try:
            return next(self._reader)
        except csv.Error as error:
            remedy = 'Close each quote, and double (") those inside text.'
            raise self._context.error(number, f"not valid CSV ({error}). {remedy}") from error

    def _lines(self) -> Iterator[str]:
        """A row with line breaks in it may go on into the next block."""
        context = self._context
        while True:
            while self._waiting:
                yield self._waiting.popleft()[1] + "\n"
            if (block := next(self._blocks, None)) is None:
                return
            self._waiting.extend(lines(*block, context.name, context.limits))
