"""Finds what is wrong with each record, by loading it as training would."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from datamodules.batch import LOSE, ROLES, WIN
from datamodules.errors import BadRecord, DataError
from datamodules.load.split import Split
from datamodules.load.workers import Workers
from datamodules.pack.recipe import stale
from datamodules.plan.summary import fit
from datamodules.sources.images import ImageSource
from datamodules.store.reader import DamagedStore, Store
from datamodules.store.shards import is_intact

_HEAVY_UPSCALING, _HEAVY_CROPPING = 2.0, 0.4
_PICTURES = ("images", "latent_moments", "image_tokens")


class Problem(NamedTuple):
    severity: str  # an "error" cannot be trained on; a "warning" can
    kind: str
    message: str  # names the record, the cause and the remedy
    split: str | None = None
    record: int | None = None
    file: str | None = None


def inspect_splits(splits: list[tuple[str, Split]], workers: int) -> Iterator[Problem]:
    """Training splits must come first."""
    trained: dict[bytes, tuple[Split, int]] = {}
    for name, split in splits:
        records, files = split.pool.records, split.source.files()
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
                        found.append(("warning", "in train and val", message, 0))
                    for *problem, slot in found:
                        yield Problem(*problem, name, index, files[slot][index].as_py())  # type: ignore


def inspect_store(store: Store, source: Any = None) -> Iterator[Problem]:
    for name in tqdm(store.manifest.shards, "Verifying", unit="shard", delay=1):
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

    def __call__(self, records: np.ndarray) -> list[tuple[int, list[Any], list[bytes]]]:
        return [(index, *self._inspect(index)) for index in records.tolist()]

    def _inspect(self, index: int) -> tuple[list[Any], list[bytes]]:
        """The record's (severity, kind, message, slot), and hashes of its images."""
        try:
            batch, _ = self.split.load(self.split.alone(index), 0, training=False, stand_ins=False)
        except BadRecord as error:
            return [("error", error.kind, str(error), error.slot)], []
        hashes = {
            role: hashlib.sha256(batch[key + role].numpy().tobytes()).digest()[:12]
            for key in _PICTURES
            for role in ROLES[:3]
            if key + role in batch
        }
        found = [*self._geometry(index, batch), *self._text(batch)]
        if WIN in hashes and hashes[WIN] == hashes[LOSE]:
            found.append(("identical pair", "winner and loser are the same. Remove the pair.", 0))
        describe = self.split.source.describe
        warnings = [
            ("warning", kind, f"{describe(index, n)}: {text}", n) for kind, text, n in found
        ]
        return warnings, list(hashes.values())

    def _geometry(self, index: int, batch: dict[str, Any]) -> Iterator[tuple[str, str, int]]:
        source, target = self.split.source, self.split.alone(index).size
        keys = [key for role in ROLES if (key := "original_sizes" + role) in batch]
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

    def _text(self, batch: dict[str, Any]) -> Iterator[tuple[str, str, int]]:
        (captions,) = batch.get("captions", [[]])
        if not all(caption and caption.strip() for caption in captions):
            yield "empty prompt", "its prompt is empty. Write one, or exclude it.", 0
        tokenizer = getattr(self.split.build, "tokenizer", None)
        if tokenizer and (lost := max(tokenizer.overflow(captions))):
            text = f"its prompt is truncated by {lost} tokens. Shorten it, or raise max_length."
            yield "truncated prompt", text, 0
