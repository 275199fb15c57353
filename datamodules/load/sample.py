"""From a step's rows to samples, for every kind of data."""

from bisect import bisect_right
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from datamodules.load.context import BatchContext, Choices
from datamodules.load.readers.base import ImageRequest, Reader, TextRequest, by_name
from datamodules.load.transforms import TransformCall
from datamodules.plan.draws import key_of
from datamodules.plan.rows import indices_of
from datamodules.sources.fields import PIXELS
from datamodules.sources.source import Source

Samples = dict[str, list[Any]]  # by batch key, with a value for each row


def requests_for(
    reader: Reader, choices: Choices, context: BatchContext
) -> tuple[ImageRequest, TextRequest]:
    """Outside training, they ask for all of each record's captions."""
    source, indices = reader.source, indices_of(choices.rows)
    images = ImageRequest(indices, choices.views, context.size, context.sizes)
    if choices.captions is not None:
        numbers = drawn_captions(source, indices, choices.captions)
        return images, TextRequest(indices, numbers, [view.flip for view in choices.views])
    counts = source.caption_counts(indices)
    return images, TextRequest(indices.repeat(counts), np.concatenate(list(map(np.arange, counts))))


def make_samples(reader: Reader, choices: Choices, context: BatchContext) -> Samples:
    """Raises BadRecord if a part of a record cannot be read."""
    source, fields = reader.source, reader.source.fields
    images, texts = requests_for(reader, choices, context)
    samples: Samples = {"text_dropped": choices.dropped}
    if fields.columns:
        samples |= by_name(map(source.columns, images.indices.tolist()))
    if fields.has_labels:
        samples["labels"] = list(map(source.label, images.indices.tolist()))
    for slot, arrays in reader.images(images).items():
        samples |= {key: arrays[own.name] for key, own in fields.images[slot].batch_arrays.items()}
    if transform := context.augmentation.image_transform:
        keys = [PIXELS.name + fields.images[slot].suffix for slot in images.sizes]
        results = [
            _call(source, row, context).images(transform, {key: samples[key][at] for key in keys})
            for at, row in enumerate(choices.rows.tolist())
        ]
        samples |= by_name(results)
    return samples | _text_samples(reader, texts, choices, context)


def drawn_captions(source: Source, indices: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """For each record, the number of the caption that a draw in [0, 1) falls on."""
    if not source.has_weights:
        return (draws * source.caption_counts(indices)).astype(int)
    numbers = []
    for index, draw in zip(indices.tolist(), draws.tolist(), strict=True):
        borders = list(accumulate(source.caption_weights(index) or [1.0]))
        numbers.append(bisect_right(borders[:-1], draw * borders[-1]))
    return np.array(numbers)


def transformed(prompt: str | None, source: Source, row: int, context: BatchContext) -> str | None:
    """A caption after any `prompt_transform`."""
    if (transform := context.augmentation.prompt_transform) is None:
        return prompt
    return _call(source, row, context).prompt(transform, prompt or "")


def _text_samples(
    reader: Reader, request: TextRequest, choices: Choices, context: BatchContext
) -> Samples:
    prompts, arrays = reader.texts(request)
    if context.augmentation.prompt_transform:
        rows = choices.rows if context.training else request.indices
        pairs = zip(prompts, rows.tolist(), strict=True)
        prompts = [transformed(prompt, reader.source, row, context) for prompt, row in pairs]
    samples: Samples = {"prompts": prompts, **arrays}
    if choices.captions is None:
        spans = list(pairwise([*np.flatnonzero(request.numbers == 0).tolist(), len(prompts)]))
        fixed = [range(*span)[reader.fixed_caption] for span in spans]
        samples = {key: [values[at] for at in fixed] for key, values in samples.items()}
        samples["captions"] = [prompts[start:stop] for start, stop in spans]
    for at in (at for at, is_dropped in enumerate(choices.dropped) if is_dropped):
        empty = reader.dropped_text(int(request.indices[at]), choices.views[at].flip)
        assert empty is not None  # datasets refuse null_text_ratio where there is none
        for key, value in {"prompts": empty.prompt, **empty.arrays}.items():
            samples[key][at] = value
    return samples


def _call(source: Source, row: int, context: BatchContext) -> TransformCall:
    index = int(indices_of(np.array(row)))
    seeds = partial(_seed, context, row)
    return TransformCall(seeds, context.training, index, source.columns(index), source.describe)


def _seed(context: BatchContext, row: int, purpose: str) -> int:
    return key_of(context.key(purpose), row)
