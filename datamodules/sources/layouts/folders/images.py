"""Folders of images: with caption files and kohya's repeats, in classes, or with no captions."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from posixpath import basename, dirname
from typing import Any, NamedTuple, TypeVar

from datamodules.errors import DataError
from datamodules.imaging.formats import INSTALL_DECODERS, undecodable_suffixes
from datamodules.io.files.text import read_text
from datamodules.io.limits import check_record_count
from datamodules.io.threads import map_in_threads
from datamodules.sources.account import NAMES
from datamodules.sources.discovery.companions import in_role_folders, named_after_others
from datamodules.sources.discovery.file_kinds import (
    CAPTION_SUFFIXES,
    is_harmless,
    is_image,
    leave_out_unread,
    sidecar_stems,
    stem_of,
    suffix_of,
)
from datamodules.sources.layouts.folders import keyed
from datamodules.sources.layouts.folders.class_names import layout_by_names, no_captions
from datamodules.sources.layouts.folders.matching import match_by_ending
from datamodules.sources.layouts.folders.repeats import Repeats, repeats_of
from datamodules.sources.layouts.siblings import Siblings
from datamodules.sources.paths import images_like
from datamodules.sources.reading import Folder, ReadContext
from datamodules.sources.tables.rows import CAPTIONS, IMAGE, LABEL, REPEATS, Rows, rows_of_dicts
from datamodules.sources.wanted import SOURCE_FILE, SOURCE_ROW

T = TypeVar("T")
U = TypeVar("U")

_TITLES = {"classes": "class folders", "uncaptioned": "images with no captions"}


def read(folder: Folder, context: ReadContext) -> Iterator[Rows]:
    context.info.unit, context.info.folders = "", [""]
    context.info.layouts_taken = ["sidecars", "kohya", *_TITLES]
    reader = _FolderReader(folder, context)
    records = reader.records()
    context.refuse_pairs()
    check_record_count(context.name, sum(record.times for record in records))
    rows = zip(records, reader.each(reader.row, records), strict=True)
    if context.options.expands_repeats:
        numbered = ((record.number, row) for record, row in rows for _ in range(record.times))
    else:
        context.info.has_repeats = any(record.times > 1 for record in records)
        numbered = ((record.number, row | {REPEATS: record.times}) for record, row in rows)
    yield from rows_of_dicts(numbered, context)
    reader.account_for_rest({record.image for record in records})


class _Record(NamedTuple):
    number: int  # among the folder's images
    image: str
    captions: list[str]
    times: int = 1
    label: int = -1


class _FolderReader:
    def __init__(self, folder: Folder, context: ReadContext) -> None:
        self._folder, self._context, self._account = folder, context, context.info.account
        self._options, self._layout = context.options, context.options.layout
        # By stem and lower-case suffix, so that x.TXT is found.
        self._others = {stem_of(n) + suffix_of(n): n for n in folder.files if not is_image(n)}
        self._read: set[str] = set()
        self._stems_elsewhere: dict[str, str] = {}  # of caption files that lie apart, by image
        self._fields: dict[str, dict[str, Any]] = {}  # by image
        self._keyed_rows: dict[str, dict[str, Any]] = {}

    def records(self) -> list[_Record]:
        images, info = self._images(), self._context.info
        captions = self._captions(images)
        images = _without(images, named_after_others(_without(images, captions), set(images)))
        repeats = repeats_of(self._folder, set(map(dirname, images)), bool(captions), self._context)
        layout = self._layout or ("kohya" if captions or self._options.wanted.prompts else None)
        layout = layout or layout_by_names(self._folder, images, repeats, self._context)
        title = "captions by image in JSON" if self._keyed_rows else "sidecar captions"
        info.layout = _TITLES.get(layout, title)
        if layout == "classes":
            info.why_unused = ["in no class folder", "Move them into one."]
            return self._classes(images)
        images = _without(images, in_role_folders(_without(images, captions), set(images)))
        if layout == "uncaptioned":
            captions = {name: [""] for name in images}
        if not captions and not repeats and not self._options.wanted.prompts:
            raise no_captions(self._folder, images)
        info.why_unused = ["without a caption", "Put a caption file beside each."]
        return self._captioned(images, captions, repeats)

    def each(self, read: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        return map_in_threads(read, items, self._folder.root.threads, waits=True)

    def row(self, record: _Record) -> dict[str, Any]:
        image = record.image
        row = {IMAGE: image, CAPTIONS: record.captions, LABEL: record.label}
        if self._options.wanted.text_columns:
            row |= {SOURCE_FILE: str(self._folder.root / image), SOURCE_ROW: record.number}
            row |= {"prompt": record.captions[0], "file_name": image}
        fields = self._fields.pop(image) if image in self._fields else self._siblings(image).row()
        return row | self._keyed_rows.get(image, {}) | fields

    def account_for_rest(self, used: set[str]) -> None:
        """An image's files go with it. Its JSON is taken for notes on it."""
        images = list(filter(is_image, self._folder.files))
        stems = {stem: name for name in images for stem in (name, stem_of(name))}
        for name in self._others.values():
            image = stems.get(stem_of(name))
            if name in self._read or is_harmless(name) or (image and image not in used):
                continue
            if not image:
                leave_out_unread(name, self._account)
            elif suffix_of(name) != ".json":
                remedy = 'If those are the captions, pass columns={"prompt": "EXTENSION"}.'
                remedy = "" if self._layout in _TITLES else remedy
                self._account.leave_out("other files beside images", name, remedy=remedy)

    def _images(self) -> list[str]:
        images, root = list(filter(is_image, self._folder.files)), self._folder.root
        images = _without(images, self._led_to(images))
        if not images:
            found = [name for name in self._folder.files if not is_harmless(name)][:3]
            raise DataError(
                f"{root} holds no images, manifest, Parquet files or tar shards"
                + f", but {', '.join(found)}" * bool(found)
                + ". Check the path, unpack any archives, or name the manifest itself."
            )
        if not (decodable := [n for n in images if suffix_of(n) not in undecodable_suffixes()]):
            raise DataError(f"{root} holds only images such as {images[0]}. {INSTALL_DECODERS}")
        return decodable

    def _led_to(self, images: list[str]) -> set[str]:
        """The images that patterns lead to. A mask's own pattern may lead to itself."""
        patterns = [extra for extra in self._options.wanted.all_images if extra.pattern]
        names = sorted(images) if patterns else []
        leads = (extra.beside(name) for extra in patterns for name in images)
        return {
            found
            for lead in leads
            for found in (images_like(lead, names) if "*" in lead else [lead])
        }

    def _captions(self, images: list[str]) -> dict[str, list[str]]:
        """Of the images that have any."""
        folder, chosen = self._folder, self._options.columns.get("prompt")
        if self._layout in _TITLES:
            if chosen:
                raise DataError(f'With layout="{self._layout}", leave "prompt" out of columns.')
            return {}
        if self._layout == "sidecars":
            self._find_captions_elsewhere(images)
        beside = [] if folder.keyed else zip(images, self.each(self._beside, images), strict=True)
        if found := {image: captions for image, captions in beside if captions}:
            return found
        if name := folder.keyed or keyed.find(folder, images, self._context):
            found, self._keyed_rows = keyed.read(folder, name, images, self._context)
            self._context.info.captions_file = str(folder.path(name))
            self._read.add(name)
        elif chosen:
            raise DataError(
                f'{folder.root}: no image has a file or a field "{chosen}". Correct columns.'
            )
        return found

    def _beside(self, image: str) -> list[str]:
        siblings = self._siblings(image)
        self._fields[image] = siblings.row()  # now, to read each JSON file once
        try:
            return siblings.captions()
        except DataError:
            if self._options.wanted.prompts:  # which choose among the fields
                return [""]
            raise

    def _find_captions_elsewhere(self, images: list[str]) -> None:
        folder, beside = self._folder, sidecar_stems(images)
        files = (n for n in self._others.values() if suffix_of(n) in (*CAPTION_SUFFIXES, ".json"))
        stems = set(map(stem_of, files))
        apart = {str(folder.path(stem)): stem for stem in stems - beside}
        targets = set(images) - in_role_folders(images, images).keys()
        lacking = {n: str(folder.path(n)) for n in targets if not {n, stem_of(n)} & stems}
        matched = match_by_ending(lacking, apart, str(folder.root))
        self._stems_elsewhere = {image: apart[key] for image, key in matched.items()}

    def _siblings(self, image: str) -> Siblings:
        stem = self._stems_elsewhere.get(image) or stem_of(image)
        return Siblings(
            self._context, str(self._folder.path(stem)), partial(self._text, [stem, image])
        )

    def _text(self, stems: list[str], extension: str) -> str | None:
        for stem in stems:
            if name := self._others.get(f"{stem}.{extension.lower()}"):
                self._read.add(name)
                text = read_text(self._folder.path(name), self._context.limits, "line_bytes")
                return text.replace("\r\n", "\n")
        return None

    def _captioned(
        self, images: list[str], captions: dict[str, list[str]], repeats: dict[str, Repeats]
    ) -> list[_Record]:
        records = []
        for number, name in enumerate(images):
            times, words = repeats.get(dirname(name), (1, None))
            fallback = [words] if words else [""] * bool(self._options.wanted.prompts)
            if texts := captions.get(name) or fallback:
                records.append(_Record(number, name, texts, times))
        for folder in dict.fromkeys(dirname(own.image) for own in records if own.times > 1):
            name = basename(folder) or self._folder.root.name
            self._account.note(f"Folders such as {NAMES} repeat their images in each epoch.", name)
        return records

    def _classes(self, images: list[str]) -> list[_Record]:
        folder = self._folder
        if not any("/" in name for name in images):
            raise no_captions(folder, images)
        names = [name for name in folder.root.listing().folders if name not in folder.skipped]
        if self._options.wanted.all_images:  # a folder of nothing but masks is no class
            names = sorted({image.partition("/")[0] for image in images if "/" in image})
        self._context.info.classes = names
        labels = {name: label for label, name in enumerate(names)}
        tops = ((number, name, name.partition("/")[0]) for number, name in enumerate(images))
        return [
            _Record(n, name, [top], label=labels[top]) for n, name, top in tops if top in labels
        ]


def _without(images: list[str], others: Collection[str]) -> list[str]:
    return [name for name in images if name not in others]
