"""Folders of images: with sidecar captions and kohya's repeats, or one folder for each class."""

import os
import re
from collections.abc import Iterator
from functools import partial

from datamodules.errors import DataError
from datamodules.io.storage import DataPath
from datamodules.io.text import read_text
from datamodules.sources.find import is_held_out, is_manifest
from datamodules.sources.headers import SUFFIXES
from datamodules.sources.index import IndexRows
from datamodules.sources.layouts.extras import ExtraReader, row_of_siblings
from datamodules.sources.records import ImageRef, IndexRow, ReadContext

# No leading zero and at most three digits: 001_cat is a class, and 2024_trip a date.
_REPEATS = re.compile(r"([1-9]\d{0,2})_(.+)")
_SIDECARS = (".txt", ".caption")  # as in kohya, .caption wins
_NO_CLASSES = {"image", "images", "img", "imgs", "data", "photos", "pictures"}


def read(root: DataPath, files: list[str], context: ReadContext) -> IndexRows:
    context.info.unit, context.info.folders = "", [""]
    wanted, extras, present = context.options.wanted, ExtraReader(context), set(files)
    for image in wanted.images:
        if image.column:
            raise DataError(
                f'{root} is a folder of images, and has no column "{image.column}". Give '
                'extra_images a pattern, such as {"pattern": "../masks/{stem}.png"}.'
            )

    def sibling(image: str, extension: str) -> str | None:
        name = next((n for n in (_stem(image), image) if f"{n}.{extension}" in present), None)
        return name and read_text(root / f"{name}.{extension}", context.limits, "line_bytes")

    images = [name for name in files if name.lower().endswith(SUFFIXES)]
    if wanted.images:
        leads = {name: [extra.beside(name) for extra in wanted.images] for name in images}
        taken = {other for name, own in leads.items() for other in own if other != name}
        # A mask's own pattern may lead to itself, as "../masks/{name}" does.
        images = [name for name in images if name not in taken and name not in leads[name]]
    for record in _records(root, files, images, context):
        name = record.images[0].path
        others = tuple(ImageRef(extra.beside(name)) for extra in wanted.images)
        record = record._replace(extra_images=others)
        if wanted.text_columns:
            where, read_sibling = str(root / f"{_stem(name)}.json"), partial(sibling, name)
            row = row_of_siblings(context, where, read_sibling, wanted.text_columns)
            row = {"prompt": record.captions[0], "file_name": name} | row
            record = extras.complete(record, row, str(root / name), record.number)
        yield record
    extras.finish()


def _records(
    root: DataPath, files: list[str], images: list[str], context: ReadContext
) -> Iterator[IndexRow]:
    if not images:
        raise DataError(
            f"{root} holds no images, manifest, Parquet files or tar shards. Check the path."
        )
    sidecars: dict[str, str] = {}
    for suffix in _SIDECARS:
        sidecars |= {_stem(name): name for name in files if name.lower().endswith(suffix)}
    captions = {name: sidecars.get(_stem(name)) or sidecars.get(name) for name in images}
    groups = {name.partition("/")[0] if "/" in name else root.name for name in images}
    if any(captions.values()) or context.options.wanted.prompts or _is_kohya(root, groups):
        return _captioned(root, captions, context)
    if loose := [name for name in images if "/" not in name]:
        raise DataError(
            f"{root}: found images but no captions. Put {_stem(loose[0])}.txt beside {loose[0]}, "
            "add a metadata.csv with file_name and text, or move each image into a class folder."
        )
    if doubt := _why_not_classes(root, files, images, groups, context):
        raise DataError(
            f"{root} is not read as class folders, since {doubt}. Name the manifest itself, put "
            "each caption file beside its image, or name the folder that holds only the classes."
        )
    return _classes(root, images, context)


def _why_not_classes(
    root: DataPath, files: list[str], images: list[str], folders: set[str], context: ReadContext
) -> str:
    """Any folders of images could pass for classes, whose names would then replace the captions."""
    stems = {_stem(os.path.basename(name)) for name in images}
    others = [name for name in files if not name.lower().endswith(SUFFIXES)]
    for name in others:
        if name.lower().endswith(_SIDECARS) and _stem(os.path.basename(name)) in stems:
            return f"{name} seems to be a caption"
    for name in sorted(others, key=lambda each: each.count("/"))[:200]:
        if is_manifest(root / name, context.options):
            return f"{name} seems to be a manifest"
    for name in sorted(folders):
        if is_held_out(name) or (len(folders) == 1 and name.lower() in _NO_CLASSES):
            return f'"{name}" is hardly the name of a class'
    return "columns= is for a manifest" if context.options.columns else ""


def _is_kohya(root: DataPath, groups: set[str]) -> bool:
    matches = [_REPEATS.fullmatch(group) for group in groups]
    numbers = sorted(int(match[1]) for match in matches if match)
    if len(numbers) == len(groups) > 2 and numbers == list(range(1, len(groups) + 1)):
        raise DataError(
            f"{root}: the numbers in {', '.join(sorted(groups)[:3])} could be kohya's repeats or "
            "class numbers. For classes, start them with a zero; for repeats, add a caption file."
        )
    return all(matches)


def _captioned(
    root: DataPath, captions: dict[str, str | None], context: ReadContext
) -> Iterator[IndexRow]:
    context.single_images("sidecar captions")
    limits = context.limits
    for number, (name, sidecar) in enumerate(captions.items()):
        folders = reversed((root.name, *name.split("/")[:-1]))
        match = next(filter(None, map(_REPEATS.fullmatch, folders)), None)
        repeats, caption = (
            (int(match[1]), match[2])
            if match
            else (1, "" if context.options.wanted.prompts else None)
        )
        if sidecar:
            caption = read_text(root / sidecar, limits, "line_bytes").replace("\r\n", "\n").strip()
        if caption is None:
            context.info.left_out["without a caption"] += 1
        else:
            context.info.repeats += repeats - 1
            yield from [IndexRow(number, (ImageRef(name),), [caption])] * repeats


def _classes(root: DataPath, images: list[str], context: ReadContext) -> Iterator[IndexRow]:
    context.single_images("class folders")
    names = root.listing().folders
    if context.options.wanted.images:  # a folder of nothing but masks is no class
        names = sorted({image.partition("/")[0] for image in images})
    context.info.classes = names
    labels = {name: label for label, name in enumerate(names)}
    for number, name in enumerate(images):
        folder = name.partition("/")[0]
        yield IndexRow(number, (ImageRef(name),), [folder], label=labels[folder])


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]
