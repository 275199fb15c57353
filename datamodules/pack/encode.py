"""Encodes the items that a store lacks into new shards."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from datamodules.errors import BadRecord
from datamodules.load.workers import Workers
from datamodules.pack.contents import Contents, Item
from datamodules.pack.jobs import Job
from datamodules.pack.ledger import Place
from datamodules.store.shards import serialize, smallest_type
from datamodules.store.writer import StoreWriter


@dataclass
class ShardMaker:
    contents: Contents
    writer: StoreWriter
    batch_size: int
    threads: int

    def run(self, job: Job, progress: Any) -> list[Place]:
        """Writes the job's shard."""
        items, places = list(map(Item._make, job.items)), []
        # Items of one job have one form, but for the odd preview prompt of another length.
        forms: dict[str, list[tuple[Item, dict[str, torch.Tensor]]]] = defaultdict(list)
        for item, result in self._encoded(items, job.is_image):
            if isinstance(result, BadRecord):
                places.append(Place(item.key, problem=str(result)))
            else:
                forms[_form(result)].append((item, result))
            progress.update()
        for rows in forms.values():
            keys = [item.key for item, _ in rows]
            tensors = {
                name: self._stack(name, [row[name] for _, row in rows]) for name in rows[0][1]
            }
            file = self.writer.add_shard(serialize(keys, tensors))
            places += [Place(key, file, row) for row, key in enumerate(keys)]
        return places

    def _encoded(self, items: list[Item], is_image: bool) -> Iterator[tuple[Item, Any]]:
        def load(batch: Sequence[Item]) -> list[tuple[Item, Any]]:
            return [(item, self._load(item, is_image)) for item in batch]

        batches = [items[at : at + self.batch_size] for at in range(0, len(items), self.batch_size)]
        for loaded in Workers(load, self.threads, processes=False).map(batches):
            good = [row for _, row in loaded if not isinstance(row, BadRecord)]
            for key, values in self._run_encoders(good, is_image).items() if good else ():
                for row, value in zip(good, values.cpu(), strict=True):
                    row[key] = value
            for item, row in loaded:
                yield item, row if isinstance(row, BadRecord) else self._cast(item, row)

    def _load(self, item: Item, is_image: bool) -> dict[str, torch.Tensor] | BadRecord:
        try:
            arrays = self.contents.image(item) if is_image else self.contents.text(item)
        except BadRecord as error:
            return error
        return {key: torch.from_numpy(np.array(value, order="C")) for key, value in arrays.items()}

    def _run_encoders(self, rows: list[dict[str, Any]], is_image: bool) -> dict[str, torch.Tensor]:
        encoders = self.contents.encoders
        if is_image and self.contents.encodes_images:
            return encoders.images(torch.stack([row.pop("images") for row in rows]))
        if not is_image and encoders.text_model is not None:
            return encoders.texts({key: torch.stack([row[key] for row in rows]) for key in rows[0]})
        return {}

    def _cast(self, item: Item, row: dict[str, torch.Tensor]) -> dict[str, Any] | BadRecord:
        settings = self.contents.encoders.settings
        for key, value in row.items():
            if value.is_floating_point():
                row[key] = value.to(getattr(torch, settings.dtype))
                if row[key].isfinite().all():
                    continue
                cause = f"overflow {settings.dtype}. Pack with --dtype bfloat16 or float32."
                if not value.isfinite().all():
                    remedy = (
                        "Check its weights"
                        if settings.precision == "32"
                        else "Pack with --precision 32"
                    )
                    cause = (
                        f"came from the encoder with NaN or inf. {remedy}, or exclude the record."
                    )
                return BadRecord(f"{self.contents.describe(item)}: its {key} {cause}")
        return row

    def _stack(self, name: str, values: list[torch.Tensor]) -> torch.Tensor:
        stacked = torch.stack(values)
        if stacked.dtype != torch.int64:
            return stacked
        if name == "image_tokens":
            return stacked.to(
                smallest_type(self.contents.encoders.record["vqgan"]["vocab_size"] - 1)
            )
        if name in ("input_ids", "attention_mask") and stacked.min() >= 0:
            return stacked.to(smallest_type(int(stacked.max())))
        return stacked.to(torch.int32)


def _form(row: dict[str, torch.Tensor]) -> str:
    return repr(sorted((key, value.shape) for key, value in row.items()))
