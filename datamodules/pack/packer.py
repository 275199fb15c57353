"""A pack from start to finish."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from tqdm import tqdm

from datamodules.datasets.base import Dataset
from datamodules.datasets.dealing import MAX_CROP
from datamodules.datasets.description import log_splits
from datamodules.errors import DataError
from datamodules.io.storage import DataPath
from datamodules.io.versions import readable
from datamodules.pack.database import PackDatabase, Place
from datamodules.pack.encode import ShardMaker
from datamodules.pack.encoders import Settings
from datamodules.pack.hashing import hash_records, hashing_tasks, stored_items
from datamodules.pack.indexes import Indexer
from datamodules.pack.items import DatasetItems, Item
from datamodules.pack.jobs import Job, announced, make_jobs
from datamodules.pack.rank_group import RankGroup
from datamodules.pack.recipe import recipe_of
from datamodules.runtime import ranks
from datamodules.runtime.bad_records import allowance, too_many_bad
from datamodules.store.info import NewerStore, StoreInfo
from datamodules.store.writer import StoreWriter

log = logging.getLogger(__name__)

_NOT_STORED: dict[str, object] = {"max_crop": MAX_CROP, "null_reference_ratio": 0.0}
_NOT_STORED |= dict.fromkeys(("repeats", "balance", "group_size"))


def pack(
    dataset: Dataset,
    out: str | Path,
    settings: Settings,
    device: torch.device,
    *,
    source_name: str | None = None,
    config: Path | None = None,
    shard_size: int | None = None,
    prune: bool = False,
    quiet: bool = False,
) -> None:
    """Brings the store at `out` up to date. Every rank of the process group calls it.

    `source_name` is the DataModule's class, and `config` its file. The store keeps both.
    """
    root = dataset.path(out)
    earlier = _earlier_store(root)
    _keep_part(root, earlier, dataset)
    as_before = bool(earlier and earlier.recipe.get("settings", {}).get("float32_weights", True))
    settings = replace(settings, float32_weights=as_before)
    writer = StoreWriter(root)
    group = RankGroup(writer.scratch)
    quiet = quiet or group.rank > 0
    try:
        with group.together(), ExitStack() as held:
            recipe = recipe_of(source_name, dataset.options, settings, root, config)
            cores = ranks.agree(dataset)
            if not quiet:
                log_splits(dataset)
            items, database = DatasetItems(dataset, settings, device), None
            if group.rank == 0:
                held.enter_context(writer.claim())
                _keep_encoders(root, items)
                database = held.enter_context(PackDatabase.open(writer.scratch / "database"))
            group.meet("claimed")
            _fill(_shard_maker(items, writer, cores), group, database, shard_size, quiet)
            group.meet("filled", wait=group.rank == 0)  # it must outlive the others' meetings
            if database:
                writer.commit(info := Indexer(items, database, writer).write(recipe))
                unused = writer.unused_bytes(info, prune)
            if not quiet:
                log.info(f"{root} is complete: {readable(sum(info.bytes.values()))}.")
            if not quiet and unused:
                fate = "were deleted" if prune else "are kept. Once no job reads them, add --prune"
                log.info(f"{readable(unused)} of earlier packs are no longer used, and {fate}.")
    except OSError as error:
        raise DataError(
            f"Cannot write to {root}: {error.strerror or error}. Make room, and run the same "
            "command again: finished shards, and any earlier store there, are kept."
        ) from error


def _earlier_store(root: DataPath) -> StoreInfo | None:
    try:
        return StoreInfo.read(root)
    except NewerStore:
        raise
    except DataError:  # none, or unfinished or damaged, which this pack mends
        return None


def _keep_part(root: DataPath, earlier: StoreInfo | None, dataset: Dataset) -> None:
    """The jobs of an array that are all given one --out must not replace each other's work."""
    if earlier and tuple(earlier.part or ()) != (dataset.part or ()):
        held = "part {}/{}".format(*earlier.part) if earlier.part else "a whole pack"
        raise DataError(f"{root} holds {held}. Give each part, and the whole, an --out of its own.")


def _keep_encoders(root: DataPath, items: DatasetItems) -> None:
    """A forgotten flag must not throw away hours of encoding."""
    if (earlier := _earlier_store(root)) is None:
        return
    settings = earlier.recipe.get("settings", {})
    for kind in earlier.encoders.keys() - items.described.keys():
        flag = next((name for name in (kind, "pipeline", "encoder") if settings.get(name)), kind)
        raise DataError(
            f"{root} was packed with --{flag.replace('_', '-')} {settings.get(flag)}, and would "
            "lack all that it gave. Name it again, or give --out a new folder."
        )


def _shard_maker(items: DatasetItems, writer: StoreWriter, cores: int) -> ShardMaker:
    options = items.dataset.options
    threads = min(cores, 8) if options.num_workers is None else options.num_workers
    threads = max(threads, 16) if items.first.source.is_remote else threads
    return ShardMaker(items, writer, options.batch_size, threads)


def _fill(
    maker: ShardMaker,
    group: RankGroup,
    database: PackDatabase | None,
    shard_size: int | None,
    quiet: bool,
) -> None:
    """Makes sure that every item is in a shard. Only the first rank has the database."""
    items, writer, augmentation = maker.items, maker.writer, maker.items.first.augmentation
    if augmentation.random_crop and not quiet:
        log.warning('A store holds one crop of each image, so crop="random" is packed centred.')
    if (ratio := augmentation.null_text_ratio) and not quiet:
        log.info(f"null_text_ratio={ratio} is not stored: set it for the store too.")
    if augmentation.image_transform and not quiet:
        log.warning("A store holds one result of image_transform: that with training=False.")
    if augmentation.prompt_transform and not items.settings.caption_variants and not quiet:
        log.warning(
            "The captions are stored as prompt_transform gives them with training=False. For "
            "augmented ones, add --caption-variants N."
        )
    for name, default in _NOT_STORED.items():
        if items.dataset.options.option_values().get(name, default) != default and not quiet:
            log.info(f"{name} is not stored: set it for the store too.")
    group.post("stored", stored_items(writer, group.share(writer.files("shards")), quiet))
    tasks = group.share(hashing_tasks(items))
    group.post("hashed", hash_records(items, tasks, maker.threads, quiet))

    jobs: Iterator[Job] = iter(())
    if database:
        database.add_places(group.read("stored"))
        database.add_records(group.read("hashed"), items)
        jobs = announced(make_jobs(maker, database, shard_size), database, writer, quiet)
    group.post("jobs", jobs)

    group.post("made", _encode(maker, group, quiet))
    if database:
        database.add_places(group.read("made"))


def _encode(maker: ShardMaker, group: RankGroup, quiet: bool) -> Iterator[Place]:
    def jobs() -> Iterator[Job]:
        return map(Job._make, islice(group.read("jobs"), group.rank, None, group.size))

    splits, problems = maker.items.splits.values(), []
    # An item can be one of several in a record, so this only ends a hopeless run early.
    hopeless = 64 + 16 * sum(map(allowance, splits))
    total = sum(len(job.items) for job in jobs())
    with tqdm(desc="Encoding", total=total, unit="item", disable=quiet or not total) as progress:
        for job in jobs():
            places = maker.run(list(map(Item._make, job.items)), job.is_image, progress.update)
            problems += [place.problem for place in places if place.problem]
            if len(problems) > hopeless:
                raise too_many_bad(maker.items.first, len(problems), problems)
            yield from places
