"""Encodes the items that a store lacks into new shards."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from datamodules.errors import BadRecord
from datamodules.pack.database import Place
from datamodules.pack.encoders import describe
from datamodules.pack.items import DatasetItems, Item
from datamodules.runtime.workers import map_in_threads
from datamodules.sources.fields import PIXELS
from datamodules.store.shards import narrowed, serialize
from datamodules.store.writer import StoreWriter
from t2i_tokenizers.encoder import Encoder

Row = dict[str, torch.Tensor]  # one item's arrays, by name


@dataclass
class ShardMaker:
    items: DatasetItems
    writer: StoreWriter
    batch_size: int
    threads: int

    def run(self, items: list[Item], is_image: bool, tick: Callable[[], object]) -> list[Place]:
        """Writes one shard of images, or of texts. `tick` is called for each item."""
        places = []
        # Masks, pixels and latents need a shard each, as does a preview prompt of another length.
        forms: dict[str, list[tuple[Item, Row]]] = defaultdict(list)
        for item, loaded in self._encoded(items, is_image):
            row = loaded if isinstance(loaded, BadRecord) else self._cast(item, loaded)
            if isinstance(row, BadRecord):
                places.append(Place(item.key, problem=str(row)))
            else:
                forms[_form(row)].append((item, row))
            tick()
        for rows in forms.values():
            keys = [item.key for item, _ in rows]
            tensors = {
                name: self._stack(name, [row[name] for _, row in rows]) for name in rows[0][1]
            }
            file = self.writer.add_shard(serialize(keys, tensors))
            places += [Place(key, file, row) for row, key in enumerate(keys)]
        return places

    def row_bytes(self, candidates: Iterator[Item], is_image: bool) -> int:
        """What one of these items takes in a shard, found by encoding the first that load."""
        float_bytes = getattr(torch, self.items.settings.dtype).itemsize
        at_once = len(self.items.images) * len(self.items.flips) if is_image else 1  # of a record
        for _ in range(64):
            sizes = [
                len(item.key) // 2
                + sum(
                    x.numel() * float_bytes if x.is_floating_point() else x.nbytes
                    for x in (self._stack(name, [value]) for name, value in row.items())
                )
                for item, row in self._encoded(list(islice(candidates, at_once)), is_image)
                if not isinstance(row, BadRecord)
            ]
            if sizes:
                return sum(sizes) // len(sizes)
        return 1

    def _encoded(self, items: list[Item], is_image: bool) -> Iterator[tuple[Item, Row | BadRecord]]:
        def load(batch: Sequence[Item]) -> list[tuple[Item, Row | BadRecord]]:
            return [(item, self._load(item, is_image)) for item in batch]

        batches = [items[at : at + self.batch_size] for at in range(0, len(items), self.batch_size)]
        for loaded in map_in_threads(load, batches, self.threads):
            good = [(item, row) for item, row in loaded if not isinstance(row, BadRecord)]
            if is_image:
                self._encode_images(good)
            else:
                _run(self.items.text_encoders, [row for _, row in good])
            yield from loaded

    def _load(self, item: Item, is_image: bool) -> Row | BadRecord:
        try:
            arrays = self.items.image(item) if is_image else self.items.text(item).arrays
        except BadRecord as error:
            return error
        return {key: torch.from_numpy(np.array(value, order="C")) for key, value in arrays.items()}

    def _encode_images(self, rows: list[tuple[Item, Row]]) -> None:
        items = self.items
        _run(
            items.image_encoders,
            [row for own, row in rows if items.encoders_for(items.field_of(own))],
        )
        for item, row in rows:
            if not items.keeps_pixels(items.field_of(item)):
                del row[PIXELS.name]

    def _cast(self, item: Item, row: Row) -> Row | BadRecord:
        for key, value in row.items():
            if value.is_floating_point():
                row[key] = value.to(getattr(torch, self.items.settings.dtype))
                if not row[key].isfinite().all():
                    cause = self._why_not_finite(value)
                    return BadRecord(f"{self.items.describe(item)}: its {key} {cause}")
        return row

    def _why_not_finite(self, encoded: torch.Tensor) -> str:
        settings = self.items.settings
        if encoded.isfinite().all():
            return f"overflow {settings.dtype}. Pack with --dtype bfloat16 or float32."
        remedy = "Check its weights" if settings.precision == "32" else "Pack with --precision 32"
        return f"came from the encoder with NaN or inf. {remedy}, or exclude the record."

    def _stack(self, name: str, values: list[torch.Tensor]) -> torch.Tensor:
        vocab_size = describe(self.items.encoders).get("vqgan", {}).get("vocab_size")
        return narrowed(name, torch.stack(values), vocab_size)


def _run(encoders: list[Encoder], rows: list[Row]) -> None:
    """Adds their outputs to the rows."""
    for encoder in encoders if rows else ():
        batch = {name: torch.stack([row[name] for row in rows]) for name in encoder.takes}
        for name, values in encoder.encode(batch).items():
            for row, value in zip(rows, values.cpu(), strict=True):
                row[name] = value


def _form(row: Row) -> str:
    return repr(sorted((key, value.shape) for key, value in row.items()))
