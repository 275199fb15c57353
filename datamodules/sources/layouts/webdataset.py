"""WebDataset and img2dataset shards: plain tar files, read in place by offset."""

import tarfile
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any

from datamodules.errors import DataError, gist
from datamodules.io.storage import DataPath
from datamodules.io.text import decode, parse_json
from datamodules.sources.headers import SUFFIXES, size_if_readable
from datamodules.sources.index import IndexRows
from datamodules.sources.layouts.columns import plain
from datamodules.sources.records import ImageRef, IndexRow, ReadContext

Sample = dict[str, tarfile.TarInfo]  # by extension


def read(path: DataPath, context: ReadContext) -> IndexRows:
    context.single_images("WebDataset")
    context.info.unit = ""
    try:
        with path.open() as file, tarfile.open(fileobj=file, mode="r:") as shard:
            for number, sample in enumerate(_samples(shard)):
                if record := _record(number, sample, shard, context):
                    yield record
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


def _record(
    number: int, sample: Sample, shard: tarfile.TarFile, context: ReadContext
) -> IndexRow | None:
    limits = context.limits

    def content(member: tarfile.TarInfo) -> IO[bytes]:
        file = shard.extractfile(member)
        assert file is not None
        return file

    def text(extension: str) -> str:
        name = f"{context.name}#{sample[extension].name}"
        if sample[extension].size > limits.line_bytes:
            raise DataError(f"{name}: its size in bytes is {limits.exceeded('line_bytes')}")
        return decode(content(sample[extension]).read(), name)

    images = [member for extension, member in sample.items() if f".{extension}".endswith(SUFFIXES)]
    if wanted := context.options.columns.get("img_path"):
        images = [sample[wanted]] if wanted in sample else []
    if len(images) > 1:
        raise DataError(
            f"{context.name}: {images[0].name} and {images[1].name} share a key. Choose one by "
            'its extension, as in columns={"img_path": "jpg"}.'
        )
    wanted = context.options.columns.get("prompt")
    caption: Any = None
    if extension := next(
        (e for e in ([wanted] if wanted else ["txt", "caption"]) if e in sample), None
    ):
        caption = text(extension).strip()
    elif "json" in sample:
        name = f"{context.name}#{sample['json'].name}"
        meta = parse_json(text("json"), name, limits)
        values = {plain(key): value for key, value in meta.items()} if type(meta) is dict else {}
        names = [plain(wanted)] if wanted else ["prompt", "caption", "text"]
        caption = next((values[name] for name in names if name in values), None)
    captions = caption if isinstance(caption, list) else [caption]
    if not images or not captions or not all(isinstance(each, str) for each in captions):
        context.info.left_out["without a caption" if images else "without an image"] += 1
        return None
    (image,) = images
    size = size_if_readable(content(image), limits)
    return IndexRow(number, (ImageRef(image.name, image.offset_data, image.size, size),), captions)
