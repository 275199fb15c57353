"""Finds what is wrong with each record, by loading it as validation would."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from datamodules.datasets.base import Dataset
from datamodules.datasets.split import Split
from datamodules.errors import BadRecord, DataError
from datamodules.load.collate import Buffers
from datamodules.load.geometry import have_one_shape
from datamodules.load.transforms import TransformError
from datamodules.pack.recipe import stale
from datamodules.plan.summary import fit
from datamodules.runtime.workers import Workers
from datamodules.sources.fields import LOSER, WINNER
from datamodules.sources.headers import upright_size
from datamodules.sources.images import ImageSource
from datamodules.store.reader import DamagedStore, Store
from datamodules.store.shards import is_intact

_HEAVY_UPSCALING, _HEAVY_CROPPING = 2.0, 0.4


class Problem(NamedTuple):
    severity: str  # an "error" cannot be trained on; a "warning" can
    kind: str
    message: str  # names the record, the cause and the remedy
    split: str | None = None
    record: int | None = None
    file: str | None = None


class _Finding(NamedTuple):
    severity: str
    kind: str
    message: str
    slot: int  # the image that it is about


def inspect_records(dataset: Dataset, workers: int) -> Iterator[Problem]:
    trained: dict[bytes, tuple[Split, int]] = {}
    for name, split in dataset.named_splits.items():
        records, files = split.records.indices, split.source.files()
        tasks = np.array_split(records, -(-len(records) // 16))
        with tqdm(desc=f"Checking {name}", total=len(records), unit="record", delay=1) as progress:
            for reports in Workers(_Inspector(split), workers).map(tasks):
                progress.update(len(reports))
                for index, found, hashes in reports:
                    if name.startswith("train"):
                        trained |= dict.fromkeys(hashes, (split, index))
                    elif twin := next(filter(None, map(trained.get, hashes)), None):
                        message = (
                            f"{split.source.describe(index)}: the same image is trained on, as "
                            f"{twin[0].source.describe(twin[1])}. Remove one of the two."
                        )
                        found.append(_Finding("warning", "in train and val", message, 0))
                    for severity, kind, message, slot in found:
                        file = files[slot][index].as_py() if files else None
                        yield Problem(severity, kind, message, name, index, file)


def inspect_store(store: Store, source: Dataset | None = None) -> Iterator[Problem]:
    for name in tqdm(store.info.shards, "Verifying", unit="shard", delay=1):
        if not is_intact(path := store.root / name):
            yield Problem("error", "checksum", str(DamagedStore.at(path)))
    try:
        for change in stale(store, source):
            yield Problem("error", "stale", f"{change} Run the same `t2i pack` command again.")
    except DataError as error:
        message = f"{store.root} could not be compared with its source. {error}"
        yield Problem("warning", "source not compared", message)


@dataclass(frozen=True)
class _Inspector:
    split: Split

    def __call__(
        self, records: np.ndarray, buffers: Buffers
    ) -> list[tuple[int, list[_Finding], list[bytes]]]:
        return [(index, *self._inspect(index)) for index in records.tolist()]

    def _inspect(self, index: int) -> tuple[list[_Finding], list[bytes]]:
        """What is wrong with the record, and hashes of its targets."""
        try:
            batch, _ = self.split.load(self.split.alone(index), 0, training=False, stand_ins=False)
        except BadRecord as error:
            return [_Finding("error", error.kind, str(error), error.slot)], []
        except TransformError as error:
            return [_Finding("error", "transform", str(error), 0)], []
        hashes = {
            image.name: hashlib.sha256(batch[key].numpy().tobytes()).digest()[:12]
            for image in self.split.source.fields.images
            for key, array in image.batch_arrays.items()
            if image.is_target and array.is_grid
        }
        found = [*self._geometry(index, batch), *self._extra_images(index), *self._text(batch)]
        if WINNER in hashes and hashes[WINNER] == hashes[LOSER]:
            found.append(("identical pair", "winner and loser are the same. Remove the pair.", 0))
        describe = self.split.source.describe
        warnings = [
            _Finding("warning", kind, f"{describe(index, n)}: {text}", n) for kind, text, n in found
        ]
        return warnings, list(hashes.values())

    def _geometry(self, index: int, batch: dict[str, Any]) -> Iterator[tuple[str, str, int]]:
        source, target = self.split.source, self.split.alone(index).size
        keys = [
            "original_sizes" + image.suffix for image in source.fields.images if image.is_target
        ]
        for slot, key in enumerate(keys if target else ()):
            height, width = size = tuple(batch[key][0].tolist())
            stated = source.stated_size(index) if isinstance(source, ImageSource) else (0, 0)
            if slot == 0 and all(stated) and stated != size:
                text = f"it is listed as {stated[1]}x{stated[0]}, but upright is {width}x{height}"
                yield (
                    "wrong size",
                    f"{text} (width x height). Correct the size, or remove it.",
                    slot,
                )
            scale, lost = fit(np.array(size), np.array(target))
            if scale > _HEAVY_UPSCALING:
                text = f"{width}x{height} needs upscaling by {scale:.1f}."
                yield "heavy upscaling", f"{text} Add smaller buckets, or exclude it.", slot
            if lost > _HEAVY_CROPPING:
                text = f"cropping takes {lost:.0%} of {width}x{height}."
                remedy = "Give it the winner's shape" if slot else "Add a bucket of that shape"
                yield "heavy cropping", f"{text} {remedy}, or exclude it.", slot

    def _extra_images(self, index: int) -> Iterator[tuple[str, str, int]]:
        source = self.split.source
        for slot, image in enumerate(source.fields.images):
            if image.is_aligned and isinstance(source, ImageSource):
                pictures = (source.picture(index, each) for each in (0, slot))
                first, own = (upright_size(picture, source.limits) for picture in pictures)
                if not have_one_shape(own, first):
                    text = (
                        f"its aspect ratio ({own[1]}x{own[0]}) is not that of its target "
                        f"({first[1]}x{first[0]}), so their crops show different parts. Resize it."
                    )
                    yield "other aspect ratio", text, slot

    def _text(self, batch: dict[str, Any]) -> Iterator[tuple[str, str, int]]:
        (captions,) = batch.get("captions", [[]])
        if not all(caption and caption.strip() for caption in captions):
            yield "empty prompt", "its prompt is empty. Write one, or exclude it.", 0
        tokenizer = self.split.reader.tokenizer
        if tokenizer and (lost := max(tokenizer.overflow(captions))):
            text = f"its prompt is truncated by {lost} tokens. Shorten it, or raise max_length."
            yield "truncated prompt", text, 0
