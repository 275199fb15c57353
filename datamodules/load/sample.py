"""From one record to one sample, for every kind of data."""

from typing import Any

from datamodules.load.context import BatchContext, Choices
from datamodules.load.readers import Reader

Sample = dict[str, Any]  # one row of a batch, by batch key


def make_sample(reader: Reader, index: int, context: BatchContext, choices: Choices) -> Sample:
    """Raises BadRecord if a part of the record cannot be read."""
    fields, record = reader.source.fields, reader.record(index)
    sample: Sample = {"text_dropped": choices.dropped}

    for slot, image in enumerate(fields.images):
        arrays = record.image(slot, context.size, choices.view)
        for key, array in image.batch_arrays.items():
            sample[key] = arrays[array.name]

    if choices.caption is None:
        texts = [record.text(number) for number in range(record.caption_count)]
        text = texts[reader.fixed_caption]
        sample["captions"] = [each.prompt for each in texts]
    else:
        text = record.text(int(choices.caption * record.caption_count))
    if choices.dropped:
        text = reader.empty_text() or text  # datasets refuse null_text_ratio where there is none
    sample["prompts"] = text.prompt
    sample.update(text.arrays)

    if fields.has_labels:
        sample["labels"] = record.label
    return sample
