"""Ceilings that keep one wild file from exhausting memory."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from datamodules.errors import BadRecord, DataError, require

MOST_RECORDS = 2**31 - 1  # in a source, whose ids have 32 bits


def check_record_count(name: str, count: int) -> None:
    if count > MOST_RECORDS:
        raise DataError(
            f"{name} has {count:,} records, and a source can hold {MOST_RECORDS:,}. Divide it "
            "among several DataModules, and join those with MixedDataModule."
        )


@dataclass(frozen=True)
class Limits:
    pixels: int = 120_000_000  # in one image
    line_bytes: int = 1 << 20  # in one line of a manifest, or one caption file
    nesting: int = 64  # levels of brackets in JSON
    array_bytes: int = 1 << 28  # in one feature file
    image_bytes: int = 1 << 30  # in one image's file
    document_bytes: int = 1 << 31  # in a file that is parsed whole, such as COCO's JSON

    @classmethod
    def parse(cls, options: Mapping[str, int] | None) -> "Limits":
        names = [field.name for field in fields(cls)]
        for name, value in (options or {}).items():
            require(name in names, "Each key of limits", name, f"one of {', '.join(names)}")
            require(isinstance(value, int) and value > 0, f"The limit {name}", value, "above 0")
        return cls(**(options or {}))

    def check_pixels(self, width: int, height: int) -> None:
        if width * height > self.pixels:
            raise BadRecord(f"{width}x{height} pixels is {self.exceeded('pixels')}", "too large")

    def too_large(self, size: int, name: str) -> BadRecord:
        return BadRecord(f"{size:,} bytes is {self.exceeded(name)}", "too large")

    def exceeded(self, name: str) -> str:
        """The end of an error message."""
        return (
            f"over the limit of {getattr(self, name):,}. "
            f'If that is intended, raise it with limits={{"{name}": N}}.'
        )
