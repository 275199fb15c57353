"""WebDataset and img2dataset shards: plain tar files, read in place by offset."""

import tarfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from posixpath import basename, normpath
from typing import Any

from datamodules.errors import DataError, gist
from datamodules.imaging.headers import UNKNOWN, size_if_readable
from datamodules.io.files.text import decode
from datamodules.io.storage import DataPath
from datamodules.sources.discovery.file_kinds import is_harmless, is_image, stem_of
from datamodules.sources.keys import hash_of
from datamodules.sources.layouts.siblings import Siblings
from datamodules.sources.paths import images_like
from datamodules.sources.reading import ImageRef, ReadContext
from datamodules.sources.tables.names import NO_CAPTIONS, choices, listed, possible_captions
from datamodules.sources.tables.rows import (
    CAPTIONS,
    IMAGE,
    MEMBER_KEY,
    Rows,
    find_name,
    plain,
    rows_of_dicts,
)
from datamodules.sources.wanted import SOURCE_ROW


@dataclass(slots=True)
class _Member:
    name: str
    offset: int
    length: int
    image_size: tuple[int, int] = UNKNOWN
    content: bytes = b""  # of a text
    key: int = 0  # of a reference: its bytes, which many samples may repeat

    @property
    def ref(self) -> ImageRef:
        return ImageRef(self.name, self.offset, self.length, *self.image_size, self.key)


def read(path: DataPath, context: ReadContext) -> Iterator[Rows]:
    context.refuse_pairs()
    context.info.unit, context.info.is_read_in_place = "", True
    context.info.layouts_taken.append("sidecars")
    try:
        with path.open() as file, tarfile.open(fileobj=file, mode="r:") as shard:
            members = _members(shard, context)
    except tarfile.TarError as error:
        raise DataError(
            f"{path}: damaged tar file ({gist(error)}). Copy it again, or if it is compressed, "
            "unpack it."
        ) from error
    by_name = {normpath(member.name): member for member in members}
    names = sorted(by_name)

    def find_members(pattern: str) -> list[ImageRef]:
        found = images_like(pattern, names) if "*" in pattern else [pattern]
        return [by_name[name].ref for name in found if name in by_name]

    context.find_members = find_members
    samples = (_Sample(*sample, context) for sample in _samples(members, context))
    rows = ((number, sample.row(number)) for number, sample in enumerate(samples))
    return rows_of_dicts(((number, row) for number, row in rows if row), context)


def _members(shard: tarfile.TarFile, context: ReadContext) -> list[_Member]:
    """In one pass, which takes from each all that may be wanted of it."""
    options, members = context.options, []
    texts = ("txt", "caption", "json", *options.columns.values(), *options.wanted.text_columns)
    text_endings = tuple(f".{extension.lower()}" for extension in texts if extension)
    has_references = options.wanted.references or options.columns.get("ref_img_path")
    for found in shard:
        if found.islnk() or found.issym():
            remedy = "Make the shard again, with tar --dereference --hard-dereference."
            context.info.account.leave_out("links", _shown(found.name, context), remedy=remedy)
        elif found.issparse():
            raise DataError(
                f"{context.name}: {found.name} is a sparse member, whose bytes do not lie in one "
                "piece. Make the shard again, with GNU tar without --sparse."
            )
        elif not basename(found.name).startswith(".") and (file := shard.extractfile(found)):
            member, name = _Member(found.name, found.offset_data, found.size), found.name.lower()
            if is_image(name) or name.endswith(f".{options.columns.get('img_path')}"):
                member.image_size = size_if_readable(file, context.limits)
                if has_references and found.size <= context.limits.image_bytes:
                    file.seek(0)
                    member.key = hash_of(file.read())
            elif name.endswith(text_endings) and found.size <= context.limits.line_bytes:
                member.content = file.read()
            members.append(member)
    # tarfile takes a cut between two members, or a broken header, for the end of the archive.
    assert shard.fileobj is not None
    shard.fileobj.seek(shard.offset)
    if shard.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end marker")
    return members


def _samples(
    members: list[_Member], context: ReadContext
) -> Iterator[tuple[str, dict[str, _Member]]]:
    """(a key, its members by extension)."""
    dotted = _keys_with_dots([member.name for member in members], context)
    samples: dict[str, dict[str, _Member]] = defaultdict(dict)
    for member in members:
        key = member.name
        while key not in dotted and "." in basename(key):
            key = stem_of(key)
        extension = member.name[len(key) + 1 :].lower()
        if extension in samples[key]:  # the key is in use again
            yield key, samples.pop(key)
        samples[key][extension] = member
    yield from samples.items()


def _keys_with_dots(names: list[str], context: ReadContext) -> set[str]:
    """A key ends at its first dot, unless an image and its caption share more, as "v2.0" is."""
    references = (reference.column for reference in context.options.wanted.references)
    if any("." in column for column in (*context.options.columns.values(), *references)):
        return set()
    keys = {stem_of(name) for name in names if is_image(name) and "." in basename(stem_of(name))}
    if context.options.layout != "uncaptioned" or context.options.wanted.all_images:
        keys &= {stem_of(name) for name in names if not is_image(name)}
    return keys


def _shown(member: str, context: ReadContext) -> str:
    return f"{basename(context.name)}#{member}"


@dataclass
class _Sample:
    """The members that share a key. An image's column is its extension, such as "mask.png"."""

    key: str
    members: dict[str, _Member]
    context: ReadContext

    def row(self, number: int) -> dict[str, Any] | None:
        context, account = self.context, self.context.info.account
        if (target := self._target()) is None:
            if not is_harmless(first := next(iter(self.members.values())).name):
                chosen = context.options.columns.get("img_path")
                remedy = f'It has no "{chosen}" (found {listed(self.members)}).' if chosen else ""
                account.leave_out("without an image", _shown(first, context), remedy=remedy)
            return None
        image = self.members[target]
        siblings = Siblings(context, f"{context.name}#{self.key}", self._text)
        after_image = (
            own for own in self.members if own.endswith(".txt") and is_image(f".{own[:-4]}")
        )
        captions = siblings.captions(after_image) if context.options.needs_caption else [""]
        if not captions:
            remedy = self._remedy(siblings)
            account.leave_out("without a caption", _shown(image.name, context), remedy=remedy)
            return None

        key = hash_of(f"{basename(context.name)}#{self.key}")
        row = {IMAGE: image.ref._replace(key=key), CAPTIONS: captions, MEMBER_KEY: self.key}
        images = {own: member.ref for own, member in self.members.items() if is_image(f".{own}")}
        others = {
            own: ref for own, ref in images.items() if own != target and not self._is_led_to(own)
        }
        return row | {SOURCE_ROW: number} | siblings.row() | others

    def _target(self) -> str | None:
        """The extension of the image that is trained on."""
        options = self.context.options
        if chosen := options.columns.get("img_path"):
            return find_name(self.members, chosen)
        named = [image.column for image in options.wanted.all_images]
        named = list(map(plain, [*named, options.columns.get("ref_img_path", "")]))
        images = [own for own in self.members if is_image(f".{own}") and plain(own) not in named]
        images = [extension for extension in images if not self._is_led_to(extension)]
        if len(images) > 1:
            advice = choices("img_path", images, {own: self.members[own].ref for own in images})
            raise DataError(
                f'{self.context.name}: several images share the key "{self.key}". {advice}'
            )
        return next(iter(images), None)

    def _is_led_to(self, extension: str) -> bool:
        """Whether a pattern leads to this member from another of the sample."""
        find, member = self.context.find_members, self.members[extension]
        assert find is not None
        return any(
            member.ref in find(extra.beside(other.name))
            for extra in self.context.options.wanted.all_images
            for other in self.members.values()
            if extra.pattern and other is not member and is_image(other.name)
        )

    def _remedy(self, siblings: Siblings) -> str:
        files = {own: self._text(own) or own for own in self.members if own != "json"}
        row = siblings.fields | {
            own: text for own, text in files.items() if not is_image(f".{own}")
        }
        candidates = possible_captions(row)
        chosen = self.context.options.columns.get("prompt")
        advice = [f'It has no "{chosen}".'] * bool(chosen)
        advice += [choices("prompt", candidates, row)] if candidates else []
        return " ".join([*advice, NO_CAPTIONS])

    def _text(self, extension: str) -> str | None:
        if (member := self.members.get(extension.lower())) is None:
            return None
        name, limits = f"{self.context.name}#{member.name}", self.context.limits
        if member.length > limits.line_bytes:
            raise DataError(f"{name}: its size in bytes is {limits.exceeded('line_bytes')}")
        return decode(member.content, name)
