"""One JSON document: COCO's captions, a Karpathy split, or an array of rows such as HPD v2's."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from datamodules.errors import DataError
from datamodules.io.storage import DataPath
from datamodules.io.text import parse_json, read_text
from datamodules.sources.index import IndexRows
from datamodules.sources.layouts.rows import RowReader
from datamodules.sources.records import ReadContext
from datamodules.sources.splits import leave_out_split
from datamodules.sources.wanted import SOURCE_ROW

Rows = Iterator[tuple[int, Any]]


def begins(text: str, suffix: str) -> bool:
    """Whether a file that starts with `text` is one document, and not JSON Lines."""
    if text.startswith("["):
        return suffix not in (".csv", ".tsv")
    line = re.split("[\r\n]", text, maxsplit=1)[0].strip()
    holds_lists = re.search(r'"\w+"\s*:\s*\[\s*\{', line) and len(text.strip()) <= len(line)
    unfinished = suffix == ".json" and not line.endswith("}")
    return text.startswith("{") and bool(line == "{" or unfinished or holds_lists)


def read(path: DataPath, context: ReadContext) -> IndexRows:
    document = parse_json(read_text(path, context.limits), context.name, context.limits)
    context.info.unit = "record"
    if isinstance(document, dict) and isinstance(document.get("images"), list):
        if "annotations" in document:
            return RowReader(context, "COCO captions").read_all(_coco(document, path, context))
        if any(isinstance(image, dict) and "sentences" in image for image in document["images"]):
            return RowReader(context, "Karpathy split").read_all(_karpathy(document, context))
    if isinstance(document, dict):  # such as {"data": [...]}, or one record by itself
        lists = [v for v in document.values() if isinstance(v, list) and v and type(v[0]) is dict]
        are_rows = len(document) > 0 and all(type(value) is dict for value in document.values())
        rows = list(document.values()) if are_rows else [document]
        document = lists[0] if len(lists) == 1 else rows
    if context.options.prompts_only:
        document = [{"prompt": row} if isinstance(row, str) else row for row in document]
    context.info.folders.append(path.stem)
    return RowReader(context, "JSON").read_all(enumerate(document, 1))


def _coco(document: dict[str, Any], path: DataPath, context: ReadContext) -> Rows:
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


def _karpathy(document: dict[str, Any], context: ReadContext) -> Rows:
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
                context.info.account.found_split(other)
        except (KeyError, TypeError) as error:
            message = f'needs "split", "filename" and "sentences" with "raw" ({error!r}).'
            raise context.error(number, message) from error
