"""Loads records as validation would, and says what is wrong with each, and what it is like."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from datamodules.datasets.crops import HEAVY_CROP
from datamodules.datasets.split import Split
from datamodules.errors import BadRecord
from datamodules.imaging.colours import has_other_profile
from datamodules.imaging.decode import Decoded
from datamodules.imaging.headers import Picture, open_image
from datamodules.io.threads import map_in_threads
from datamodules.load.collate import Buffers
from datamodules.load.readers.images import ImageReader
from datamodules.load.transforms import TransformError
from datamodules.plan.summary import fit
from datamodules.sources.fields import PIXELS
from datamodules.sources.images import ImageSource
from datamodules.store.shards import as_array
from datamodules.tools.likeness import MINIATURE, is_blank, miniature_of

_HEAVY_UPSCALING, _REMOTE_THREADS = 2.0, 12
# What is kept of each image that a model learns from.
SEEN = np.dtype(
    [
        ("record", np.int32),
        ("slot", np.int8),
        ("size", np.int32, 2),  # 0 if it is not known
        ("hash", np.uint64),
        ("is_blank", bool),
        ("miniature", MINIATURE),  # zeros if there are no pixels
    ]
)


class Finding(NamedTuple):
    record: int
    slot: int  # the image that it is about
    severity: str
    kind: str
    message: str


@dataclass
class Inspected:
    """Some records."""

    count: int
    findings: list[Finding] = field(default_factory=list)
    images: np.ndarray = field(default_factory=lambda: np.zeros(0, SEEN))
    prompt_lengths: list[int] = field(default_factory=list)


def prompt_unit(split: Split) -> str:
    """What the lengths of its prompts count."""
    has_ids = "attention_mask" in split.source.fields.batch_arrays
    return "tokens" if split.reader.tokenizer or has_ids else "words"


@dataclass(frozen=True)
class Inspector:
    split: Split

    def __call__(self, records: np.ndarray, buffers: Buffers) -> Inspected:
        result, images = Inspected(len(records)), []
        threads = _REMOTE_THREADS if self.split.source.is_remote else 0
        for record in map_in_threads(self._load, records.tolist(), threads):
            if isinstance(record, Finding):
                result.findings.append(record)
            else:
                result.findings += record.warnings()
                result.prompt_lengths += record.prompt_lengths
                images += record.seen
        return replace(result, images=np.array(images, SEEN))

    def _load(self, index: int) -> "_LoadedRecord | Finding":
        try:
            return _LoadedRecord(self.split, index)
        except BadRecord as error:
            return Finding(index, error.slot, "error", error.kind, str(error))
        except TransformError as error:
            return Finding(index, 0, "error", "transform", str(error))


class _Decoded(NamedTuple):
    pixels: np.ndarray
    has_other_profile: bool


@dataclass(frozen=True)
class _KeepingReader(ImageReader):
    """Keeps a record's whole images, so that they need not be decoded a second time."""

    kept: dict[int, _Decoded] = field(default_factory=dict)

    def decoded(self, slot: int, picture: Picture, needed: object) -> Decoded:
        image = super().decoded(slot, picture, needed=lambda size: size)
        has_profile = has_other_profile(open_image(picture, self.source.limits))
        pixels = image.in_srgb(image.pixels) if image.pixels.shape[2] == 4 else image.pixels
        self.kept[slot] = _Decoded(pixels, has_profile)
        return image


Remarks = Iterator[tuple[int, str, str]]  # (slot, kind, text)


class _LoadedRecord:
    def __init__(self, split: Split, index: int) -> None:
        self._split, self._index, self._whole = split, index, dict[int, _Decoded]()
        self._images = split.source.fields.images
        if isinstance(reader := split.reader, ImageReader):
            keeping = _KeepingReader(**vars(reader), kept=self._whole)
            split = replace(split, reader=keeping)
        step = split.alone(index)
        self._bucket = step.size
        self._batch: dict[str, Any] = split.load(step, 0, training=False, stand_ins=False).batch
        self._captions = [text or "" for text in self._batch.get("captions", [[]])[0]]
        self.seen = [self._seen(slot) for slot, image in enumerate(self._images) if image.is_target]
        self.prompt_lengths = self._prompt_lengths()

    def warnings(self) -> list[Finding]:
        remarks = [*self._geometry(), *self._content(), *self._text()]
        describe, index = self._split.source.describe, self._index
        return [
            Finding(index, slot, "warning", kind, f"{describe(index, slot)}: {text}")
            for slot, kind, text in remarks
        ]

    def _seen(self, slot: int) -> np.ndarray:
        image, batch, seen = self._images[slot], self._batch, np.zeros((), SEEN)
        seen["record"], seen["slot"] = self._index, slot
        grids = (batch[key] for key, array in image.batch_arrays.items() if array.is_grid)
        content = b"".join(as_array(grid).tobytes() for grid in grids)
        # Other outputs of an encoder, such as a score, may be equal for different images.
        content = content or self._split.source.describe(self._index, slot).encode()
        seen["hash"] = int.from_bytes(hashlib.sha256(content).digest()[:8])
        if (key := "original_sizes" + image.suffix) in batch:
            seen["size"] = batch[key][0].numpy()
        if image.has(PIXELS):
            cropped = batch[PIXELS.name + image.suffix][0].permute(1, 2, 0).numpy()
            pixels = self._whole[slot].pixels if slot in self._whole else cropped
            seen["miniature"] = miniature_of(pixels)
            seen["is_blank"] = is_blank(pixels, seen["miniature"])
        return seen

    def _prompt_lengths(self) -> list[int]:
        if tokenizer := self._split.reader.tokenizer:
            return tokenizer.lengths(self._captions)
        if prompt_unit(self._split) == "tokens":
            return [int(self._batch["attention_mask"].sum())]
        return [len(caption.split()) for caption in self._captions]

    def _geometry(self) -> Remarks:
        source = self._split.source
        stated = source.stated_size(self._index) if isinstance(source, ImageSource) else (0, 0)
        for slot, seen in enumerate(self.seen if self._bucket else ()):
            height, width = size = tuple(seen["size"].tolist())
            if slot == 0 and all(stated) and stated != size:
                text = f"it is listed as {stated[1]}x{stated[0]}, but upright is {width}x{height}"
                yield (
                    slot,
                    "wrong size",
                    f"{text} (width x height). Correct the size, or remove it.",
                )
            scale, lost = fit(np.array(size), np.array(self._bucket))
            if scale > _HEAVY_UPSCALING:
                text = f"{width}x{height} needs upscaling by {scale:.1f}."
                yield slot, "heavy upscaling", f"{text} Add smaller buckets, or exclude it."
            if lost > HEAVY_CROP:
                text = f"cropping takes {lost:.0%} of {width}x{height}."
                remedy = "Give it the winner's shape" if slot else "Add a bucket of that shape"
                yield slot, "heavy cropping", f"{text} {remedy}, or exclude it."

    def _content(self) -> Remarks:
        for slot, seen in enumerate(self.seen):
            if seen["is_blank"]:
                yield slot, "blank", "it is all of one colour. Replace it, or exclude it."
        if len(self.seen) == 2 and self.seen[0]["hash"] == self.seen[1]["hash"]:
            yield 0, "identical pair", "winner and loser are the same. Remove the pair."
        reader = self._split.reader
        ignores_profiles = isinstance(reader, ImageReader) and not reader.decoding.to_srgb
        for slot, whole in self._whole.items() if ignores_profiles else ():
            if whole.has_other_profile and not self._images[slot].is_mask:
                text = "its colour profile is not sRGB, and it is ignored."
                yield slot, "colour profile", f'{text} Pass color_profile="srgb".'

    def _text(self) -> Remarks:
        is_meant = "no captions" in self._split.source.layout
        if not is_meant and not all(map(str.strip, self._captions)):
            yield 0, "empty prompt", "its prompt is empty. Write one, or exclude it."
        tokenizer = self._split.reader.tokenizer
        if tokenizer and (lost := max(self.prompt_lengths) - tokenizer.max_length) > 0:
            text = f"its prompt is truncated by {lost} tokens. Shorten it, or raise max_length."
            yield 0, "truncated prompt", text
