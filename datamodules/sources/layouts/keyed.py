"""One JSON object of captions by image, such as kohya's fine-tuning metadata."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from posixpath import relpath
from typing import Any

from datamodules.errors import DataError
from datamodules.io.storage import DataPath
from datamodules.io.text import JSONNumber, head, parse_json, read_text
from datamodules.sources.file_kinds import is_harmless, is_image, suffix_of
from datamodules.sources.layouts.columns import listed, mentions_images
from datamodules.sources.layouts.matching import bare_name, match_by_ending
from datamodules.sources.layouts.siblings import as_captions, captions_in
from datamodules.sources.records import Folder, ReadContext, ReadOptions
from datamodules.sources.splits import chosen_splits, splits_of_tables

_KEY = re.compile(r'("(?:[^"\\\n]|\\.){1,500}")\s*:\s*["{\[]')
_MOST_CANDIDATES = 50


def folder_of(path: DataPath, image_root: DataPath | None, options: ReadOptions) -> Folder | None:
    """If the user has named such a file, the folder of images that it is for."""
    if path.suffix.lower() != ".json" or options.prompts_only:
        return None
    text = head(path)
    if mentions_images(text, options) or not _keys_in(text):
        return None
    root = image_root or path.parent
    if not root.is_folder():
        return None
    images = list(filter(is_image, root.walk(keep_refused=True)))
    if not _keys_in(text) & set(map(bare_name, images)):
        return None
    is_near = not (path.url or root.url) or str(path).startswith(f"{root}/")
    name = relpath(str(path), str(root)) if is_near else str(path)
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
        raise DataError(
            f"{folder.root} holds several files of captions ({', '.join(found[:5])}). Name the one "
            f'that you mean, as in {context.options.split}="{folder.path(found[0])}".'
        )
    return found[0]


def read(
    folder: Folder, name: str, images: Collection[str], context: ReadContext
) -> dict[str, dict[str, Any]]:
    """Each image's fields, with its captions as "prompt"."""
    path, chosen = folder.path(name), context.options.columns.get("prompt")
    document = parse_json(read_text(path, context.limits), str(path), context.limits)
    if isinstance(document, dict) and len(document) == 1:  # such as {"captions": {...}}
        ((key, inner),) = document.items()
        if isinstance(inner, dict) and bare_name(key) not in set(map(bare_name, images)):
            document = inner
    keys = match_by_ending({own: str(folder.path(own)) for own in images}, document, str(path))
    rows = {}
    for image, key in keys.items():
        value = document[key]
        fields = value if isinstance(value, dict) else {}
        captions = captions_in(fields, chosen) if fields else as_captions(value)
        is_label = isinstance(value, JSONNumber)
        if context.options.wanted.prompts or (captions and not is_label):
            rows[image] = fields | {"prompt": captions or [""]}
    if not rows:
        raise _no_captions(path, next((document[key] for key in keys.values()), None))
    for key in sorted(document.keys() - set(keys.values())):
        context.info.account.leave_out("captions with no image here", key)
    return rows


def _no_captions(path: DataPath, first: object) -> DataError:
    fields = first if isinstance(first, dict) else {}
    texts = [name for name, value in fields.items() if type(value) is str]
    choose = f'pass columns={{"prompt": "{texts[0]}"}}' if texts else "add them"
    return DataError(
        f'{path} lists images, but no "caption" for them (found {listed(fields)}). If it should '
        f'hold the captions, {choose}. To do without it, pass layout="uncaptioned".'
    )


def _keys_in(text: str) -> set[str]:
    keys = set()
    for key in _KEY.findall(text) if text.lstrip().startswith("{") else ():
        with suppress(ValueError):
            keys.add(bare_name(json.loads(key)))
    return keys
