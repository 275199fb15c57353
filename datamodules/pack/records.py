"""A record's images and captions for a store: after the transforms, before the encoders."""

from dataclasses import replace

import numpy as np

from datamodules.datasets.split import Split
from datamodules.imaging.geometry import View
from datamodules.load.context import BatchContext
from datamodules.load.readers.base import ImageOrigin
from datamodules.load.sample import drawn_captions, make_samples, transformed
from datamodules.sources.fields import DECODED, PIXELS, ImageField, Text


class RecordToPack:
    """An image_transform runs once, as it does outside training."""

    def __init__(self, split: Split, index: int) -> None:
        self.source, self.index, self._reader = split.source, index, split.reader
        self._context = split.context(split.alone(index), 0, training=False)
        forms = split.records.forms
        self.form = forms.table[forms.form_of[index]].tolist() if forms else []
        self._has_transform = split.augmentation.image_transform is not None

    def image_fields(self) -> list[ImageField]:
        """With those that the transform adds."""
        fields = list(self.source.fields.images)
        declared = [PIXELS.name + field.suffix for field in fields]
        for key, pixels in sorted(self._transformed(False).items()) if self._has_transform else ():
            if key not in declared:
                fields.append(ImageField(key.removeprefix("images_"), DECODED, len(pixels) == 1))
        return fields

    def has(self, field: ImageField) -> bool:
        return not field.is_reference or self._slot_of(field) in self._context.sizes

    def references(self, flip: bool) -> list[np.ndarray]:
        fields = (field for field in self.source.fields.images if field.is_reference)
        return [self.image(field, flip)[PIXELS.name] for field in fields if self.has(field)]

    def image(self, field: ImageField, flip: bool) -> dict[str, np.ndarray]:
        slot, frame = self._slot_of(field) or 0, self._context.size
        arrays = self._reader.image(
            self.index, slot, self._context.sizes[slot], View(flip=flip), frame
        )
        if self._has_transform:
            arrays[PIXELS.name] = self._transformed(flip)[PIXELS.name + field.suffix]
        return arrays

    def origins(self, fields: list[ImageField], flip: bool) -> list[ImageOrigin | None]:
        """None for a reference that the record lacks.

        Nothing tells when a transform changes, so its images are known by their pixels.
        """
        context, images = self._context, self._transformed(flip) if self._has_transform else {}

        def origin_of(field: ImageField) -> ImageOrigin:
            slot = self._slot_of(field) or 0
            origin = self._reader.image_origin(self.index, slot, context.sizes[slot], context.size)
            if not images:
                return origin
            return origin._replace(
                inputs={PIXELS.name: [origin.size, images[PIXELS.name + field.suffix]]}
            )

        return [origin_of(field) if self.has(field) else None for field in fields]

    def texts(self, variants: int | None) -> tuple[list[Text], list[float] | None]:
        """(captions, their weights). The variants are the captions of so many epochs' training."""
        texts, indices = self._reader.all_texts(self.index), np.array([self.index])
        if not variants:
            weights = self.source.caption_weights(self.index)
            return [self._caption(text, self._context) for text in texts], weights
        drawn = []
        for epoch in range(variants):
            context = replace(self._context, epoch=epoch, training=True)
            (number,) = drawn_captions(self.source, indices, context.draw("caption", indices))
            drawn.append(self._caption(texts[number], context))
        return drawn, None

    def _slot_of(self, field: ImageField) -> int | None:
        """None for an image that the transform adds, or that only other splits have."""
        names = [image.name for image in self.source.fields.images]
        return names.index(field.name) if field.name in names else None

    def _caption(self, text: Text, context: BatchContext) -> Text:
        return text._replace(prompt=transformed(text.prompt, self.source, self.index, context))

    def _transformed(self, flip: bool) -> dict[str, np.ndarray]:
        choices = self._context.choices(np.array([self.index]))._replace(views=[View(flip=flip)])
        samples = make_samples(self._reader, choices, self._context)
        return {key: values[0] for key, values in samples.items() if key.startswith(PIXELS.name)}
