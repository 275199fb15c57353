"""A record's images and captions for a store: after the transforms, before the encoders."""

from dataclasses import replace

import numpy as np

from datamodules.datasets.split import Split
from datamodules.load.context import BatchContext, Choices
from datamodules.load.geometry import View
from datamodules.load.readers import ImageOrigin, drawn_caption
from datamodules.load.sample import make_sample, transformed
from datamodules.sources.fields import DECODED, PIXELS, ImageField, Text


class RecordToPack:
    """An image_transform runs once, as it does outside training."""

    def __init__(self, split: Split, index: int) -> None:
        self._split, self._index, self.record = split, index, split.reader.record(index)
        self._context = BatchContext(split.alone(index).size, 0, False, split.augmentation)

    def image_fields(self) -> list[ImageField]:
        """With those that the transform adds."""
        fields = list(self._split.source.fields.images)
        if self._split.augmentation.image_transform:
            own = [PIXELS.name + field.suffix for field in fields]
            for key, pixels in sorted(self._transformed(False).items()):
                if key not in own:
                    fields.append(
                        ImageField(key.removeprefix("images_"), DECODED, len(pixels) == 1)
                    )
        return fields

    def image(self, field: ImageField, flip: bool) -> dict[str, np.ndarray]:
        own = self._split.source.fields.images
        slot = own.index(field) if field in own else 0
        arrays = self.record.image(slot, self._context.size, View(flip=flip))
        if self._split.augmentation.image_transform:
            arrays[PIXELS.name] = self._transformed(flip)[PIXELS.name + field.suffix]
        return arrays

    def origins(self, fields: list[ImageField], flip: bool) -> list[ImageOrigin]:
        """Nothing tells when a transform changes, so its images are known by their pixels."""
        slots = range(len(self._split.source.fields.images))
        origins = [self.record.image_origin(slot, self._context.size) for slot in slots]
        if not self._split.augmentation.image_transform:
            return origins
        origins += [origins[0]] * (len(fields) - len(origins))
        images = self._transformed(flip)
        return [
            origin._replace(inputs={PIXELS.name: [origin.size, images[PIXELS.name + field.suffix]]})
            for field, origin in zip(fields, origins, strict=True)
        ]

    def texts(self, variants: int | None) -> tuple[list[Text], list[float] | None]:
        """(captions, their weights). The variants are the captions of so many epochs' training."""
        reader, record, index = self._split.reader, self.record, self._index
        if not variants:
            texts = map(record.text, range(record.caption_count))
            own = [transformed(text, reader, index, self._context) for text in texts]
            return own, record.caption_weights
        own = []
        for epoch in range(variants):
            context = replace(self._context, epoch=epoch, training=True)
            (choices,) = context.choices(np.array([index]))
            text = record.text(drawn_caption(record, choices.caption or 0.0))
            own.append(transformed(text, reader, index, context))
        return own, None

    def _transformed(self, flip: bool) -> dict[str, np.ndarray]:
        choices = Choices(View(flip=flip))
        sample = make_sample(self._split.reader, self._index, self._context, choices)
        return {key: value for key, value in sample.items() if key.startswith(PIXELS.name)}
