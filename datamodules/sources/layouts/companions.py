"""Images that go with others, such as masks and depth maps, and are no records themselves."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from posixpath import basename, dirname, relpath
from typing import NamedTuple

from datamodules.sources.file_kinds import sidecar_stems, stem_of

_ROLES = (
    "mask|masklabel|matte|alpha|depth|depthmap|canny|edge|lineart|scribble|pose|openpose|seg"
    "|segmentation|normalmap|control|cond|condition|conditioning|condlabel|hint|thumb|thumbnail"
)
_ROLE_AT_END = re.compile(rf"(.+?)([-_. ]+({_ROLES}))", re.IGNORECASE)
_ROLE_IN_NAME = re.compile(rf"(?<![a-z])({_ROLES})s?(?![a-z])", re.IGNORECASE)


class Companion(NamedTuple):
    role: str
    pattern: str  # that leads to it from its image

    @property
    def offer(self) -> str:
        is_mask = self.role in ("mask", "masklabel", "matte", "alpha")
        name, kind = ("mask", ', "kind": "mask"') if is_mask else (self.role, "")
        return (
            f'To load them, pass extra_images={{"{name}": {{"pattern": "{self.pattern}"{kind}}}}}.'
        )


def named_after_others(candidates: Iterable[str], images: Collection[str]) -> dict[str, Companion]:
    """As x-masklabel.png is beside x.jpg."""
    stems, found = sidecar_stems(images), {}
    for name in candidates:
        stem = stem_of(name)
        if (match := _ROLE_AT_END.fullmatch(stem)) and match[1] in stems:
            start = "{name}" if match[1] in images else "{stem}"
            found[name] = Companion(match[3].lower(), start + match[2] + name[len(stem) :])
    return found


def in_mirrored_folders(candidates: Iterable[str], images: Collection[str]) -> dict[str, Companion]:
    """As masks/x.png is for images/x.jpg, or for x.jpg."""
    roles = {place: role_in(place) for place in set(map(dirname, images))}
    places_of = defaultdict(list)
    for name in images if any(roles.values()) else ():
        if not roles[dirname(name)]:
            places_of[basename(stem_of(name))].append(dirname(name))
    found = {}
    for name in candidates if places_of else ():
        place, stem = dirname(name), stem_of(name)
        if roles[place] and (others := places_of.get(basename(stem))):
            way = min((relpath(place, other or ".") for other in others[:20]), key=len)
            found[name] = Companion(roles[place], f"{way}/{{stem}}{name[len(stem) :]}")
    return found


def role_in(place: str) -> str:
    """kohya's `10_face mask` is named for what it shows."""
    names = (name for name in place.split("/") if not re.match(r"\d+_", name))
    match = _ROLE_IN_NAME.search("/".join(names))
    return match[1].lower() if match else ""
