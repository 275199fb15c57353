"""Folders of images: with caption files and kohya's repeats, in classes, or with no captions."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from posixpath import dirname
from typing import Any, TypeVar

from datamodules.errors import DataError
from datamodules.io.text import read_text
from datamodules.io.threads import map_in_threads
from datamodules.sources.file_kinds import (
    CAPTION_SUFFIXES,
    is_harmless,
    is_image,
    leave_out_unread,
    note_new_suffix,
    sidecar_stems,
    stem_of,
    suffix_of,
)
from datamodules.sources.formats import INSTALL_DECODERS, undecodable_suffixes
from datamodules.sources.index import IndexRows
from datamodules.sources.layouts import keyed
from datamodules.sources.layouts.columns import split_of
from datamodules.sources.layouts.companions import in_mirrored_folders, named_after_others
from datamodules.sources.layouts.extras import ExtraReader
from datamodules.sources.layouts.folder_names import layout_by_names, no_captions
from datamodules.sources.layouts.matching import match_by_ending
from datamodules.sources.layouts.repeats import Repeats, repeats_of
from datamodules.sources.layouts.siblings import Siblings, captions_in
from datamodules.sources.records import Folder, ImageRef, IndexRow, ReadContext

T = TypeVar("T")

_TITLES = {"classes": "class folders", "uncaptioned": "images with no captions"}


def read(folder: Folder, context: ReadContext) -> IndexRows:
    context.info.unit, context.info.folders = "", [""]
    wanted, extras = context.options.wanted, ExtraReader(context)
    for image in wanted.images:
        if image.column:
            raise DataError(
                f'{folder.root} is a folder of images, and has no column "{image.column}". Give '
                'extra_images a pattern, such as {"pattern": "../masks/{stem}.png"}.'
            )
    reader = _FolderReader(folder, context)
    records = list(reader.records())
    names = [record.images[0].path for record in records]
    rows, splits = reader.each(reader.row, names), reader.each(reader.split, names)
    for record, name, split in zip(records, names, splits, strict=True):
        others = tuple(ImageRef(extra.beside(name)) for extra in wanted.images)
        record = record._replace(extra_images=others, split=split)
        if wanted.text_columns:
            row = {"prompt": record.captions[0], "file_name": name} | next(rows)
            record = extras.complete(record, row, str(folder.root / name), record.number)
        yield record
    extras.finish()
    reader.account_for_rest()


class _FolderReader:
    def __init__(self, folder: Folder, context: ReadContext) -> None:
        self._folder, self._context, self._account = folder, context, context.info.account
        self._options, self._layout = context.options, context.options.layout
        # By stem and lower-case suffix, so that x.TXT is found.
        self._others = {stem_of(n) + suffix_of(n): n for n in folder.files if not is_image(n)}
        self._read: set[str] = set()
        self._stems_elsewhere: dict[str, str] = {}  # of caption files that lie apart, by image
        self._keyed_rows: dict[str, dict[str, Any]] = {}
        self._splits: dict[str, str | None] = {}  # noted with the captions, to read each JSON once
        self._used: set[str] = set()

    def records(self) -> Iterator[IndexRow]:
        images = self._images()
        captions = self._captions(images)
        images = self._without_companions(images, captions)
        repeats = repeats_of(self._folder, set(map(dirname, images)), bool(captions), self._context)
        layout = self._layout or ("kohya" if captions or self._options.wanted.prompts else None)
        layout = layout or layout_by_names(self._folder, images, repeats, self._context)
        title = "captions by image in JSON" if self._keyed_rows else "sidecar captions"
        self._context.single_images(_TITLES.get(layout, title))
        if layout == "classes":
            return self._classes(images)
        images = self._without_companions(images, captions, by_folder=True)
        if layout == "uncaptioned":
            captions = {name: [""] for name in images}
        if not captions and not repeats and not self._options.wanted.prompts:
            raise no_captions(self._folder, images)
        return self._captioned(images, captions, repeats)

    def each(self, read: Callable[[str], T], images: Iterable[str]) -> Iterator[T]:
        return map_in_threads(read, images, self._folder.root.threads, waits=True)

    def row(self, image: str) -> dict[str, Any]:
        fields = {k: v for k, v in self._keyed_rows.get(image, {}).items() if k != "prompt"}
        return fields | self._siblings(image).row(self._options.wanted.text_columns)

    def split(self, image: str) -> str | None:
        own = self._splits[image] if image in self._splits else self._siblings(image).split()
        return own or split_of(self._keyed_rows.get(image, {}))

    def account_for_rest(self) -> None:
        """An image's files go with it. Its JSON is taken for notes on it."""
        images = list(filter(is_image, self._folder.files))
        stems = {stem: name for name in images for stem in (name, stem_of(name))}
        for name in self._others.values():
            image = stems.get(stem_of(name))
            if name in self._read or is_harmless(name) or (image and image not in self._used):
                continue
            if not image:
                leave_out_unread(name, self._account)
            elif suffix_of(name) != ".json":
                remedy = 'If those are the captions, pass columns={"prompt": "EXTENSION"}.'
                remedy = "" if self._layout in _TITLES else remedy
                self._account.leave_out("other files beside images", name, remedy=remedy)

    def _images(self) -> list[str]:
        images, wanted = list(filter(is_image, self._folder.files)), self._options.wanted
        if wanted.images:
            leads = {name: [extra.beside(name) for extra in wanted.images] for name in images}
            taken = {other for name, own in leads.items() for other in own if other != name}
            # A mask's own pattern may lead to itself, as "../masks/{name}" does.
            images = [name for name in images if name not in taken and name not in leads[name]]
        undecodable = [name for name in images if suffix_of(name) in undecodable_suffixes()]
        reason, root = "with no decoder", self._folder.root
        self._account.leave_out(
            reason, *undecodable, remedy=INSTALL_DECODERS, count=len(undecodable)
        )
        if undecodable and len(undecodable) == len(images):
            raise DataError(f"{root} holds only images such as {images[0]}. {INSTALL_DECODERS}")
        if not images:
            found = [name for name in self._folder.files if not is_harmless(name)][:3]
            raise DataError(
                f"{root} holds no images, manifest, Parquet files or tar shards"
                + f", but {', '.join(found)}" * bool(found)
                + ". Check the path, unpack any archives, or name the manifest itself."
            )
        return [name for name in images if suffix_of(name) not in undecodable_suffixes()]

    def _captions(self, images: list[str]) -> dict[str, list[str]]:
        """Of the images that have any."""
        folder = self._folder
        if self._layout in _TITLES:
            return {}
        if self._layout == "sidecars":
            self._find_captions_elsewhere(images)
        found = (
            {}
            if folder.keyed
            else dict(zip(images, self.each(self._own_captions, images), strict=True))
        )
        if any(found.values()):
            return {name: captions for name, captions in found.items() if captions}
        if name := folder.keyed or keyed.find(folder, images, self._context):
            self._keyed_rows = keyed.read(folder, name, images, self._context)
            self._read.add(name)
            self._account.corrected(f"it did not read {name}")
        return {name: row["prompt"] for name, row in self._keyed_rows.items()}

    def _own_captions(self, image: str) -> list[str]:
        siblings = self._siblings(image)
        self._splits[image] = siblings.split()
        if captions := siblings.chosen_captions():
            self._account.corrected("it ignored columns= for a folder of images")
            return captions
        if captions := siblings.in_files(["caption", "txt"]):  # as in kohya, .caption wins
            return [caption.replace("\r\n", "\n") for caption in captions]
        if captions := captions_in(siblings.fields):
            self._account.corrected("it did not read captions from JSON files beside images")
        return captions

    def _find_captions_elsewhere(self, images: list[str]) -> None:
        folder, beside = self._folder, sidecar_stems(images)
        files = (n for n in self._others.values() if suffix_of(n) in (*CAPTION_SUFFIXES, ".json"))
        stems = set(map(stem_of, files))
        apart = {str(folder.path(stem)): stem for stem in stems - beside}
        targets = set(images) - in_mirrored_folders(images, images).keys()
        lacking = {n: str(folder.path(n)) for n in targets if not {n, stem_of(n)} & stems}
        matched = match_by_ending(lacking, apart, str(folder.root))
        self._stems_elsewhere = {image: apart[key] for image, key in matched.items()}

    def _siblings(self, image: str) -> Siblings:
        stem = self._stems_elsewhere.get(image) or stem_of(image)
        json_name = str(self._folder.path(f"{stem}.json"))
        return Siblings(self._context, json_name, partial(self._text, [stem, image]))

    def _text(self, stems: list[str], extension: str) -> str | None:
        for stem in stems:
            if name := self._others.get(f"{stem}.{extension.lower()}"):
                self._read.add(name)
                return read_text(self._folder.path(name), self._context.limits, "line_bytes")
        return None

    def _without_companions(
        self, images: list[str], captions: dict[str, list[str]], by_folder: bool = False
    ) -> list[str]:
        """An image with a caption of its own is never one."""
        find = in_mirrored_folders if by_folder else named_after_others
        companions = find((name for name in images if name not in captions), set(images))
        for name, own in companions.items():
            self._account.leave_out(
                f"{own.role} images that go with others", name, remedy=own.offer
            )
            self._account.corrected("it could take masks and the like for records")
        return [name for name in images if name not in companions]

    def _captioned(
        self, images: list[str], captions: dict[str, list[str]], repeats: dict[str, Repeats]
    ) -> Iterator[IndexRow]:
        added = 0
        for number, name in enumerate(images):
            own = repeats.get(dirname(name))
            fallback = [own.words] if own else [""] * bool(self._options.wanted.prompts)
            if texts := captions.get(name) or fallback:
                times = own.times if own else 1
                added += times - 1
                self._use(name)
                yield from [IndexRow(number, (ImageRef(name),), texts)] * times
            else:
                remedy = "Put a caption file beside each."
                self._account.leave_out("without a caption", name, remedy=remedy)
        if added:
            self._account.note(f"Folders named REPEATS_NAME add {added} repeats of images.")
        if any(own.times >= 1000 for own in repeats.values()):
            self._account.corrected("it ignored 1,000 or more repeats")
        if not captions and any(not place[:1].isdigit() for place in repeats if place):
            self._account.corrected("it could take the folders above kohya's for classes")

    def _classes(self, images: list[str]) -> Iterator[IndexRow]:
        folder = self._folder
        if not any("/" in name for name in images):
            raise no_captions(folder, images)
        names = [name for name in folder.root.listing().folders if name not in folder.skipped]
        if self._options.wanted.images:  # a folder of nothing but masks is no class
            names = sorted({image.partition("/")[0] for image in images if "/" in image})
        self._context.info.classes = names
        labels = {name: label for label, name in enumerate(names)}
        for number, name in enumerate(images):
            if (own := name.partition("/")[0]) in labels:
                self._use(name)
                yield IndexRow(number, (ImageRef(name),), [own], label=labels[own])
            else:
                self._account.leave_out("in no class folder", name, remedy="Move them into one.")

    def _use(self, image: str) -> None:
        self._used.add(image)
        note_new_suffix(image, self._account)
