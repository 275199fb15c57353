"""What a file is likely to be, by its name."""

import re
from collections.abc import Collection
from posixpath import basename

from datamodules.imaging.formats import SUFFIXES
from datamodules.sources.account import Account

CAPTION_SUFFIXES = (".txt", ".caption")
MANIFEST_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
SHARD_SUFFIXES = (".tar", ".parquet", ".arrow")

_HARMLESS = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog|notice)([-_ .].*)?"
    r"|thumbs\.db|desktop\.ini|(md5|sha\d+)sums?(\.txt)?|.*\.(md5|sha\d+|idx|lock)"
    r"|.*\.npz"  # kohya's latents
    r"|\d+_stats\.json|\d{5,}\.parquet"  # img2dataset's, where they are not the data
    r"|dataset_infos?\.json|dataset_dict\.json|state\.json|cache-\w+\.arrow"  # of `datasets`
)


def suffix_of(name: str) -> str:
    """With its dot, in lower case."""
    return name[len(stem_of(name)) :].lower()


def stem_of(name: str) -> str:
    """With any folders. It is several times faster than os.path.splitext."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and "/" not in suffix else name


def sidecar_stems(images: Collection[str]) -> set[str]:
    """The stems of the files that could go with these images: x.jpg has x.txt or x.jpg.txt."""
    return {*images, *map(stem_of, images)}


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def is_harmless(name: str) -> bool:
    """Whether it is known to hold neither images nor captions."""
    return not is_image(name) and bool(_HARMLESS.fullmatch(basename(name).lower()))


def leave_out_unread(name: str, account: Account) -> None:
    """Counts a file that is no image, and that no reader took."""
    if is_harmless(name):
        return
    if name.endswith("/"):
        reason, remedy = "folders that cannot be listed", "Mend their permissions."
    elif suffix_of(name) in (".toml", ".yaml", ".yml", ".py", ".sh", ".ipynb", ".md", ".log"):
        reason, remedy = "configs, scripts or notes", ""
    elif is_shard(name) or suffix_of(name) in (*MANIFEST_SUFFIXES, *CAPTION_SUFFIXES):
        reason = "text files, tables or shards that are not read"
        remedy = "If one is a manifest or a shard, name it, or take several with a glob."
    else:
        reason, remedy = "files of other kinds", "If they are images, convert them to PNG or JPEG."
    account.leave_out(reason, name, remedy=remedy)
