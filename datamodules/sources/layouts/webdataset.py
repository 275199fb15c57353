"""WebDataset and img2dataset shards: plain tar files, read in place by offset."""

import tarfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from posixpath import normpath
from typing import IO, Any

from datamodules.errors import DataError, gist
from datamodules.io.storage import DataPath
from datamodules.io.text import decode, parse_json
from datamodules.sources.headers import SUFFIXES, size_if_readable
from datamodules.sources.index import IndexRows
from datamodules.sources.layouts.columns import listed, plain
from datamodules.sources.layouts.extras import ExtraReader, row_of_siblings
from datamodules.sources.records import ImageRef, IndexRow, ReadContext
from datamodules.sources.wanted import SOURCE_FILE, ExtraImage

Sample = dict[str, tarfile.TarInfo]  # by extension


def read(path: DataPath, context: ReadContext) -> IndexRows:
    context.single_images("WebDataset")
    context.info.unit = ""
    try:
        with path.open() as file, tarfile.open(fileobj=file, mode="r:") as shard:
            samples, extras = list(_samples(shard)), ExtraReader(context)
            members = {normpath(own.name): own for sample in samples for own in sample.values()}
            for number, sample in enumerate(samples):
                if record := _Sample(sample, shard, members, context).record(number, extras):
                    yield record
            extras.finish()
    except tarfile.TarError as error:
        raise DataError(f"{path}: damaged tar file ({gist(error)}). Copy it again.") from error


def _samples(shard: tarfile.TarFile) -> Iterator[Sample]:
    samples: dict[tuple[str, str], Sample] = defaultdict(dict)
    for member in shard:
        folder, _, name = member.name.rpartition("/")
        key, _, extension = name.partition(".")
        if member.isfile() and key:
            if extension.lower() in samples[folder, key]:  # the key is in use again
                yield samples.pop((folder, key))
            samples[folder, key][extension.lower()] = member
    # tarfile takes a cut between two members, or a broken header, for the end of the archive.
    assert shard.fileobj is not None
    shard.fileobj.seek(shard.offset)
    if shard.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end marker")
    yield from samples.values()


@dataclass
class _Sample:
    """The members that share a key."""

    own: Sample
    shard: tarfile.TarFile
    members: dict[str, tarfile.TarInfo]  # the whole shard's, by name
    context: ReadContext

    def record(self, number: int, extras: ExtraReader) -> IndexRow | None:
        context, wanted = self.context, self.context.options.wanted
        image, captions = self._image(), [""] if wanted.prompts else self._captions()
        if not image or not captions or not all(isinstance(each, str) for each in captions):
            context.info.left_out["without a caption" if image else "without an image"] += 1
            return None
        size = size_if_readable(self._content(image), context.limits)
        others = tuple(_ref(self._extra_image(extra, image)) for extra in wanted.images)
        record = IndexRow(number, (_ref(image)._replace(size=size),), captions, extra_images=others)
        if not wanted.text_columns:
            return record
        name = f"{context.name}#{self.own.get('json', image).name}"
        row = row_of_siblings(context, name, self._text, wanted.text_columns)
        return extras.complete(record, {SOURCE_FILE: context.name} | row, name, number)

    def _image(self) -> tarfile.TarInfo | None:
        options = self.context.options
        if chosen := options.columns.get("img_path"):
            return self.own.get(chosen)
        images = [own for ending, own in self.own.items() if f".{ending}".endswith(SUFFIXES)]
        extras = [self._find(extra, image) for extra in options.wanted.images for image in images]
        images = [image for image in images if image not in extras]
        if len(images) > 1:
            raise DataError(
                f"{self.context.name}: {images[0].name} and {images[1].name} share a key. Choose "
                'one by its extension, as in columns={"img_path": "jpg"}, or name the other in '
                "extra_images."
            )
        return next(iter(images), None)

    def _captions(self) -> list[Any]:
        chosen = self.context.options.columns.get("prompt")
        for extension in [chosen] if chosen else ["txt", "caption"]:
            if (text := self._text(extension)) is not None:
                return [text.strip()]
        if (text := self._text("json")) is None:
            return []
        name = f"{self.context.name}#{self.own['json'].name}"
        meta = parse_json(text, name, self.context.limits)
        values = {plain(key): value for key, value in meta.items()} if type(meta) is dict else {}
        names = [plain(chosen)] if chosen else ["prompt", "caption", "text"]
        caption = next((values[name] for name in names if name in values), None)
        return caption if isinstance(caption, list) else [caption]

    def _find(self, extra: ExtraImage, image: tarfile.TarInfo) -> tarfile.TarInfo | None:
        """In a shard, an image's column is its extension, such as "mask.png"."""
        if extra.column:
            return self.own.get(extra.column.lower())
        return self.members.get(extra.beside(image.name))

    def _extra_image(self, extra: ExtraImage, image: tarfile.TarInfo) -> tarfile.TarInfo:
        if member := self._find(extra, image):
            return member
        raise DataError(
            f'{self.context.name}: {image.name} has no "{extra.column or extra.pattern}" (found '
            f"{listed(self.own)}). Correct extra_images, or add it to the shard."
        )

    def _content(self, member: tarfile.TarInfo) -> IO[bytes]:
        file = self.shard.extractfile(member)
        assert file is not None
        return file

    def _text(self, extension: str) -> str | None:
        if (member := self.own.get(extension)) is None:
            return None
        name, limits = f"{self.context.name}#{member.name}", self.context.limits
        if member.size > limits.line_bytes:
            raise DataError(f"{name}: its size in bytes is {limits.exceeded('line_bytes')}")
        return decode(self._content(member).read(), name)


def _ref(member: tarfile.TarInfo) -> ImageRef:
    return ImageRef(member.name, member.offset_data, member.size)
