"""One JSON object of captions by image, such as kohya's fine-tuning metadata."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from datamodules.errors import DataError
from datamodules.io.files.text import JSONNumber, head, parse_json, read_text
from datamodules.io.storage import DataPath
from datamodules.sources.discovery.file_kinds import is_harmless, is_image, suffix_of
from datamodules.sources.discovery.split_names import chosen_splits, splits_of_tables
from datamodules.sources.layouts.folders.matching import bare_name, match_by_ending
from datamodules.sources.layouts.siblings import as_captions, captions_in
from datamodules.sources.reading import Folder, ReadContext, ReadOptions
from datamodules.sources.tables.names import (
    choices,
    holds_image,
    listed,
    mentions_images,
    possible_captions,
)

_KEY = re.compile(r'("(?:[^"\\\n]|\\.){1,500}")\s*:\s*["{\[]')
_MOST_CANDIDATES = 50


def folder_of(path: DataPath, image_root: DataPath | None, options: ReadOptions) -> Folder | None:
    """If the user has named such a file, the folder of images that it is for."""
    if path.suffix.lower() != ".json" or options.prompts_only:
        return None
    text = head(path)
    if (
        mentions_images(text, options)
        or not _keys_in(text)
        or re.search(r'"\.\.[/\\][^"]*"\s*:', text)
    ):
        return None
    root = image_root or path.parent
    if not root.is_folder():
        return None
    images = list(filter(is_image, root.walk(keep_refused=True)))
    if not _keys_in(text) & set(map(bare_name, images)):
        return None
    name = path.seen_from(root)
    return Folder(root, [*images, name], keyed=name)


def find(folder: Folder, images: Collection[str], context: ReadContext) -> str:
    """Such a file among a folder's, or ""."""
    names = set(map(bare_name, images))
    files = (name for name in folder.files if suffix_of(name) == ".json" and not is_harmless(name))
    others = [name for name in files if bare_name(name[: -len(".json")]) not in names]
    found = [n for n in others[:_MOST_CANDIDATES] if _keys_in(head(folder.path(n))) & names]
    if not found:
        return ""
    marks = splits_of_tables(found)
    chosen = chosen_splits(marks, context.options.split, folder.root)
    found = [name for name in found if marks[name] in chosen]
    if len(found) > 1:
        options = ", or ".join(f'{context.options.split}="{folder.path(n)}"' for n in found[:8])
        raise DataError(f"{folder.root} holds several files of captions. Name one: {options}.")
    return found[0]


def read(
    folder: Folder, name: str, images: Collection[str], context: ReadContext
) -> tuple[dict[str, list[str]], dict[str, dict[str, Any]]]:
    """(the captions, the fields), each by image."""
    path, chosen = folder.path(name), context.options.columns.get("prompt")
    document = parse_json(read_text(path, context.limits), str(path), context.limits)
    names = set(map(bare_name, images))
    candidates = [document, *document.values()]  # it may be inside, as in {"images": {...}}
    keyed = (
        own for own in candidates if isinstance(own, dict) and names & set(map(bare_name, own))
    )
    document = next(keyed, document)
    keys = match_by_ending({own: str(folder.path(own)) for own in images}, document, str(path))
    captions, rows = {}, {}
    for image, key in keys.items():
        value = document[key]
        rows[image] = value if isinstance(value, dict) else {}
        if context.options.wanted.prompts:
            captions[image] = as_captions(value) or [""]
        elif rows[image]:
            captions[image] = captions_in(value, chosen, f"{path}, {key}")
        elif not (chosen or isinstance(value, JSONNumber) or holds_image(value)):
            captions[image] = as_captions(value)
    if not any(captions.values()):
        raise _no_captions(path, chosen or "caption", next(iter(rows.values()), {}))
    for key in sorted(document.keys() - set(keys.values())):
        context.info.account.leave_out("captions with no image here", key)
    return {image: texts for image, texts in captions.items() if texts}, rows


def _no_captions(path: DataPath, name: str, fields: dict[str, Any]) -> DataError:
    candidates = possible_captions(fields)
    advice = choices("prompt", candidates, fields) if candidates else "Add them."
    return DataError(
        f'{path} lists images, but no "{name}" for them (found {listed(fields)}). {advice} '
        'To do without that file, pass layout="uncaptioned".'
    )


def _keys_in(text: str) -> set[str]:
    keys = set()
    for key in _KEY.findall(text) if text.lstrip().startswith("{") else ():
        with suppress(ValueError):
            keys.add(bare_name(json.loads(key)))
    return keys
