"""A survey as one web page. It shows a bounded number of examples, so it stays small."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image, ImageDraw

from datamodules.datasets.base import Dataset
from datamodules.datasets.description import printable
from datamodules.datasets.split import Split
from datamodules.errors import BadRecord, DataError
from datamodules.imaging.decode import decode
from datamodules.imaging.geometry import View
from datamodules.io.files.text import head
from datamodules.io.storage import DataPath
from datamodules.load.readers.images import ImageReader
from datamodules.plan.rows import indices_of
from datamodules.plan.summary import fit
from datamodules.sources.fields import PIXELS
from datamodules.tools.charts import bucket_bars, length_bars, size_plot
from datamodules.tools.inspection import prompt_unit
from datamodules.tools.survey import Problem, SplitSurvey, Survey

_EXAMPLES, _GROUPS, _COPIES, _MOST_SPLITS = 12, 12, 6, 24
_SIDE, _LONGEST_TEXT = 224, 400
_SHOWN_AS_GROUPS = ("duplicate", "in train and val")
_LEAST_CROP = 0.02


class Card(NamedTuple):
    title: str
    text: str
    caption: str = ""
    picture: str = ""  # a data URL
    tag: str = ""
    is_record: bool = True
    references: Sequence[str] = ()  # data URLs


class _Crop(NamedTuple):
    lost: float
    split: str
    record: int
    slot: int
    size: tuple[int, int]  # that it is cut to
    is_pooled: bool


def is_report(path: Path) -> bool:
    return "<title>t2i check</title>" in head(DataPath.of(path))


def render(survey: Survey, dataset: Dataset) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"plain": _plain, "number": "{:,}".format}
    kinds = [
        {"severity": severity, "kind": kind, "count": len(own), "cards": _examples(survey, own)}
        for (severity, kind), own in survey.by_kind().items()
    ]
    groups = [
        {"count": len(group), "cards": [_copy(survey, *copy) for copy in group[:_COPIES]]}
        for group in survey.duplicates[:_GROUPS]
    ]
    crops = sorted(_crops(survey, dataset), reverse=True)[:_EXAMPLES]
    return environment.get_template("report.html").render(
        survey=survey,
        splits={name: _figures(own) for name, own in list(survey.splits.items())[:_MOST_SPLITS]},
        records=sum(len(own.split.records) for own in survey.splits.values()),
        kinds=kinds,
        groups=groups,
        crops=[_crop_card(survey, crop) for crop in crops],
    )


def _plain(text: object) -> str:
    text = str(text)
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]} … {text[-_LONGEST_TEXT // 2 :]}"
    return printable(text.replace("\n", " "))


def _figures(own: SplitSurvey) -> dict[str, Any]:
    split = own.split
    limit = split.reader.tokenizer.max_length if split.reader.tokenizer else None
    return own.as_json() | {
        "account": split.account,
        "sizes": size_plot(own.sizes, np.array(split.records.sizes)),
        "buckets": bucket_bars(split),
        "lengths": length_bars(own.prompt_lengths, limit),
        "unit": prompt_unit(split),
        "limit": limit,
    }


def _examples(survey: Survey, problems: list[Problem]) -> list[Card]:
    """From all over the list."""
    if problems[0].kind in _SHOWN_AS_GROUPS:
        return []
    cards = []
    for problem in problems[:: max(1, len(problems) // _EXAMPLES)][:_EXAMPLES]:
        if problem.split is None or problem.record is None:
            cards.append(Card("", problem.message, is_record=False))
            continue
        where = survey.splits[problem.split].split.source.describe(problem.record, problem.slot)
        text = problem.message.removeprefix(f"{where}: ")
        cards.append(_card(survey, problem.split, problem.record, problem.slot, text))
    return cards


def _copy(survey: Survey, split: str, record: int, slot: int, file: str, is_spare: bool) -> Card:
    images = survey.splits[split].images
    (row,) = np.flatnonzero((images["record"] == record) & (images["slot"] == slot))
    height, width = images["size"][row]
    text = f"{width}×{height}, " * bool(width) + ("spare" if is_spare else "kept")
    return _card(survey, split, record, slot, text)


def _crops(survey: Survey, dataset: Dataset) -> Iterator[_Crop]:
    """The worst of each split: in the records' own buckets, or in the first epoch's steps."""
    for name, own in survey.splits.items():
        records, rows = own.split.records, np.flatnonzero(own.images["size"].all(1))
        if not records.sizes or not isinstance(own.split.reader, ImageReader):
            continue
        indices = own.images["record"][rows]
        buckets = np.array(records.sizes)[records.bucket_ids(indices)]
        in_steps = _step_sizes(dataset, own.split)[indices]
        sizes = np.where(in_steps > 0, in_steps, buckets)
        _, lost = fit(own.images["size"][rows], sizes)
        seen = set()  # a file may be listed many times
        for at in np.argsort(-lost, kind="stable")[: 100 * _EXAMPLES].tolist():
            record, slot = int(indices[at]), int(own.images["slot"][rows[at]])
            if lost[at] > _LEAST_CROP and (file := own.file(record, slot)) not in seen:
                seen.add(file)
                is_pooled = bool((sizes[at] != buckets[at]).any())
                yield _Crop(float(lost[at]), name, record, slot, tuple(sizes[at]), is_pooled)


def _step_sizes(dataset: Dataset, split: Split) -> np.ndarray:
    """For each record, the size of its step in the first epoch, or zeros."""
    sizes = np.zeros((len(split.source), 2), np.int32)
    for number in (n for n, trained in dataset.splits.train.items() if trained is split):
        with suppress(DataError):  # too little data for a step
            plan = dataset.plan(0, 1).of_source(number)
            sizes[indices_of(plan.delivered())] = plan.delivered_sizes()
    return sizes


def _crop_card(survey: Survey, crop: _Crop) -> Card:
    place = "a pooled step" if crop.is_pooled else "its bucket"
    text = f"Loses {crop.lost:.0%} in {place} of {crop.size[1]}×{crop.size[0]}."
    return _card(survey, crop.split, crop.record, crop.slot, text, crop.size)


def _card(
    survey: Survey,
    name: str,
    record: int,
    slot: int,
    text: str,
    crop: tuple[int, int] | None = None,
) -> Card:
    own, caption, picture, references = survey.splits[name], "", "", []
    with suppress(BadRecord):
        caption = own.split.reader.all_texts(record)[0].prompt or ""
        if (pixels := _pixels(own.split, record, slot)) is not None:
            picture = _thumbnail(pixels, crop)
        slots = own.split.context(own.split.alone(record), 0, training=False).sizes
        shown = (n for n in own.split.source.fields.reference_slots if n in slots and n != slot)
        references = [
            _thumbnail(x, None) for n in shown if (x := _pixels(own.split, record, n)) is not None
        ]
    where = own.file(record, slot) or own.split.source.describe(record, slot)
    return Card(
        "/".join(where.split("/")[-2:]), text, caption, picture, name, references=references
    )


def _pixels(split: Split, record: int, slot: int) -> np.ndarray | None:
    """The original, or what a store has of it."""
    reader, images = split.reader, split.source.fields.images
    if isinstance(reader, ImageReader):
        return decode(reader.source.picture(record, slot), reader.source.limits, reader.decoding)
    if not images or not images[slot].has(PIXELS):
        return None
    context = split.context(split.alone(record), 0, training=False)
    arrays = reader.image(record, slot, context.sizes[slot], View(), context.size)
    return arrays[PIXELS.name].transpose(1, 2, 0)


def _thumbnail(pixels: np.ndarray, crop: tuple[int, int] | None) -> str:
    """With what a crop to that size would take away dimmed, and a box round the rest."""
    scale = _SIDE / max(pixels.shape[:2])
    size = np.maximum(1, np.rint(np.array(pixels.shape[1::-1]) * scale)).astype(int)
    image = Image.fromarray(pixels).resize(tuple(size), reducing_gap=3)
    if crop:
        kept = np.array(crop[::-1]) * (size / crop[::-1]).min()
        left, top = ((size - kept) / 2).astype(int).tolist()
        box = (left, top, image.width - left, image.height - top)
        dimmed = Image.blend(image, Image.new("RGB", image.size), 0.55)
        dimmed.paste(image.crop(box), box)
        outline = (*box[:2], box[2] - 1, box[3] - 1)
        ImageDraw.Draw(image := dimmed).rectangle(outline, outline="#ffd400", width=2)
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
