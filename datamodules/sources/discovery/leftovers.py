"""Accounts for the files below a named folder that are in no record."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from posixpath import basename, dirname, relpath

from datamodules.errors import DataError
from datamodules.imaging.formats import INSTALL_DECODERS, undecodable_suffixes
from datamodules.sources.account import NAMES, Account
from datamodules.sources.discovery.companions import (
    are_named_as_a_pair,
    in_role_folders,
    mirrored_folders,
    named_after_others,
    offer,
    only_count,
)
from datamodules.sources.discovery.file_kinds import (
    is_image,
    leave_out_unread,
    sidecar_stems,
    stem_of,
    suffix_of,
)
from datamodules.sources.discovery.folder_search import Found
from datamodules.sources.discovery.split_names import (
    UNMARKED,
    is_only_a_split,
    reason_for_split,
    split_of_folder,
)
from datamodules.sources.index.mapped import IndexedFile
from datamodules.sources.reading import Folder, ReadOptions


def account_for_leftovers(
    found: Found, indexes: Sequence[IndexedFile], split: str, account: Account
) -> None:
    """`indexes` are those of its items that hold records."""
    top = f"{str(found.top).rstrip('/')}/"
    unused = dict(_images_and_reasons(found, indexes, split, account))
    if unused:
        listed = {name.removeprefix(top) for indexed in indexes for name in indexed.image_files()}
        unused = {name: why for name, why in unused.items() if name not in listed}
    if unused:
        files = [name for indexed in indexes for name in indexed.target_files()]
        unused |= _companions(list(unused), list(dict.fromkeys(files)), top, split)
    for name, (reason, remedy) in unused.items():
        account.leave_out(reason, name, remedy=remedy, count=bool(reason))

    stems = sidecar_stems(list(filter(is_image, found.rest)))
    for name in dict.fromkeys(name for name in found.rest if not is_image(name)):
        if stem_of(name) in stems:
            reason = "files beside images, since the manifest has the captions"
            account.leave_out(reason, name, remedy='To read those instead, pass layout="sidecars".')
        else:
            leave_out_unread(name, account)


def refuse_mirrored_targets(
    indexes: Sequence[IndexedFile], options: ReadOptions, account: Account
) -> None:
    """For folders of captioned images that were found together. One may hold the conditions."""
    captions = {
        name: (indexed, caption)
        for indexed in indexes
        if not indexed.info.classes
        for name, caption in zip(indexed.target_files(), indexed.first_captions(), strict=True)
    }
    by_stem = {stem_of(name): entry for name, entry in captions.items()}
    for one, other, stems in mirrored_folders(captions):
        entries = [(by_stem[f"{one}/{stem}"], by_stem[f"{other}/{stem}"]) for stem in stems]
        agreed = [first[1] for first, second in entries if first[1] == second[1]]
        say_the_same = len(set(agreed)) > 1 and len(agreed) >= 0.9 * len(stems)
        if say_the_same or are_named_as_a_pair(one, other):
            file = entries[0][0][0].info.captions_file
            ways = (
                _as_target(*order, file, options.split) for order in ((other, one), (one, other))
            )
            raise DataError(
                f"{one} and {other} hold images of the same names, as targets and their conditions "
                f"do. {' '.join(ways)} For an edit, give that pattern to references. To train on "
                f'both alike, pass layout="kohya".'
            )
        if not only_count(stems):
            account.note(
                f"Some folders hold images of the same names, with other captions: {NAMES}. All "
                "are trained on. If one holds conditions, name only the other.",
                f"{one} and {other}",
            )


def _as_target(target: str, condition: str, captions_file: str, split: str) -> str:
    data = f'"{captions_file}", image_root="{target}"' if captions_file else f'"{target}"'
    pattern = f'{{"pattern": "{relpath(condition, target)}/{{stem}}.*"}}'
    return (
        f'If {basename(target)} holds the targets, pass {split}={data}, extra_images={{"source": '
        f"{pattern}}}."
    )


def _images_and_reasons(
    found: Found, indexes: Sequence[IndexedFile], split: str, account: Account
) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each image, with (the reason, the remedy) that hold if it turns out to be in no record."""
    yield from ((name, reason_for_split(UNMARKED)) for name in found.outside)

    why = ("images that are in no record", "To train on them, add them to the manifest.")
    if account.other_splits or any(indexed.info.account.other_splits for indexed in indexes):
        why = ("images that are in no record of this split", "")
    images = list(filter(is_image, found.rest))
    marks = {folder: _plain_split_above(folder) for folder in set(map(dirname, images))}
    for name in images:
        mark = marks[dirname(name)]
        yield name, reason_for_split(mark) if mark and mark != split else why

    reasons = {indexed.name: indexed.info.why_unused for indexed in indexes}
    for folder in (item for item in found.items if isinstance(item, Folder)):
        reason, remedy = reasons.get(str(folder.root), why)
        for name in (name for name in folder.files if is_image(name) and name[:3] != "../"):
            is_undecodable = suffix_of(name) in undecodable_suffixes()
            why_unused = (
                ("with no decoder", INSTALL_DECODERS) if is_undecodable else (reason, remedy)
            )
            yield folder.place + name, why_unused


def _companions(
    unused: list[str], files: list[str], top: str, split: str
) -> dict[str, tuple[str, str]]:
    targets = [name.removeprefix(top) for name in files]
    unused = [n for n in unused if _plain_split_above(dirname(n)) in (UNMARKED, split)]
    roles = in_role_folders(unused, targets) | named_after_others(unused, targets)
    places, others = set(map(dirname, targets)), [name for name in unused if name not in roles]
    mirrors = {
        other
        for one, other, stems in mirrored_folders(targets + others)
        if one in places
        and other not in places
        and (len(stems) > 2 or are_named_as_a_pair(one, other))
    }
    roles |= {name: "other" for name in others if dirname(name) in mirrors}
    by_role = defaultdict(list)
    for name, role in roles.items():
        by_role[role].append(top + name)
    offers = {role: offer(role, names, files) for role, names in by_role.items()}
    return {
        name: (f"{role} images that go with others", offers[role]) for name, role in roles.items()
    }


def _plain_split_above(folder: str) -> str:
    return next((split_of_folder(part) for part in folder.split("/") if is_only_a_split(part)), "")
