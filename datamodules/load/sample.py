"""From one record to one sample, for every kind of data."""

from typing import Any

from datamodules.load.context import BatchContext, Choices
from datamodules.load.readers import Reader, Record, drawn_caption
from datamodules.load.transforms import TransformCall
from datamodules.sources.fields import PIXELS, Text

Sample = dict[str, Any]  # one row of a batch, by batch key


def make_sample(
    reader: Reader,
    index: int,
    context: BatchContext,
    choices: Choices,
    fetched: Record | None = None,
) -> Sample:
    """Raises BadRecord if a part of the record cannot be read."""
    fields, record = reader.source.fields, fetched or reader.record(index)
    sample: Sample = {"text_dropped": choices.dropped}
    if fields.columns:
        sample.update(record.columns)

    for slot, image in enumerate(fields.images):
        arrays = record.image(slot, context.size, choices.view)
        for key, array in image.batch_arrays.items():
            sample[key] = arrays[array.name]
    if transform := context.augmentation.image_transform:
        keys = (PIXELS.name + image.suffix for image in fields.images)
        sample |= _call(reader, index, context).images(transform, {k: sample[k] for k in keys})

    if choices.caption is None:
        texts = [record.text(number) for number in range(record.caption_count)]
        texts = [transformed(each, reader, index, context) for each in texts]
        text = texts[reader.fixed_caption]
        sample["captions"] = [each.prompt for each in texts]
    else:
        text = record.text(drawn_caption(record, choices.caption))
        if context.augmentation.prompt_transform:
            text = transformed(text, reader, index, context)
    if choices.dropped:
        text = reader.empty_text() or text  # datasets refuse null_text_ratio where there is none
    sample["prompts"] = text.prompt
    sample.update(text.arrays)

    if fields.has_labels:
        sample["labels"] = record.label
    return sample


def transformed(text: Text, reader: Reader, index: int, context: BatchContext) -> Text:
    """A record's caption after any `prompt_transform`."""
    if (transform := context.augmentation.prompt_transform) is None:
        return text
    return Text(_call(reader, index, context).prompt(transform, text.prompt or ""), text.arrays)


def _call(reader: Reader, index: int, context: BatchContext) -> TransformCall:
    columns = reader.record(index).columns
    return TransformCall(context.key, context.training, index, columns, reader.source.describe)
