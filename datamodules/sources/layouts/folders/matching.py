"""Finds each image's caption among names that do not lie beside it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from datamodules.errors import DataError
from datamodules.sources.discovery.companions import are_named_as_a_pair
from datamodules.sources.discovery.file_kinds import is_image, stem_of

_DEEPEST = 8


def match_by_ending(images: Mapping[str, str], keys: Iterable[str], where: str) -> dict[str, str]:
    """{image: the key that shares most of its path's end}. `images` gives each one's full path.

    A key may lack the image's suffix. A relative key must be an ending of the path; an absolute
    one may be from another machine.
    """
    matched: dict[str, str] = {}
    parts = {key: key.replace("\\", "/").removeprefix("./").split("/") for key in keys}
    for depth in range(_DEEPEST, 0, -1):
        by_ending = defaultdict(list)
        for key, own in parts.items():
            is_absolute = own[0] == "" or own[0].endswith(":")
            if min(len(own), _DEEPEST) == depth or (is_absolute and len(own) > depth):
                by_ending["/".join(own[-depth:])].append(key)
        users: dict[str, str] = {}
        for image in sorted(images.keys() - matched.keys()) if by_ending else ():
            ending = "/".join(images[image].split("/")[-depth:])
            if found := by_ending.get(ending) or by_ending.get(stem_of(ending)):
                rival = users.setdefault(found[0], image)
                if len(found) > 1 or not _may_share_a_caption(rival, image):
                    raise DataError(
                        f"{where}: {' and '.join(found[:2])} could be for "
                        f"{' or '.join(dict.fromkeys([rival, image]))}. Give each caption its "
                        "image's whole path, or put a caption file beside each image."
                    )
                matched[image] = found[0]
        parts = {key: own for key, own in parts.items() if key not in users}
    return matched


def _may_share_a_caption(one: str, other: str) -> bool:
    """Two formats of an image may, and a target with its condition, of which discovery warns."""
    folders = one.rpartition("/")[0], other.rpartition("/")[0]
    is_mirrored = bare_name(one) == bare_name(other) and are_named_as_a_pair(*folders)
    return stem_of(one) == stem_of(other) or is_mirrored


def bare_name(key: str) -> str:
    """Without folders, and without an image's suffix."""
    name = key.replace("\\", "/").rpartition("/")[2]
    return stem_of(name) if is_image(name) else name
