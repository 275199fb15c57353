"""Whether the names of folders are their images' captions. They are only if nothing else can be."""

import re
from collections.abc import Mapping
from posixpath import dirname

from datamodules.errors import DataError
from datamodules.io.files.text import head, parse_json, read_text
from datamodules.sources.account import NAMES
from datamodules.sources.discovery.companions import (
    are_named_as_a_pair,
    mirrored_folders,
    only_count,
)
from datamodules.sources.discovery.file_kinds import (
    CAPTION_SUFFIXES,
    MANIFEST_SUFFIXES,
    is_harmless,
    is_image,
    is_shard,
    sidecar_stems,
    stem_of,
    suffix_of,
)
from datamodules.sources.layouts.folders.matching import bare_name
from datamodules.sources.layouts.folders.repeats import Repeats
from datamodules.sources.reading import Folder, ReadContext
from datamodules.sources.tables.names import choices, listed, mentions_images, possible_captions

_NO_CLASSES = {"image", "images", "img", "imgs", "data", "photos", "pictures"}
_NEVER_CAPTIONS = (".xmp", ".aae", ".py", ".sh", ".ipynb", ".log", ".svg", ".npy", ".pdf", ".xml")
_BINARY_TABLES = (".xlsx", ".xls", ".ods", ".pkl", ".pickle", ".db", ".sqlite", ".feather")
_LIST_OF_CLASSES = re.compile(r"label|class|synset|categor|wnid|words")
_PACKED_CAPTIONS = re.compile(
    r"(caption|prompt|meta|annot|\.(json|csv|tsv|txt)).*\.(gz|zip|zst|bz2|xz|7z)$"
)
_MOST_FILES_OPENED = 200


def layout_by_names(
    folder: Folder, images: list[str], repeats: Mapping[str, Repeats], context: ReadContext
) -> str:
    """ "kohya" or "classes", for images that have no caption files. In doubt it raises."""
    root, places = folder.root, set(map(dirname, images))
    layout = "kohya" if places == repeats.keys() else "classes"
    otherwise = f'If the folders\' names are the captions, pass layout="{layout}".'
    if layout == "classes" and "" in places:
        otherwise = 'To train with no captions, pass layout="uncaptioned".'
    tops = {place.partition("/")[0] for place in places}
    is_wrapped = layout == "classes" and len(tops) == 1 and not tops & places and not repeats
    if is_wrapped:
        inner = f'{context.options.split}="{root / min(tops)}"'
        otherwise = f"If the classes lie in {min(tops)}, name it, as in {inner}."
    if doubt := _unread_text(folder, images, context, only_of_images=layout == "kohya"):
        raise DataError(f"{root}: {doubt} {otherwise}")
    if layout == "kohya":
        _refuse_class_numbers(folder, repeats)
        return layout
    if "" in places:
        raise no_captions(folder, images)
    if is_wrapped:
        one_class = 'If it is one class, pass layout="classes".'
        raise DataError(f"{root} holds only {min(tops)}, and no captions. {otherwise} {one_class}")
    if doubt := _odd_names(images, repeats) or _mirrored(images, context):
        raise DataError(f"{root} is not read as class folders, since {doubt} {otherwise}")
    return layout


def no_captions(folder: Folder, images: list[str]) -> DataError:
    first = min(images, key=lambda name: name.count("/"))
    return DataError(
        f"{folder.root}: found images but no captions. Put {stem_of(first)}.txt beside {first}, "
        "add a metadata.csv with file_name and text, or move each image into a class folder. To "
        'train with no captions, pass layout="uncaptioned".'
    )


def _unread_text(
    folder: Folder, images: list[str], context: ReadContext, only_of_images: bool
) -> str:
    """With `only_of_images`, a file must name an image, or be named after one, to count."""
    stems, names = sidecar_stems(images), set(map(bare_name, images))
    others = [
        name
        for name in folder.files
        if not (is_image(name) or is_harmless(name) or name.endswith(("/", *_NEVER_CAPTIONS)))
    ]
    others.sort(key=lambda name: (suffix_of(name) not in MANIFEST_SUFFIXES, name.count("/")))
    for name in others[:_MOST_FILES_OPENED]:
        path, suffix = folder.path(name), suffix_of(name)
        name_it = f'Name it, as in {context.options.split}="{path}".'
        if is_shard(name) or suffix in _BINARY_TABLES:
            return f"{name} may hold the captions. " + (
                name_it if is_shard(name) else "Save it as CSV, and name that."
            )
        if _PACKED_CAPTIONS.search(name.lower()):
            return f"{name} may hold the captions. If so, unpack it."
        if "\0" in (text := head(path)):
            continue
        if stem_of(name) in stems:
            return _unknown_sidecar(folder, name, context)
        if suffix in (*CAPTION_SUFFIXES, ".json") and bare_name(stem_of(name)) in names:
            return f'{name} seems to be a caption. To read those, pass layout="sidecars".'
        mentioned = {
            bare_name(word) for word in re.findall(r"[^\s,;|\"']+", text) if is_image(word)
        }
        if mentions_images(text, context.options) or mentioned & names:
            return f"{name} seems to be a manifest. {name_it}"
        if text.strip() and not only_of_images and not _lists_classes(name, text, images):
            return (
                f"{name} is not read, and may hold the captions. If so, make it a CSV file with "
                "file_name and text."
            )
    return ""


def _lists_classes(name: str, text: str, images: list[str]) -> bool:
    has_captions = re.search("caption|prompt|text|descr", text.lstrip().partition("\n")[0].lower())
    if has_captions or not _LIST_OF_CLASSES.search(name.lower()):
        return False
    return any(top in text for top in {image.partition("/")[0] for image in images})


def _unknown_sidecar(folder: Folder, name: str, context: ReadContext) -> str:
    path, limits = folder.path(name), context.limits
    if suffix_of(name) != ".json":
        row = {suffix_of(name)[1:]: head(path).strip()}
        return f"{name} seems to be a caption. {choices('prompt', list(row), row)}"
    content = parse_json(read_text(path, limits, "line_bytes"), str(path), limits)
    row = content if isinstance(content, dict) else {}
    advice = choices("prompt", names, row) if (names := possible_captions(row)) else ""
    return f'{name} has no "caption" (found {listed(row)}). {advice}'.strip()


def _refuse_class_numbers(folder: Folder, repeats: Mapping[str, Repeats]) -> None:
    found = sorted(set(repeats.values()))
    if len(found) > 2 and [own.times for own in found] == list(range(1, len(found) + 1)):
        raise DataError(
            f"{folder.root}: the numbers in {', '.join(sorted(repeats)[:3])} could be kohya's "
            'repeats or class numbers. Pass layout="kohya" or layout="classes".'
        )


def _odd_names(images: list[str], repeats: Mapping[str, Repeats]) -> str:
    tops = {name.partition("/")[0] for name in images}
    if len(tops) == 1 and min(tops).lower() in _NO_CLASSES:
        return (
            f'"{min(tops)}" is hardly the name of a class. Name the folder that holds the classes, '
            'or, to train with no captions, pass layout="uncaptioned".'
        )
    numbered = {top for top in tops if re.match(r"[1-9]\d*_", top)}
    further_down = [place for place in repeats if place.partition("/")[0] not in numbered]
    if further_down or 2 * len({place.partition("/")[0] for place in repeats}) >= len(tops):
        name = min(further_down or repeats)
        return f'{name} is named as kohya\'s repeats are. For those, pass layout="kohya".'
    return ""


def _mirrored(images: list[str], context: ReadContext) -> str:
    """Classes have the same names in them too, if each counts from 0."""
    for one, other, stems in mirrored_folders(images):
        if are_named_as_a_pair(one, other) or not only_count(stems):
            return (
                f"{one} and {other} hold images of the same names, as targets and their "
                "conditions do. Write a manifest with both, or name one folder, with "
                'layout="uncaptioned" if there are no captions.'
            )
        if len(stems) > 1 and len(set(map(dirname, images))) == 2:
            context.info.account.note(
                f"Some classes hold images of the same names: {NAMES}. If they are pairs, write "
                "a manifest.",
                f"{one} and {other}",
            )
    return ""
