"""One JSON document: COCO's captions, a Karpathy split, or an array of rows such as HPD v2's."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from datamodules.errors import DataError
from datamodules.io.files.text import parse_json, read_text
from datamodules.io.storage import DataPath
from datamodules.sources.discovery.file_kinds import is_image
from datamodules.sources.discovery.split_names import leave_out_split
from datamodules.sources.reading import ReadContext
from datamodules.sources.tables.names import holds_image, known_names
from datamodules.sources.tables.rows import Rows, plain, rows_of_dicts
from datamodules.sources.wanted import SOURCE_ROW

Numbered = Iterator[tuple[int, Any]]


def begins(text: str, suffix: str) -> bool:
    """Whether a file that starts with `text` is one document, and not JSON Lines."""
    if text.startswith("["):
        return suffix not in (".csv", ".tsv")
    line = re.split("[\r\n]", text, maxsplit=1)[0].strip()
    is_alone = len(text.strip()) <= len(line)
    holds_lists = re.search(r'"\w+"\s*:\s*\[\s*\{', line) and is_alone
    named_so = suffix == ".json" and (is_alone or not line.endswith("}"))
    return text.startswith("{") and bool(line == "{" or named_so or holds_lists)


def read(path: DataPath, context: ReadContext) -> Iterator[Rows]:
    document = parse_json(read_text(path, context.limits), context.name, context.limits)
    context.info.unit = "record"
    if isinstance(document, dict) and isinstance(document.get("images"), list):
        if "annotations" in document:
            context.info.layout = "COCO captions"
            return rows_of_dicts(_coco(document, path, context), context)
        if any(isinstance(image, dict) and "sentences" in image for image in document["images"]):
            context.info.layout = "Karpathy split"
            return rows_of_dicts(_karpathy(document, context), context)
    rows = _rows_in(document, context) if isinstance(document, dict) else document
    if context.options.prompts_only:
        rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
    context.info.folders.append(path.stem)
    return rows_of_dicts(enumerate(rows, 1), context)


def _rows_in(document: dict[str, Any], context: ReadContext) -> list[Any]:
    """Of an object: a list or an object inside it, its values, or else itself as one record."""
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list) and value]
    if len(tables := [rows for rows in lists if type(rows[0]) is dict]) == 1:
        return tables[0]
    is_record = any(plain(name) in known_names(context.options) for name in document)
    for keyed in (document, *(value for value in values if isinstance(value, dict))):
        if keyed and all(map(is_image, keyed)):
            return [_keyed_row(image, value) for image, value in keyed.items()]
    if values and all(type(value) is dict for value in values):
        return values
    if context.options.prompts_only and not is_record:
        if all(type(value) is str for value in values):
            return values
        if len(lists) == 1:
            return lists[0]
    return [document]


def _keyed_row(image: str, value: Any) -> dict[str, Any]:
    fields = {"value" if holds_image(value) else "prompt": value}
    return {"img_path": image, **(value if isinstance(value, dict) else fields)}


def _coco(document: dict[str, Any], path: DataPath, context: ReadContext) -> Numbered:
    split = path.stem.rpartition("_")[2]
    context.info.unit = "image id"
    context.info.folders += [split, f"../{split}", f"images/{split}", f"../images/{split}"]
    captions = defaultdict(list)
    try:
        for annotation in document["annotations"]:
            captions[int(annotation["image_id"])].append(annotation["caption"])
        images = sorted((int(image["id"]), n, image) for n, image in enumerate(document["images"]))
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{path}: not COCO captions ({error!r}). Images need a numeric id, and annotations an "
            "image_id and a caption, as in annotations/captions_SPLIT.json."
        ) from error
    for number, row, image in images:
        if number in captions:
            yield number, {"image_id": number, SOURCE_ROW: row, **image, "prompt": captions[number]}
        else:
            context.info.account.leave_out("without a caption", str(image.get("file_name")))


def _karpathy(document: dict[str, Any], context: ReadContext) -> Numbered:
    context.info.folders += ["..", "../images"]
    splits = ("train", "restval") if context.options.split == "train" else (context.options.split,)
    for number, image in enumerate(document["images"], 1):
        try:
            if image["split"] in splits:
                path = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
                captions = [sentence["raw"] for sentence in image["sentences"]]
                row = {name: cell for name, cell in image.items() if name.endswith("id")}
                row |= {"image_id": image.get("cocoid"), "split": image["split"]}
                yield number, row | {SOURCE_ROW: number - 1, "img_path": path, "prompt": captions}
            else:
                other = "train" if image["split"] == "restval" else str(image["split"])
                leave_out_split(context.info.account, other, str(image["filename"]))
        except (KeyError, TypeError) as error:
            message = f'needs "split", "filename" and "sentences" with "raw" ({error!r}).'
            raise context.error(number, message) from error
