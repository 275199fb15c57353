"""Text files in whatever encoding and line ending they were saved, in bounded memory."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.errors import DataError
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath
from datamodules.io.versions import TooLarge

_BLOCK_BYTES = 1 << 21
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)


class JSONNumber(str):
    """A number as it was written, so that the caption 1.50 is not turned into 1.5."""

    def __repr__(self) -> str:
        return str(self)


_JSON = json.JSONDecoder(
    parse_int=JSONNumber, parse_float=JSONNumber, parse_constant=JSONNumber, strict=False
)


def head(path: DataPath) -> str:
    """The start of a file, good enough to guess its layout by."""
    if not path.url and not path.is_file():
        return ""
    start = path.read(0, 1 << 16)
    return start.decode(json.detect_encoding(start), "ignore")


def decode(data: bytes, name: str) -> str:
    """A whole file's text."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise _not_unicode(name, data.count(b"\n", 0, error.start) + 1) from error


def read_text(path: DataPath, limits: Limits, limit: str = "document_bytes") -> str:
    """A whole file's text, within one of the limits."""
    try:
        return decode(path.read(most=getattr(limits, limit)), str(path))
    except TooLarge as error:
        raise DataError(f"{path}: {error.size:,} bytes is {limits.exceeded(limit)}") from None


def blocks(path: DataPath, limits: Limits) -> Iterator[tuple[int, bytes]]:
    """(number of the first line, UTF-8 bytes of whole lines)."""
    number, rest = 1, b""
    with path.open() as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(3 if encoding == "utf-8-sig" else 0)
        decoder = None if "utf-8" in encoding else codecs.getincrementaldecoder(encoding)()
        while data := file.read(_BLOCK_BYTES):
            try:
                data = decoder.decode(data).encode() if decoder else data
            except UnicodeError as error:
                raise _not_unicode(str(path), number) from error
            end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
            if end:
                block, rest = b"".join([rest, memoryview(data)[:end]]), b""
                yield number, block
                number += _count_lines(block)
            rest += data[end:]
            if len(rest) > limits.line_bytes:
                raise _too_long(str(path), number, limits)
    if rest:
        yield number, rest + b"\n"


def lines(first: int, block: bytes, name: str, limits: Limits) -> Iterator[tuple[int, str]]:
    """(number, text without its ending) for each line of a block."""
    for number, line in enumerate(block.splitlines(), first):
        if len(line) > limits.line_bytes:
            raise _too_long(name, number, limits)
        try:
            yield number, line.decode().removeprefix("\ufeff")  # files joined by `cat` keep BOMs
        except UnicodeDecodeError as error:
            raise _not_unicode(name, number) from error


def json_rows(first: int, block: bytes, name: str, limits: Limits) -> Iterator[tuple[int, Any]]:
    for number, line in lines(first, block, name, limits):
        if line.strip():
            yield number, parse_json(line, name, limits, number)


def parse_json(text: str, name: str, limits: Limits, line: int = 1) -> Any:
    if text.count("[") + text.count("{") > limits.nesting and _depth(text) > limits.nesting:
        raise DataError(f"{name}, line {line}: nesting is {limits.exceeded('nesting')}")
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{name}, line {line + error.lineno - 1}: not valid JSON ({error.msg}, column "
            f"{error.colno}). Mend or remove the line."
        ) from error
    except RecursionError as error:
        raise DataError(f"{name}, line {line}: nested too deeply to read.") from error


def _too_long(name: str, number: int, limits: Limits) -> DataError:
    limit = limits.exceeded("line_bytes")
    return DataError(f"{name}, line {number}: its length in bytes is {limit}")


def _count_lines(block: bytes) -> int:
    count = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
    return count + block.count(b"\r") - block.count(b"\r\n") if b"\r" in block else count


def _depth(text: str) -> int:
    marks = np.frombuffer(re.sub(r"[^\[\]{}]+", "", _STRING.sub("", text)).encode(), np.uint8)
    opens = (marks == ord("[")) | (marks == ord("{"))
    return int(np.cumsum(opens.view(np.int8) * 2 - 1, dtype=np.int32).max(initial=0))


def _not_unicode(name: str, line: int) -> DataError:
    return DataError(
        f"{name}, line {line}: the text is neither UTF-8 nor UTF-16, and other encodings cannot "
        "be told apart. Save the file as UTF-8."
    )
