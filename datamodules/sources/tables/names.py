"""Which of a table's columns holds what."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from PIL import Image

from datamodules.errors import DataError, nearest, require
from datamodules.io.files.text import JSONNumber
from datamodules.io.urls import hide_in_text
from datamodules.sources.discovery.file_kinds import is_image
from datamodules.sources.reading import ImageRef, NoPairs, ReadOptions
from datamodules.sources.tables.rows import Row, find_name, plain

# Each field, under the name that messages use, and the other names that it goes by.
_ALIASES = {
    "img_path": "image image_path image_file image_name img file_name file_path file path "
    "jpg png webp",
    "prompt": "caption text captions txt description",
    "width": "",
    "height": "",
    "img_path_win": "chosen win winner image_win images_win chosen_file_name",
    "img_path_lose": "rejected lose loser image_lose images_lose rejected_file_name",
    "ref_img_path": "ref image_ref images_ref img_path_ref",
    "jpg_0": "image_0",
    "jpg_1": "image_1",
    **dict.fromkeys(("label_0", "label_1", "has_label", "are_different"), ""),
    **dict.fromkeys(("human_preference", "rank", "prompt_id"), ""),
}
# The fields that each kind of row needs, then those that it may have. The first marks the kind.
SHAPES = {
    "pairs": ("img_path_win img_path_lose prompt", "ref_img_path width height"),
    "Pick-a-Pic": ("jpg_0 jpg_1 label_0 prompt", "label_1 has_label are_different"),
    "preferences": ("human_preference img_path prompt", ""),
    "rankings": ("rank img_path prompt", "prompt_id width height"),
    "images with text": ("img_path prompt", "ref_img_path width height"),
    "prompts": ("prompt", ""),
}
_FIELD_OF = {plain(n): field for field, names in _ALIASES.items() for n in (field, *names.split())}
_IMAGE_FIELDS = ("img_path", "img_path_win", "img_path_lose", "jpg_0", "jpg_1")
_MOST_CHOICES = 8
NO_CAPTIONS = 'To train with no captions, pass layout="uncaptioned".'


def chosen_columns(columns: Mapping[str, str] | None) -> dict[str, str]:
    """The user's `columns=`, keyed by field."""
    for field in columns or {}:
        wanted = f'one of {", ".join(_ALIASES)}, as in columns={{"prompt": "your column"}}'
        require(plain(field) in _FIELD_OF, "Each key of columns", field, wanted)
    return {_FIELD_OF[plain(field)]: name for field, name in (columns or {}).items()}


def field_of(name: str) -> str | None:
    is_file = str(name).lower().endswith("_file_name")  # as in Hugging Face's imagefolder
    return _FIELD_OF.get(plain(name), "img_path" if is_file else None)


def known_names(options: ReadOptions) -> set[str]:
    """In their plain spelling: the usual ones, and those that the user has named."""
    named = [*options.columns.values(), *options.wanted.all_columns]
    return {*_FIELD_OF, *filter(None, map(plain, named))}


def mentions_images(text: str, options: ReadOptions) -> bool:
    """Whether a file that starts with `text` looks like a manifest."""
    named = [plain(options.columns[field]) for field in _IMAGE_FIELDS if field in options.columns]
    keys = re.findall(r'"([^"\n]{1,40})"\s*:', text) + re.split(r"[,;\t|\r\n]", text[:2000])
    if {"source", "target"} <= set(map(plain, keys)):  # as in ControlNet's prompt.json
        named += ["target"] * any(map(is_image, re.split(r'[",;\t|\r\n]', text[:2000])))
    return any(field_of(key) in _IMAGE_FIELDS or plain(key) in named for key in keys)


def holds_image(cell: object) -> bool:
    if isinstance(cell, Mapping):
        return {"bytes", "path"} <= cell.keys()
    if isinstance(cell, list):
        return any(map(holds_image, cell))
    if isinstance(cell, str):
        return is_image(cell.strip())
    is_array = getattr(cell, "ndim", 0) > 1 and str(getattr(cell, "dtype", "")).endswith("uint8")
    return is_array or isinstance(cell, Image.Image | ImageRef)


def choose_shape(names: Iterable[str], options: ReadOptions) -> str:
    if options.prompts_only:
        return "prompts"
    present = set(map(field_of, names)) | set(options.columns)
    paired = [shape for shape in list(SHAPES)[:-2] if SHAPES[shape][0].split()[0] in present]
    if "img_path_lose" in present:
        paired = ["pairs"]
    if not options.pairs:
        if paired and "img_path" not in present:
            raise DataError("these are preference pairs. Use DPOPairDataModule (--config dpo).")
        return "images with text"
    if not paired:
        raise NoPairs(
            'no "img_path_win" and "img_path_lose", nor any other layout of pairs (found '
            f"{listed(names)}). Use ImageTextDataModule, or pass columns={{...}}."
        )
    return paired[0]


def usual_column(row: Row, field: str) -> str | None:
    """The column that goes by one of a field's names. Of several, an image itself comes first."""
    names = [name for name in row if field_of(name) == field]
    embedded = [name for name in names if not isinstance(row[name], str | list | None)]
    exact = [name for name in names if plain(name) == plain(field)]
    return _the_one((embedded if field in _IMAGE_FIELDS else []) or exact or names, field, row)


def needed_column(row: Row, field: str, chosen: str | None, taken: Mapping[str, str]) -> str:
    """From a table's first row. `taken` are the columns of the fields before this one."""
    found = find_name(row, chosen) if chosen is not None else usual_column(row, field)
    if found is None and chosen is None and field == "img_path":  # as in ControlNet's
        found = next((n for n in row if plain(n) == "target" and holds_image(row[n])), None)
    if found is None and chosen is None and field == "prompt":
        found = _the_one(_captions_of_imagefolder(row, taken), field, row)
    if found is None:
        raise no_column(row, field, chosen or field, taken)
    return found


def no_column(row: Row, field: str, name: str, taken: Mapping[str, str]) -> DataError:
    free = {str(column): cell for column, cell in row.items() if column not in taken.values()}
    close = nearest(name, (column for column in free if field_of(column) is None))
    if field in _IMAGE_FIELDS:
        candidates = [n for n, cell in free.items() if holds_image(cell) or type(cell) is bytes]
    else:
        candidates = possible_captions(free) if field == "prompt" else []
    if close and candidates in ([], [close]):
        return DataError(f'no "{name}" (found "{close}"). {choices(field, [close], free)}')
    remedy = choices(field, candidates, free) if candidates else "Add that column."
    if field == "prompt" and "img_path" in taken:
        remedy += f" {NO_CAPTIONS}"
    return DataError(f'no "{name}" (found {listed(row)}). {remedy}')


def possible_captions(row: Row) -> list[str]:
    """The columns that hold text, other than the names of images."""
    firsts = {n: cell[0] if cell and type(cell) is list else cell for n, cell in row.items()}
    texts = (n for n, cell in firsts.items() if isinstance(cell, str) and not holds_image(cell))
    return [name for name in texts if not isinstance(firsts[name], JSONNumber)]


def choices(field: str, candidates: list[str], row: Row) -> str:
    """Advice that lists every column that could serve, each with a value of its own."""
    offers = [
        f'columns={{"{field}": "{name}"}} (such as {example(row[name])})'
        for name in candidates[:_MOST_CHOICES]
    ]
    return f"Pass {', or '.join(offers)}{', or another' * (len(candidates) > len(offers))}."


def example(cell: Any) -> str:
    if isinstance(cell, ImageRef):
        return repr(cell.path)
    is_printable = isinstance(cell, str | int | float | None) or not holds_image(cell)
    if isinstance(cell, bytes) or not (is_printable or isinstance(cell, list)):
        return "an embedded image"
    text = hide_in_text(repr(cell))
    return text if len(text) <= 60 else f"{text[:57]}..."


def listed(names: Iterable[Any]) -> str:
    shown = [name for name in names if not str(name).startswith("(the ")][:12]
    return ", ".join(f'"{str(name)[:60]}"' for name in shown) or "nothing"


def _the_one(candidates: list[str], field: str, row: Row) -> str | None:
    if len(candidates) > 1:
        advice = choices(field, candidates, row)
        raise DataError(f'{listed(candidates)} could each be the "{field}". {advice}')
    return next(iter(candidates), None)


def _captions_of_imagefolder(row: Row, taken: Mapping[str, str]) -> list[str]:
    """In an imagefolder, the caption column has no fixed name."""
    if not plain(taken.get("img_path")).endswith("filename"):
        return []
    others = [name for name in row if field_of(name) is None and plain(name) not in ("", "id")]
    others = [
        n for n in others if isinstance(row[n], str | list | None) and not holds_image(row[n])
    ]
    # One row cannot show what a column holds: "5.31" is a score, but "1984" may be a caption.
    possible = [name for name in others if not re.fullmatch(r"-?\d+\.\d+", str(row[name]))]
    if named := [name for name in possible if re.search("caption|prompt|text", plain(name))]:
        return named
    # A whole number or a null leaves doubt about a rival, but is no ground for choosing its column.
    words = (name for name in possible if not re.fullmatch(r"-?(0|[1-9]\d*)", str(row[name])))
    return possible if any(row[name] is not None for name in words) else []
