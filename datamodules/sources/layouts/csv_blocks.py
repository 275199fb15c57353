"""Blocks of a CSV file through Arrow's parser, where it is sure to read them as Python's does."""

import codecs
import csv
import io
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from datamodules.io.limits import Limits


class Block(NamedTuple):
    numbers: np.ndarray  # the line that each row begins on
    columns: list[pa.StringArray]


def parse_block(
    first: int, block: bytes, header: list[str], dialect: dict[str, Any], limits: Limits
) -> Block | None:
    """None unless it is whole rows, all with the header's width, and none of them blank."""
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n")
    if b"\r" in block or codecs.BOM_UTF8 in block or not _is_well_quoted(block, dialect):
        return None
    names = list(map(str, range(len(header))))
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(block),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(block) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=dialect["delimiter"],
                quote_char='"' if _has_quoting(dialect) else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowException:
        return None
    columns = [column.combine_chunks() for column in table.columns]
    ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
    lengths = np.ones(len(table), np.int64)  # in lines
    if len(table) != len(ends):
        lengths += sum(pc.count_substring(column, "\n").to_numpy() for column in columns)
    longest = np.diff(ends[lengths.cumsum() - 1], prepend=-1).max()
    if longest > min(limits.line_bytes, csv.field_size_limit()) or _has_no_data(columns, header):
        return None
    return Block(first + lengths.cumsum() - lengths, columns)


def _has_quoting(dialect: dict[str, Any]) -> bool:
    return dialect.get("quoting") != csv.QUOTE_NONE


def _is_well_quoted(block: bytes, dialect: dict[str, Any]) -> bool:
    """Arrow takes text after a closing quote, and a quote that is never closed."""
    if not dialect["skipinitialspace"] and not (_has_quoting(dialect) and b'"' in block):
        return True
    delimiter = re.escape(dialect["delimiter"]).replace("\\\t", "\t")
    never_first = " " * dialect["skipinitialspace"] + '"' * _has_quoting(dialect)
    field = rf"[^{never_first}{delimiter}\n][^{delimiter}\n]*"
    field += r'|"(?:[^"]|"")*"' * _has_quoting(dialect)
    whole = rf"^(?:(?:{field})?[{delimiter}\n])*$"
    return pc.match_substring_regex(pa.array([block], pa.binary()), whole)[0].as_py()


def _has_no_data(columns: list[pa.StringArray], header: list[str]) -> bool:
    """Whether a row is blank, or the header again."""
    is_blank, is_header = (np.ones(len(columns[0]), bool) for _ in range(2))
    for name, column in zip(header, columns, strict=True):
        if is_blank.any() or is_header.any():
            is_blank &= pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy() == 0
            is_header &= np.asarray(pc.equal(column, name))
    return bool(is_blank.any() or is_header.any())
