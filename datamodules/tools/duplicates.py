"""Records that repeat others, and held-out images that are trained on."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from datamodules.tools.likeness import groups_of
from datamodules.tools.survey import Copy, Problem, Survey, is_trained_on


class _Image(NamedTuple):
    split: str
    record: int
    slot: int
    file: str
    group: int
    pixels: int
    is_blank: bool

    def as_copy(self, is_spare: bool) -> Copy:
        return Copy(self.split, self.record, self.slot, self.file, is_spare)


def find_duplicates(survey: Survey) -> None:
    """Adds the groups to the survey, and a warning for each record that should go."""
    images = list(_images_with_company(survey))
    leaked = _add_leaks(survey, images)
    by_record = defaultdict(list)
    for image in images:
        by_record[image.split, image.record].append(image)
    alike = defaultdict(list)
    for (split, _), own in by_record.items():
        # In pairs, one image has many rivals. Only a whole pair can be a duplicate.
        targets = sum(image.is_target for image in survey.splits[split].split.source.fields.images)
        is_dealt_with = own[0].is_blank or (is_trained_on(split) and own[0].group in leaked)
        if len(own) == targets and not is_dealt_with:
            alike[is_trained_on(split), *(image.group for image in own)].append(own)
    for records in alike.values():
        _add_repeats(survey, records)


def _images_with_company(survey: Survey) -> Iterator[_Image]:
    if not (seen := [own.images for own in survey.splits.values() if len(own.images)]):
        return
    columns = (np.concatenate([own[column] for own in seen]) for column in ("miniature", "hash"))
    groups, start = groups_of(*columns), 0
    has_company = np.bincount(groups)[groups] > 1
    for name, own in survey.splits.items():
        for row in np.flatnonzero(has_company[start : start + len(own.images)]).tolist():
            image = own.images[row]
            record, slot, group = int(image["record"]), int(image["slot"]), int(groups[start + row])
            file, pixels = own.file(record, slot) or "", int(image["size"].prod())
            yield _Image(name, record, slot, file, group, pixels, bool(image["is_blank"]))
        start += len(own.images)


def _add_leaks(survey: Survey, images: list[_Image]) -> set[int]:
    """The training copies are the spare ones, so that scores stay comparable."""
    trained, held_out = defaultdict[int, dict[str, _Image]](dict), defaultdict(list)
    for image in images:
        if is_trained_on(image.split):
            trained[image.group].setdefault(image.file, image)
        else:
            held_out[image.group].append(image)
    warned, leaked = set(), sorted(trained.keys() & held_out.keys())
    for group in leaked:
        twins, held = list(trained[group].values()), {own.file: own for own in held_out[group]}
        copies = [own.as_copy(False) for own in held.values()]
        survey.duplicates.append(copies + [own.as_copy(own.file not in held) for own in twins])
        twin = _describe(survey, twins[0])
        text = f"the same image is trained on, as {twin}. Remove one of the two."
        for image in held_out[group]:
            if (image.split, image.record) not in warned:
                warned.add((image.split, image.record))
                _warn(survey, "in train and val", image, text)
    return set(leaked)


def _add_repeats(survey: Survey, records: list[list[_Image]]) -> None:
    """The largest is kept. A file that is listed several times is meant to be."""
    by_files: dict[tuple[str, ...], list[_Image]] = {}
    for own in records:
        by_files.setdefault(tuple(image.file for image in own), own)
    kept, *others = sorted(by_files.values(), key=lambda own: -own[0].pixels)
    spare = [next(i for i, k in zip(own, kept, strict=True) if i.file != k.file) for own in others]
    if spare:
        survey.duplicates.append([kept[0].as_copy(False), *(own.as_copy(True) for own in spare)])
    for image in spare:
        text = (
            f"it shows the same as {_describe(survey, kept[image.slot])}. Exclude one of the two."
        )
        _warn(survey, "duplicate", image, text)


def _describe(survey: Survey, image: _Image) -> str:
    return survey.splits[image.split].split.source.describe(image.record, image.slot)


def _warn(survey: Survey, kind: str, image: _Image, text: str) -> None:
    message = f"{_describe(survey, image)}: {text}"
    survey.problems.append(
        Problem("warning", kind, message, image.split, image.record, image.file, image.slot)
    )
