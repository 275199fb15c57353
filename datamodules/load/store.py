"""Records of a packed store: views into its memory-mapped shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.load.context import BatchContext, Choices
from datamodules.load.geometry import View
from datamodules.load.readers import ImageOrigin, Reader, drawn_caption
from datamodules.plan.buckets import Size
from datamodules.sources.fields import ImageField, Text
from datamodules.store.reader import StoredSplit
from t2i_tokenizers.prompts import PromptTokenizer


class StoreReader(Reader):
    source: StoredSplit
    decodes = False
    _empty: Text | None

    def __init__(self, source: StoredSplit, tokenizer: PromptTokenizer | None = None) -> None:
        info, self.tokenizer = source.store.info, tokenizer
        self.source, self.fixed_caption = source, source.fixed_caption
        self.latent_scaling = info.latent_scaling
        self.is_remote, self._empty = bool(source.store.root.url), None

    def record(self, index: int) -> "StoredRecord":
        starts = self.source.prompt_starts
        first = starts.item(index)
        return StoredRecord(self.source, index, first, starts.item(index + 1) - first)

    def rows(
        self, indices: np.ndarray, context: BatchContext, choices: list[Choices]
    ) -> dict[str, list[Any]] | None:
        """A record takes as long to look up by itself as to copy, and holds the GIL meanwhile."""
        source, store = self.source, self.source.store
        if self.is_remote or not context.training or context.augmentation.has_transforms:
            return None
        buckets = set(source.bucket_of[indices].tolist())
        if store.buckets and {store.buckets.sizes[own] for own in buckets} != {context.size}:
            return None  # some must be cropped

        views, lots, dropped = zip(*choices, strict=True)
        places = source.places[indices, :, [int(view.flip) for view in views]]
        rows: dict[str, list[Any]] = {"text_dropped": list(dropped)}
        for slot, image in enumerate(source.fields.images):
            arrays = store.items(places[:, slot])
            rows |= {key: arrays[array.name] for key, array in image.batch_arrays.items()}
        prompts = self._drawn_prompts(indices, lots)
        prompts[list(dropped)] = store.info.empty_prompt or 0
        rows["prompts"], arrays = store.texts(prompts)
        if source.fields.columns:
            cells = list(map(source.columns, indices.tolist()))
            rows |= {key: [own[key] for own in cells] for key in cells[0]}
        return rows | arrays | {"labels": source.labels[indices].tolist()}

    def _drawn_prompts(self, indices: np.ndarray, lots: Sequence[float]) -> np.ndarray:
        first, end = (self.source.prompt_starts[indices + step] for step in (0, 1))
        numbers = (np.array(lots) * (end - first)).astype(int)
        if self.source.store.info.has_weights:
            numbers[:] = list(map(drawn_caption, map(self.record, indices.tolist()), lots))
        return self.source.prompt_ids[first + numbers]

    def empty_text(self) -> Text | None:
        store = self.source.store
        if self._empty is None and store.info.empty_prompt is not None:
            self._empty = store.text(store.info.empty_prompt)
        return self._empty

    def family_of(self, encoder: str) -> str | None:
        return self.source.store.info.encoders.get(encoder, {}).get("family")

    def conventions(self) -> dict[str, object]:
        encoders = self.source.store.info.encoders
        known = {  # a digest is of the weights as they were loaded
            name + own.get("weights", ""): (own["digest"], own.get("scale"))
            for name, own in encoders.items()
        }
        return {**known, "latent scale and shift": self.latent_scaling}


@dataclass(slots=True)
class StoredRecord:
    source: StoredSplit
    index: int
    first_caption: int  # in the split's `prompt_ids`
    caption_count: int

    @property
    def label(self) -> int:
        return int(self.source.labels[self.index])

    @property
    def caption_weights(self) -> list[float] | None:
        return self.source.caption_weights(self.index)

    @property
    def columns(self) -> dict[str, Any]:
        return self.source.columns(self.index)

    def image(self, slot: int, size: Size | None, view: View) -> dict[str, np.ndarray]:
        source = self.source
        arrays = source.store.item(*source.places[self.index, slot, int(view.flip)].tolist())
        if size is not None and source.store.buckets is not None:
            stored_size = source.store.buckets.sizes[source.bucket_of[self.index]]
            if size != stored_size:
                _crop(arrays, source.fields.images[slot], stored_size, size, source.crop_step)
        return arrays

    def text(self, number: int) -> Text:
        return self.source.store.text(self.source.prompt_ids.item(self.first_caption + number))

    def image_origin(self, slot: int, size: Size | None) -> ImageOrigin:
        arrays = self.image(slot, size, View())
        return ImageOrigin({name: [array] for name, array in arrays.items()})


def _crop(
    arrays: dict[str, np.ndarray], field: ImageField, stored: Size, wanted: Size, step: int
) -> None:
    """Cuts the grids, about their centres, to the size that the step's records share."""
    grids = [array.name for array in field.arrays if array.is_grid]
    strides = {name: stored[1] // arrays[name].shape[-1] for name in grids}
    start = (np.array(stored) - wanted) // (2 * step) * step
    for name, stride in strides.items():
        (top, left), (bottom, right) = start // stride, (start + wanted) // stride
        arrays[name] = arrays[name][..., top:bottom, left:right]
    arrays["crop_offsets"] = arrays["crop_offsets"] + start
