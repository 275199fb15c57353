"""Encodes the items that a store lacks into new shards."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from datamodules.errors import BadRecord
from datamodules.io.threads import map_in_threads
from datamodules.pack.database import Place
from datamodules.pack.items import DatasetItems, Item
from datamodules.sources.fields import LATENTS, MOMENTS, PIXELS, TEXT_MASK
from datamodules.store.shards import RAGGED, STARTS, narrowed, serialize
from datamodules.store.writer import StoreWriter
from t2i_tokenizers.encoder import Encoder, run_encoder
from t2i_tokenizers.pixels import normalize

Row = dict[str, torch.Tensor]  # one item's arrays, by name
_REFERENCE = "reference "  # begins the names of the pixels that a text has until it is encoded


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
            tensors = self._tensors([row for _, row in rows])
            file = self.writer.add_shard(serialize(keys, tensors))
            places += [Place(key, file, row) for row, key in enumerate(keys)]
        return places

    def row_bytes(self, candidates: Iterator[Item], is_image: bool) -> int:
        """What one of these items takes in a shard, found by encoding the first that load."""
        float_bytes = getattr(torch, self.items.settings.dtype).itemsize
        at_once = (
            len(self.items.images) * len(self.items.flips) if is_image else self._texts_to_weigh
        )
        for _ in range(64):
            sizes = [
                len(item.key) // 2
                + sum(
                    x.numel() * float_bytes if x.is_floating_point() else x.nbytes
                    for x in self._tensors([row]).values()
                )
                for item, row in self._encoded(list(islice(candidates, at_once)), is_image)
                if not isinstance(row, BadRecord)
            ]
            if sizes:
                return sum(sizes) // len(sizes)
        return 1

    @property
    def _texts_to_weigh(self) -> int:
        """Without their padding, they differ in size."""
        return 32 if any(TEXT_MASK.name in own.gives for own in self.items.encoders) else 1

    def _encoded(self, items: list[Item], is_image: bool) -> Iterator[tuple[Item, Row | BadRecord]]:
        def load(batch: Sequence[Item]) -> list[tuple[Item, Row | BadRecord]]:
            return [(item, self._load(item, is_image)) for item in batch]

        batches = [items[at : at + self.batch_size] for at in range(0, len(items), self.batch_size)]
        for loaded in map_in_threads(load, batches, self.threads):
            good = [(item, row) for item, row in loaded if not isinstance(row, BadRecord)]
            if is_image:
                self._encode_images(good)
            else:
                self._encode_texts(good)
            yield from loaded

    def _load(self, item: Item, is_image: bool) -> Row | BadRecord:
        try:
            arrays = self.items.image(item) if is_image else self.items.text(item).arrays
            if not is_image:
                references = enumerate(self.items.references_for(item))
                arrays = {**arrays, **{f"{_REFERENCE}{n}": pixels for n, pixels in references}}
        except BadRecord as error:
            return error
        return {key: torch.from_numpy(np.array(value, order="C")) for key, value in arrays.items()}

    def _encode_images(self, loaded: list[tuple[Item, Row]]) -> None:
        items = self.items
        if rows := [row for item, row in loaded if items.encoders_for(items.field_of(item))]:
            images = torch.stack([row[PIXELS.name] for row in rows]).to(items.device)
            _run(items.image_encoders, {PIXELS.name: normalize(images)}, rows)
        for item, row in loaded:
            if not items.keeps_pixels(items.field_of(item)):
                del row[PIXELS.name]
            if LATENTS.name in row:  # and not a sample of a feature set's own
                row.pop(MOMENTS.name, None)

    def _encode_texts(self, loaded: list[tuple[Item, Row]]) -> None:
        """Together, as far as their records' references stack."""
        alike = defaultdict(list)
        for item, row in loaded:
            alike[tuple(row[key].shape for key in row if key.startswith(_REFERENCE))].append(
                (item, row)
            )
        for group in alike.values():
            self._encode_alike_texts(group)

    def _encode_alike_texts(self, loaded: list[tuple[Item, Row]]) -> None:
        items, rows = self.items, [row for _, row in loaded]
        names = {name for encoder in items.text_encoders for name in encoder.takes}
        if not rows or not names:
            return
        batch: dict[str, Any] = {
            n: torch.stack([row[n] for row in rows]) for n in names - {"prompts", "references"}
        }
        batch["text_dropped"] = torch.tensor([items.is_dropped_text(item) for item, _ in loaded])
        batch = {name: value.to(items.device) for name, value in batch.items()}
        keys = [key for key in rows[0] if key.startswith(_REFERENCE)]
        references = (torch.stack([row.pop(key) for row in rows]) for key in keys)
        batch["references"] = [normalize(images.to(items.device)) for images in references]
        _run(
            items.text_encoders,
            batch | {"prompts": [items.text(i).prompt for i, _ in loaded]},
            rows,
        )
        for row in rows:
            if TEXT_MASK.name in row:
                used = row[TEXT_MASK.name].nonzero()
                length = int(used.max()) + 1 if len(used) else 0
                row |= {name: row[name][:length].clone() for name in RAGGED if name in row}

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

    def _tensors(self, rows: list[Row]) -> dict[str, torch.Tensor]:
        """The outputs in the types that a shard holds."""
        tensors = {
            name: (torch.cat if _is_ragged(name, rows[0]) else torch.stack)([r[name] for r in rows])
            for name in rows[0]
        }
        if TEXT_MASK.name in tensors:
            tensors[STARTS] = torch.tensor([0] + [len(row[TEXT_MASK.name]) for row in rows]).cumsum(
                0
            )
        vocab_size = self.items.described.get("vqgan", {}).get("vocab_size")
        return {name: narrowed(name, values, vocab_size) for name, values in tensors.items()}


def _run(encoders: list[Encoder], batch: dict[str, Any], rows: list[Row]) -> None:
    """Adds their outputs to the rows."""
    for encoder in encoders:
        for name, values in run_encoder(encoder, batch).items():
            for row, value in zip(rows, values.cpu(), strict=True):
                row[name] = value


def _form(row: Row) -> str:
    return repr(sorted((key, value.shape[_is_ragged(key, row) :]) for key, value in row.items()))


def _is_ragged(name: str, row: Row) -> bool:
    return name in RAGGED and TEXT_MASK.name in row
