"""One JSON document: COCO's captions, a Karpathy split, or an array of rows such as HPD v2's."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datamodules.errors import DataError
from datamodules.sources.index import Records
from datamodules.sources.layouts.rows import RowReader
from datamodules.sources.layouts.text import decode, parse_json
from datamodules.sources.records import Reading

Rows = Iterator[tuple[int, Any]]


def begins(text: str, suffix: str) -> bool:
    """Whether a file that starts with `text` is one document, and not JSON Lines."""
    if text.startswith("["):
        return suffix not in (".csv", ".tsv")
    line = re.split("[\r\n]", text, maxsplit=1)[0].strip()
    holds_lists = re.search(r'"\w+"\s*:\s*\[\s*\{', line) and len(text.strip()) <= len(line)
    unfinished = suffix == ".json" and not line.endswith("}")
    return text.startswith("{") and bool(line == "{" or unfinished or holds_lists)


def read(path: Path, reading: Reading) -> Records:
    document = parse_json(decode(path.read_bytes(), reading.name), reading)
    reading.facts.unit = "record"
    if isinstance(document, dict) and isinstance(document.get("images"), list):
        if "annotations" in document:
            return RowReader(reading, "COCO captions").read_all(_coco(document, path, reading))
        if any(isinstance(image, dict) and "sentences" in image for image in document["images"]):
            return RowReader(reading, "Karpathy split").read_all(_karpathy(document, reading))
    if isinstance(document, dict):  # such as {"data": [...]}, or one record by itself
        lists = [v for v in document.values() if isinstance(v, list) and v and type(v[0]) is dict]
        document = lists[0] if len(lists) == 1 else [document]
    reading.facts.folders.append(path.stem)
    return RowReader(reading, "JSON").read_all(enumerate(document, 1))


def _coco(document: dict[str, Any], path: Path, reading: Reading) -> Rows:
    split = path.stem.rpartition("_")[2]
    reading.facts.unit = "image id"
    reading.facts.folders += [split, f"../{split}", f"images/{split}", f"../images/{split}"]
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
    for number, _, image in images:
        if number in captions:
            yield number, {**image, "prompt": captions[number]}
        else:
            reading.facts.left_out["without a caption"] += 1


def _karpathy(document: dict[str, Any], reading: Reading) -> Rows:
    reading.facts.folders += ["..", "../images"]
    splits = ("train", "restval") if reading.options.split == "train" else ("val",)
    for number, image in enumerate(document["images"], 1):
        try:
            if image["split"] in splits:
                path = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
                yield number, {"img_path": path, "prompt": [s["raw"] for s in image["sentences"]]}
        except (KeyError, TypeError) as error:
            message = f'needs "split", "filename" and "sentences" with "raw" ({error!r}).'
            raise reading.error(number, message) from error
