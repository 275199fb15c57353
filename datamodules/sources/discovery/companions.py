"""Images that go with others, such as masks and depth maps, and are no records themselves."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from posixpath import basename, dirname, relpath

from datamodules.sources.discovery.file_kinds import sidecar_stems, stem_of
from datamodules.sources.paths import images_like
from datamodules.sources.wanted import ExtraImage

_ROLES = (
    "mask|masklabel|matte|alpha|depth|depthmap|canny|edge|lineart|scribble|pose|openpose|seg"
    "|segmentation|normalmap|control|cond|condition|conditioning|condlabel|hint|thumb|thumbnail"
)
_ROLE_AT_END = re.compile(rf"(.+?)([-_. ]+({_ROLES}))", re.IGNORECASE)
_ROLE_IN_NAME = re.compile(rf"(?<![a-z])({_ROLES})s?(?![a-z])", re.IGNORECASE)


_ONE_OF_A_PAIR = re.compile(
    r"(?<![a-z])(source|src|target|tgt|input|output|before|after|original|edited|lr|hr|lq|hq|gt"
    r"|label|annotation|ref|reference|win|winner|lose|loser|chosen|rejected|image|img)s?(?![a-z])"
)
_MASKS = ("mask", "masklabel", "matte", "alpha")


def named_after_others(candidates: Iterable[str], images: Collection[str]) -> dict[str, str]:
    """The role of each candidate that is named as x-masklabel.png is beside x.jpg."""
    stems = sidecar_stems(images)
    matches = ((name, _ROLE_AT_END.fullmatch(stem_of(name))) for name in candidates)
    return {name: match[3].lower() for name, match in matches if match and match[1] in stems}


def in_role_folders(candidates: Iterable[str], images: Collection[str]) -> dict[str, str]:
    """The role of each candidate that lies as masks/x.png does for images/x.jpg, or for x.jpg."""
    candidates = list(candidates)
    roles = {place: role_in(place) for place in set(map(dirname, [*images, *candidates]))}
    if not any(roles.values()):
        return {}
    stems = {_bare_stem(name) for name in images if not roles[dirname(name)]}
    found = (name for name in candidates if roles[dirname(name)] and _bare_stem(name) in stems)
    return {name: roles[dirname(name)] for name in found}


def role_in(place: str) -> str:
    """kohya's `10_face mask` is named for what it shows."""
    names = (name for name in place.split("/") if not re.match(r"\d+_", name))
    match = _ROLE_IN_NAME.search("/".join(names))
    return match[1].lower() if match else ""


def mirrored_folders(images: Iterable[str]) -> Iterator[tuple[str, str, set[str]]]:
    """(a folder, another with nearly all the same names in it, those names without suffixes)."""
    stems_in = defaultdict(set)
    for name in images:
        stems_in[dirname(name)].add(_bare_stem(name))
    first_with: dict[str, str] = {}
    for place, stems in stems_in.items():
        for other in sorted({first_with.setdefault(stem, place) for stem in stems} - {place}):
            common = stems & stems_in[other]
            if len(common) >= 0.9 * min(len(stems), len(stems_in[other])):
                yield other, place, common


def are_named_as_a_pair(one: str, other: str) -> bool:
    """Whether two folders are named like before/ and after/, or train_A/ and train_B/."""
    differing = sorted(set(one.split("/")) ^ set(other.split("/")))
    words = " ".join(differing).lower()
    are_a_and_b = [name[-1:] for name in differing] == ["A", "B"] and len(
        {n[:-1] for n in differing}
    ) == 1
    return bool(role_in(words) or _ONE_OF_A_PAIR.search(words) or are_a_and_b)


def only_count(stems: Collection[str]) -> bool:
    """Whether the names merely count, like a, b, c or img_0, img_1. Too few tell nothing."""
    if len(stems) < 3 or all(len(stem) == 1 for stem in stems):
        return True
    numbers = [int(match[0][-18:]) for stem in stems if (match := re.search(r"\d+$", stem))]
    return len(numbers) == len(stems) and max(numbers) <= 2 * len(stems)


def offer(role: str, companions: Collection[str], targets: Sequence[str]) -> str:
    """How to load them. A pattern is offered only if it leads each target to one of its own."""
    names, first = sorted(companions), targets[0]
    stem, offers = _bare_stem(first), []
    for name in [name for name in names if basename(name).startswith(stem)][:20]:
        way, rest = relpath(dirname(name), dirname(first)), _bare_stem(name).removeprefix(stem)
        start = "{stem}" if way == "." else f"{way}/{{stem}}"
        endings = [rest + name[len(stem_of(name)) :], f"{rest}.*"]
        if rest.startswith(suffix := first[len(stem_of(first)) :]):
            endings.insert(0, "{suffix}" + endings[0].removeprefix(suffix))
        offers += [start + end for end in endings if _leads_all(start + end, targets, names)][:1]
    if not offers:
        return "No one pattern leads each record to its own. To load them, list them in a manifest."
    name, kind = ("mask", ', "kind": "mask"') if role in _MASKS else (role, "")
    options = (f'extra_images={{"{name}": {{"pattern": "{own}"{kind}}}}}' for own in offers)
    as_references = ", or ".join(f'references="{pattern}"' for pattern in offers)
    otherwise = f" If an edit starts from them, pass {as_references}." * (role not in _MASKS)
    return f"To load them, pass {', or '.join(options)}.{otherwise}"


def _leads_all(pattern: str, targets: Sequence[str], names: Sequence[str]) -> bool:
    extra, reached = ExtraImage("", pattern=pattern), set()
    for target in targets:
        found = images_like(extra.beside(target), names)
        if len(found) != 1 or found[0] in reached:
            return False
        reached.add(found[0])
    return True


def _bare_stem(name: str) -> str:
    return basename(stem_of(name))
