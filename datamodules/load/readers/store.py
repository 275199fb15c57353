"""Records of a packed store: views into its memory-mapped shards."""

from typing import Any

import numpy as np

from datamodules.load.readers.base import Arrays, ImageRequest, Reader, TextRequest, Texts
from datamodules.plan.buckets import Size
from datamodules.plan.forms import LIKE_TARGET
from datamodules.sources.fields import ImageField, Text
from datamodules.store.split import StoredSplit
from t2i_tokenizers.prompts import PromptTokenizer


class StoreReader(Reader):
    source: StoredSplit
    decodes = False
    _empty: Text | None

    def __init__(self, source: StoredSplit, tokenizer: PromptTokenizer | None = None) -> None:
        info, self.tokenizer = source.store.info, tokenizer
        self.source, self.fixed_caption = source, source.fixed_caption
        self.latent_scaling = info.latent_scaling
        self._empty = None

    def images(self, request: ImageRequest) -> dict[int, Arrays]:
        source, flips = self.source, [int(view.flip) for view in request.views]
        places, found = source.places[request.indices, :, flips], {}
        buckets = source.bucket_of[request.indices].tolist()
        stored = [source.store.buckets.sizes[n] for n in buckets] if source.store.buckets else []
        for slot, size in request.sizes.items():
            found[slot] = source.store.items(places[:, slot])
            for row in (row for row, own in enumerate(stored) if size and own != size):
                if source.fields.images[slot].is_reference and not self._is_like_target(
                    request.indices[row], slot
                ):
                    continue
                _crop(
                    found[slot],
                    row,
                    source.fields.images[slot],
                    stored[row],
                    size,
                    source.crop_step,
                )
        return found

    def texts(self, request: TextRequest) -> Texts:
        if self.source.joined_captions:
            wanted = zip(request.indices.tolist(), request.numbers.tolist(), strict=True)
            return Texts([self.source.captions(index)[number] for index, number in wanted], {})
        return Texts(*self.source.store.texts(self.source.prompts_of(*request)))

    def dropped_text(self, index: int, flip: bool) -> Text | None:
        source, indices = self.source, np.array([index])
        if not source.store.info.text_sees_references:
            return self.empty_text()
        return source.store.text(
            source.prompts_of(indices, source.caption_counts(indices), [flip])[0]
        )

    def _is_like_target(self, index: int, slot: int) -> bool:
        forms, number = self.source.forms, self.source.fields.reference_slots.index(slot)
        return forms is not None and forms.table[forms.form_of[index], number] == LIKE_TARGET

    def empty_text(self) -> Text | None:
        store = self.source.store
        if self.source.joined_captions:
            return Text("")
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
        return {**known, "latent scale and shift": self.latent_scaling[:3]}


def _crop(
    arrays: Arrays, row: int, field: ImageField, stored: Size, wanted: Any, step: int
) -> None:
    """Cuts one record's grids, about their centres, to the size that the step's records share."""
    start = (np.array(stored) - wanted) // (2 * step) * step
    for grids in (arrays[array.name] for array in field.arrays if array.is_grid):
        stride = stored[1] // grids[row].shape[-1]
        (top, left), (bottom, right) = start // stride, (start + wanted) // stride
        grids[row] = grids[row][..., top:bottom, left:right]
    arrays["crop_offsets"][row] = arrays["crop_offsets"][row] + start
