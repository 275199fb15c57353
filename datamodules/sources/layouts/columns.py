"""Which of a table's columns holds what."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from PIL import Image

from datamodules.errors import DataError, nearest, require
from datamodules.io.text import JSONNumber
from datamodules.sources.file_kinds import is_image
from datamodules.sources.records import NoPairs, ReadOptions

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


def plain(name: object) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


@lru_cache(maxsize=256)
def split_column(names: tuple[str, ...]) -> str | None:
    return next((name for name in names if plain(name) == "split"), None)


def split_of(row: Mapping[str, Any]) -> str | None:
    """What a record's own fields say. A number is a fold, not a split."""
    cell = None if (name := split_column(tuple(row))) is None else row[name]
    return cell if isinstance(cell, str) and not isinstance(cell, JSONNumber) else None


_FIELD_OF = {plain(n): field for field, names in _ALIASES.items() for n in (field, *names.split())}
_IMAGE_FIELDS = ("img_path", "img_path_win", "img_path_lose", "jpg_0")


def chosen_columns(columns: Mapping[str, str] | None) -> dict[str, str]:
    """The user's `columns=`, keyed by field."""
    for field in columns or {}:
        wanted = f'one of {", ".join(_ALIASES)}, as in columns={{"prompt": "your column"}}'
        require(plain(field) in _FIELD_OF, "Each key of columns", field, wanted)
    return {_FIELD_OF[plain(field)]: name for field, name in (columns or {}).items()}


def is_known(name: str, options: ReadOptions) -> bool:
    named = [*filter(None, options.columns.values()), *options.wanted.all_columns]
    return _field_of(name) is not None or plain(name) in map(plain, named)


def mentions_images(text: str, options: ReadOptions) -> bool:
    """Whether a file that starts with `text` looks like a manifest."""
    own = [plain(options.columns[field]) for field in _IMAGE_FIELDS if field in options.columns]
    keys = re.findall(r'"([^"\n]{1,40})"\s*:', text) + re.split(r"[,;\t|\r\n]", text[:2000])
    if {"source", "target"} <= set(map(plain, keys)):  # as in ControlNet's prompt.json
        own += ["target"] * any(map(is_image, re.split(r'[",;\t|\r\n]', text[:2000])))
    return any(_field_of(key) in _IMAGE_FIELDS or plain(key) in own for key in keys)


def holds_image(cell: object) -> bool:
    if isinstance(cell, Mapping):
        return {"bytes", "path"} <= cell.keys()
    return is_image(cell.strip()) if isinstance(cell, str) else isinstance(cell, Image.Image)


def likely_captions(row: Mapping[str, Any]) -> list[str]:
    """The names of its texts, the one with most words first. They are only for advice."""
    texts = {name: cell for name, cell in row.items() if type(cell) is str}
    return sorted(texts, key=lambda name: -texts[name].count(" "))


def choose_shape(row: Mapping[str, Any], options: ReadOptions) -> str:
    if options.prompts_only:
        return "prompts"
    present = {_field_of(name) for name in row} | set(options.columns)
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
            f"{listed(row)}). Use ImageTextDataModule, or pass columns={{...}}."
        )
    return paired[0]


def match_columns(row: Mapping[str, Any], shape: str, chosen: Mapping[str, str]) -> dict[str, str]:
    """{field: the row's column}. `chosen` overrides the usual names."""
    needed, optional = (fields.split() for fields in SHAPES[shape])
    matched: dict[str, str] = {}
    for field in (*needed, *optional):
        if chosen.get(field) == "" and field in optional:
            continue
        if field in chosen:
            found = [name for name in row if plain(name) == plain(chosen[field])]
        else:
            found = _best([name for name in row if _field_of(name) == field], field, row)
            if shape == "images with text":  # outside pairs, a mere "ref" could be anything
                found = [name for name in found if plain(name) != "ref"]
        if not found and field == "img_path" and field not in chosen:  # as in ControlNet's
            found = [name for name in row if plain(name) == "target" and holds_image(row[name])]
        if not found and field == "prompt" and field not in chosen:
            found = _only_other_text(row, matched)
        if len(found) > 1:
            raise DataError(
                f'{listed(found)} could each be the "{field}". Choose with '
                f'columns={{"{field}": "{found[0]}"}}.'
            )
        if found:
            matched[field] = found[0]
        elif field in needed or field in chosen:
            raise _no_column(row, field, chosen.get(field, field), matched)
    return matched


def _no_column(row: Mapping[str, Any], field: str, name: str, matched: dict[str, str]) -> DataError:
    """Its advice names the likeliest column, by its spelling or else by what it holds."""
    free = {str(own): cell for own, cell in row.items() if own not in matched.values()}
    close = nearest(name, (other for other in free if _field_of(other) is None))
    likely = [own for own, cell in free.items() if holds_image(cell) or isinstance(cell, bytes)]
    if field == "prompt":
        likely = likely_captions({own: cell for own, cell in free.items() if own not in likely})
    remedy = f'Rename the column, or pass columns={{"{field}": "{close or [*likely, "NAME"][0]}"}}.'
    if field == "prompt" and not close and "img_path" in matched:
        otherwise = 'To train with no captions, pass layout="uncaptioned".'
        remedy = f"{remedy} {otherwise}" if free else f"Add a column of captions. {otherwise}"
    return DataError(f'no "{name}" (found {listed([close] if close else row)}). {remedy}')


def _field_of(name: str) -> str | None:
    is_file = str(name).lower().endswith("_file_name")  # as in Hugging Face's imagefolder
    return _FIELD_OF.get(plain(name), "img_path" if is_file else None)


def _best(names: list[str], field: str, row: Mapping[str, Any]) -> list[str]:
    """Among several candidates: the image itself, else the field's own name, else all."""
    embedded = [name for name in names if not isinstance(row[name], str | list | None)]
    own = [name for name in names if plain(name) == plain(field)]
    return (embedded if field in _IMAGE_FIELDS else []) or own or names


def _only_other_text(row: Mapping[str, Any], matched: dict[str, str]) -> list[str]:
    """In an imagefolder, the caption column has no fixed name."""
    if not plain(matched.get("img_path")).endswith("filename"):
        return []
    others = [name for name in row if _field_of(name) is None and plain(name) not in ("", "id")]
    cells = {name: str(row[name]) for name in others if isinstance(row[name], str | list | None)}
    # One row cannot show what a column holds: "5.31" is a score, but "1984" may be a caption.
    possible = [name for name, cell in cells.items() if not re.fullmatch(r"-?\d+\.\d+", cell)]
    if named := [name for name in possible if re.search("caption|prompt|text", plain(name))]:
        return named
    # A whole number or a null leaves doubt about a rival, but is no ground for choosing its column.
    words = (name for name in possible if not re.fullmatch(r"-?(0|[1-9]\d*)", cells[name]))
    return possible if any(row[name] is not None for name in words) else []


def listed(names: Any) -> str:
    return ", ".join(f'"{str(name)[:60]}"' for name in list(names)[:12]) or "nothing"
