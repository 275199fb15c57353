"""kohya's folders, such as `10_sks dog`: ten repeats of each image, and a caption for them."""

import re
from collections.abc import Collection
from typing import NamedTuple

from datamodules.errors import DataError
from datamodules.sources.reading import Folder, ReadContext

# 001_cat is a class, and 20240131_trip a date.
_NUMBERED = re.compile(
    r"(?!(?:19|20)\d\d[01]\d[0-3][1-9]_|20\d\d[01]\d[1-3]0_)([1-9]\d{0,17})_(.+)"
)
_YEARS = range(1800, 2100)


class Repeats(NamedTuple):
    times: int
    words: str


def repeats_of(
    folder: Folder, places: Collection[str], has_captions: bool, context: ReadContext
) -> dict[str, Repeats]:
    """For each place of images that lies in such a folder, those of the nearest."""
    if context.options.layout not in (None, "kohya"):
        return {}
    # With no captions, the folders in 10_animals/ are classes.
    is_inherited = has_captions or context.options.layout == "kohya"
    paths = {
        place: [folder.root.name if is_inherited or not place else "", *place.split("/")]
        for place in places
    }
    matches = filter(
        None, map(_NUMBERED.fullmatch, {own for path in paths.values() for own in path})
    )
    numbered = {match[0]: Repeats(int(match[1]), match[2]) for match in matches}
    # A year that is not round is no count, whatever the layout.
    numbered = {n: own for n, own in numbered.items() if own.times not in _YEARS or _is_round(own)}
    if context.options.layout is None:
        numbered = _beyond_doubt(numbered, folder)
    nearest = {
        place: next((numbered[name] for name in reversed(path) if name in numbered), None)
        for place, path in paths.items()
    }
    return {place: own for place, own in nearest.items() if own}


def _beyond_doubt(numbered: dict[str, Repeats], folder: Folder) -> dict[str, Repeats]:
    """From 1,000 on, a number may be a year or an id, unless it is round."""
    doubtful = sorted(
        name
        for name, own in numbered.items()
        if own.times >= 1000 and (own.times in _YEARS or not _is_round(own))
    )
    below = numbered.keys() - {folder.root.name}
    is_mixed = doubtful and doubtful != [folder.root.name] and below - set(doubtful)
    if is_mixed:
        raise DataError(
            f"{folder.root}: the number in {doubtful[0]} could be kohya's repeats, or a year or an "
            'id. For repeats, pass layout="kohya". For none, pass layout="sidecars", or, if the '
            'folders\' names are the captions, layout="classes".'
        )
    return {name: own for name, own in numbered.items() if name not in doubtful}


def _is_round(repeats: Repeats) -> bool:
    return repeats.times % 100 == 0
