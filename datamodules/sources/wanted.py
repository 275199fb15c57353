"""What a user asks of each record, beyond its image and its caption."""

import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import require
from datamodules.io.urls import is_url
from datamodules.sources.fields import LOSER, REFERENCE, WINNER
from datamodules.sources.paths import contains, for_each_distinct, normalized, split_at_last

# Columns that every record has.
SOURCE_FILE, SOURCE_ROW, SOURCE_KEY = "source_file", "source_row", "source_key"
_URL = re.compile(r"(\w+://[^/]*)([^?]*)(\?.*)?")
_PLACEHOLDER = re.compile(r"\{(stem|name|suffix)\}")


@dataclass(frozen=True)
class ExtraImage:
    name: str
    column: str = ""
    pattern: str = ""
    is_mask: bool = False
    may_stretch: bool = field(default=False, repr=False)  # it does not change an index

    @property
    def is_sought(self) -> bool:
        """Whether only a look at the files tells what the pattern leads to."""
        return "*" in self.pattern or self.name == REFERENCE

    def beside(self, image: str) -> str:
        """Where the pattern leads from an image's path."""
        host, query = "", ""
        if url := _URL.fullmatch(image):
            host, image, query = url.groups("")
        folder, name = posixpath.split(image)
        stem, suffix = posixpath.splitext(name)
        parts = {"stem": stem, "name": name, "suffix": suffix}
        path = _PLACEHOLDER.sub(lambda match: parts[match[1]], self.pattern)
        if is_url(path):
            return path
        return host + posixpath.normpath(posixpath.join(folder, path)) + query

    def beside_all(self, images: pa.StringArray) -> pa.StringArray:
        way, slash, file = self.pattern.rpartition("/")
        folders, names = split_at_last(images, "/")
        stems, suffixes = split_at_last(names, ".")
        has_suffixes = pc.all(pc.greater(pc.binary_length(stems), 1)).as_py()
        if "{" in way or is_url(way) or contains(images, b"://") or not has_suffixes:
            return pa.array(map(self.beside, images.to_pylist()), pa.string())
        parts = {
            "name": names,
            "stem": pc.binary_slice(stems.cast(pa.binary()), 0, -1).view(pa.string()),
            "suffix": pc.binary_join_element_wise("", suffixes, "."),
        }
        pieces = [parts[own] if at % 2 else own for at, own in enumerate(_PLACEHOLDER.split(file))]
        folders = for_each_distinct(
            folders, lambda own: normalized(posixpath.join(own, way + slash))
        )
        return pc.binary_join_element_wise(folders, *pieces, "")


@dataclass(frozen=True)
class Wanted:
    columns: tuple[str, ...] = ()  # for batches and for filters
    images: tuple[ExtraImage, ...] = ()
    prompts: tuple[tuple[str, float], ...] = ()  # (column, weight), the heaviest first
    references: tuple[ExtraImage, ...] = ()

    @property
    def all_images(self) -> tuple[ExtraImage, ...]:
        return self.references + self.images

    @property
    def text_columns(self) -> list[str]:
        return [*self.columns, *(column for column, _ in self.prompts)]

    @property
    def all_columns(self) -> list[str]:
        return [*self.text_columns, *(image.column for image in self.all_images if image.column)]


def parse_extra_images(given: Mapping[str, Any] | None) -> tuple[ExtraImage, ...]:
    require(isinstance(given, Mapping | None), "extra_images", given, "a dict of {name: column}")
    images = []
    for name, spec in (given or {}).items():
        is_free = re.fullmatch(r"\w+", str(name)) and name not in (WINNER, LOSER)
        require(bool(is_free), "Each name in extra_images", name, 'one word, not "win" or "lose"')
        own = dict(spec) if isinstance(spec, Mapping) else {"column": spec}
        kind, stretch = own.pop("kind", "image"), own.pop("stretch", False)
        require(
            kind in ("image", "mask")
            and isinstance(stretch, bool)
            and list(own) in (["column"], ["pattern"])
            and all(isinstance(value, str) and value for value in own.values()),
            f'extra_images["{name}"]',
            spec,
            'a column, or a dict with "column" or "pattern", and perhaps "kind": "image" or '
            '"mask", and "stretch": true',
        )
        is_sound = not re.search("[{}]", _PLACEHOLDER.sub("", own.get("pattern", "")))
        is_sound &= "*" not in own.get("pattern", "").rpartition("/")[0]
        wanted = "made of text, {stem}, {name} and {suffix}, with any * in its last part"
        require(is_sound, "A pattern", spec, wanted)
        images.append(ExtraImage(name, **own, is_mask=kind == "mask", may_stretch=stretch))
    return tuple(images)


def parse_prompt_columns(given: Mapping[str, float] | None) -> tuple[tuple[str, float], ...]:
    if given is None:
        return ()
    weights = list(given.values()) if isinstance(given, Mapping) else []
    is_sound = all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in weights)
    wanted = "{column: weight}, with no weight below 0 and one above"
    require(is_sound and any(weights), "prompt_columns", given, wanted)
    used = [(str(column), float(weight)) for column, weight in given.items() if weight]
    return tuple(sorted(used, key=lambda each: -each[1]))


def parse_references(given: str | Sequence[str] | None) -> tuple[ExtraImage, ...]:
    """Text with a placeholder in it is a pattern, and any other a column."""
    names = [given] if isinstance(given, str) else [] if given is None else given
    is_sound = isinstance(names, Sequence) and all(isinstance(own, str) and own for own in names)
    require(is_sound, "references", given, "a column or a pattern, or a list of those")
    specs = ({"pattern" if "{" in name else "column": name} for name in names)
    return tuple(parse_extra_images({REFERENCE: spec})[0] for spec in specs)
