"""WebDataset and img2dataset shards: plain tar files, read in place by offset."""

import tarfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from posixpath import basename, normpath

from datamodules.errors import DataError, gist
from datamodules.io.storage import DataPath
from datamodules.io.text import decode
from datamodules.sources.file_kinds import is_harmless, is_image, note_new_suffix, stem_of
from datamodules.sources.headers import size_if_readable
from datamodules.sources.index import IndexRows
from datamodules.sources.layouts.columns import likely_captions, listed
from datamodules.sources.layouts.extras import ExtraReader
from datamodules.sources.layouts.siblings import Siblings, captions_in
from datamodules.sources.records import UNKNOWN, ImageRef, IndexRow, ReadContext
from datamodules.sources.wanted import SOURCE_FILE, ExtraImage


@dataclass(slots=True)
class _Member:
    name: str
    offset: int
    length: int
    image_size: tuple[int, int] = UNKNOWN
    content: bytes = b""

    @property
    def ref(self) -> ImageRef:
        return ImageRef(self.name, self.offset, self.length, self.image_size)


Sample = dict[str, _Member]  # by extension


def read(path: DataPath, context: ReadContext) -> IndexRows:
    context.single_images(
        "WebDataset" + ", no captions" * (context.options.layout == "uncaptioned")
    )
    context.info.unit, context.info.is_read_in_place = "", True
    try:
        with path.open() as file, tarfile.open(fileobj=file, mode="r:") as shard:
            members = _members(shard, context)
    except tarfile.TarError as error:
        raise DataError(
            f"{path}: damaged tar file ({gist(error)}). Copy it again, or if it is compressed, "
            "unpack it."
        ) from error
    by_name, extras = {normpath(member.name): member for member in members}, ExtraReader(context)
    for number, sample in enumerate(_samples(members, context)):
        if record := _Sample(sample, by_name, context).record(number, extras):
            yield record
    extras.finish()


def _members(shard: tarfile.TarFile, context: ReadContext) -> list[_Member]:
    """In one pass, which takes from each all that may be wanted of it."""
    options, members = context.options, []
    texts = ("txt", "caption", "json", options.columns.get("prompt"), *options.wanted.text_columns)
    text_endings = tuple(f".{own.lower()}" for own in texts if own)
    for found in shard:
        if found.islnk() or found.issym():
            remedy = "Make the shard again, with tar --dereference --hard-dereference."
            context.info.account.leave_out("links", _shown(found.name, context), remedy=remedy)
        elif not basename(found.name).startswith(".") and (file := shard.extractfile(found)):
            member, name = _Member(found.name, found.offset_data, found.size), found.name.lower()
            if is_image(name) or name.endswith(f".{options.columns.get('img_path')}"):
                member.image_size = size_if_readable(file, context.limits)
            elif name.endswith(text_endings) and found.size <= context.limits.line_bytes:
                member.content = file.read()
            members.append(member)
    # tarfile takes a cut between two members, or a broken header, for the end of the archive.
    assert shard.fileobj is not None
    shard.fileobj.seek(shard.offset)
    if shard.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end marker")
    return members


def _samples(members: list[_Member], context: ReadContext) -> Iterator[Sample]:
    dotted = _keys_with_dots([member.name for member in members], context)
    samples: dict[str, Sample] = defaultdict(dict)
    for member in members:
        key = member.name
        while key not in dotted and "." in basename(key):
            key = stem_of(key)
        extension = member.name[len(key) + 1 :].lower()
        if extension in samples[key]:  # the key is in use again
            yield samples.pop(key)
        samples[key][extension] = member
    yield from samples.values()


def _keys_with_dots(names: list[str], context: ReadContext) -> set[str]:
    """A key ends at its first dot, unless an image and its caption share more, as "v2.0" is."""
    if any("." in column for column in context.options.columns.values()):
        return set()
    keys = {stem_of(name) for name in names if is_image(name) and "." in basename(stem_of(name))}
    if context.options.layout != "uncaptioned" or context.options.wanted.images:
        keys &= {stem_of(name) for name in names if not is_image(name)}
    if keys:
        context.info.account.corrected("it left out a shard's images that have dots in their names")
    return keys


def _shown(member: str, context: ReadContext) -> str:
    return f"{basename(context.name)}#{member}"


@dataclass
class _Sample:
    """The members that share a key."""

    own: Sample
    members: dict[str, _Member]  # the whole shard's, by name
    context: ReadContext

    def record(self, number: int, extras: ExtraReader) -> IndexRow | None:
        context = self.context
        wanted, account = context.options.wanted, context.info.account
        image, first = self._image(), next(iter(self.own.values()))
        if not image:
            if not is_harmless(first.name):
                account.leave_out("without an image", _shown(first.name, context))
            return None
        name = f"{context.name}#{self.own.get('json', image).name}"
        siblings = Siblings(context, name, self._text)
        if not (captions := self._captions(siblings)):
            account.leave_out(
                "without a caption", _shown(image.name, context), remedy=self._remedy(siblings)
            )
            return None
        note_new_suffix(image.name, account)
        others = tuple(self._extra_image(extra, image).ref for extra in wanted.images)
        record = IndexRow(
            number, (image.ref,), captions, extra_images=others, split=siblings.split()
        )
        if not wanted.text_columns:
            return record
        row = {SOURCE_FILE: context.name} | siblings.row(wanted.text_columns)
        return extras.complete(record, row, name, number)

    def _image(self) -> _Member | None:
        options = self.context.options
        if chosen := options.columns.get("img_path"):
            return self.own.get(chosen)
        images = [own for ending, own in self.own.items() if is_image(f".{ending}")]
        extras = [self._find(extra, image) for extra in options.wanted.images for image in images]
        images = [image for image in images if image not in extras]
        if len(images) > 1:
            raise DataError(
                f"{self.context.name}: {images[0].name} and {images[1].name} share a key. Choose "
                'one by its extension, as in columns={"img_path": "jpg"}, or name the other in '
                "extra_images."
            )
        return next(iter(images), None)

    def _captions(self, siblings: Siblings) -> list[str]:
        options = self.context.options
        if options.wanted.prompts or options.layout == "uncaptioned":
            return [""]
        if options.columns.get("prompt"):
            return siblings.chosen_captions()
        after_image = (
            own for own in self.own if is_image(stem_of(f".{own}")) and own.endswith(".txt")
        )
        return siblings.in_files(["txt", "caption", *after_image]) or captions_in(siblings.fields)

    def _remedy(self, siblings: Siblings) -> str:
        fields = likely_captions(siblings.fields)
        files = [own for own in self.own if own != "json" and not is_image(f".{own}")]
        remedy = 'To train with no captions, pass layout="uncaptioned".'
        for name in [*fields, *files][:1]:
            remedy = f'If "{name}" is the caption, pass columns={{"prompt": "{name}"}}. {remedy}'
        return remedy

    def _find(self, extra: ExtraImage, image: _Member) -> _Member | None:
        """In a shard, an image's column is its extension, such as "mask.png"."""
        if extra.column:
            return self.own.get(extra.column.lower())
        return self.members.get(extra.beside(image.name))

    def _extra_image(self, extra: ExtraImage, image: _Member) -> _Member:
        if member := self._find(extra, image):
            return member
        raise DataError(
            f'{self.context.name}: {image.name} has no "{extra.column or extra.pattern}" (found '
            f"{listed(self.own)}). Correct extra_images, or add it to the shard."
        )

    def _text(self, extension: str) -> str | None:
        if (member := self.own.get(extension)) is None:
            return None
        name, limits = f"{self.context.name}#{member.name}", self.context.limits
        if member.length > limits.line_bytes:
            raise DataError(f"{name}: its size in bytes is {limits.exceeded('line_bytes')}")
        return decode(member.content, name)
