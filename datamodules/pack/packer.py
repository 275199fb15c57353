"""A pack from start to finish."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch
from tqdm import tqdm

from datamodules.errors import DataError
from datamodules.modules.budget import allowance, over_budget
from datamodules.pack.contents import Contents
from datamodules.pack.encode import Job, ShardMaker, make_jobs
from datamodules.pack.encoders import Encoders, Settings
from datamodules.pack.indexes import write_indexes
from datamodules.pack.kinds import contents_of
from datamodules.pack.recipe import recipe_of
from datamodules.pack.survey import PLACES, RECORDS, distinct_items, stock, survey, survey_tasks
from datamodules.pack.team import Team
from datamodules.store.manifest import Manifest, NewerStore
from datamodules.store.writer import StoreWriter

log = logging.getLogger(__name__)


def pack(
    data: Any,
    root: Path,
    settings: Settings,
    device: torch.device,
    *,
    config: Path | None = None,
    shard_size: int | None = None,
    quiet: bool = False,
) -> None:
    """Brings the store at `root` up to date. Every rank of the process group calls it."""
    writer = StoreWriter(root)
    team = Team(writer.scratch)
    quiet = quiet or team.rank > 0
    try:
        with team.together():
            recipe = recipe_of(data, settings, root, config)
            data.setup("predict")
            contents = contents_of(data, Encoders(settings, device))
            with writer.claim() if team.rank == 0 else nullcontext():
                _keep_encoders(root, contents)
                team.meet("claimed")
                records, places = _fill(contents, writer, team, shard_size, quiet)
                team.meet("filled", wait=team.rank == 0)  # the others have read the scratch files
                if team.rank == 0:
                    manifest = write_indexes(contents, records, places, writer, recipe)
                    writer.commit(manifest)
                if not quiet:
                    log.info(f"{root} is complete: {_size(sum(manifest.bytes.values()))}.")
    except OSError as error:
        raise DataError(
            f"Cannot write to {root}: {error.strerror or error}. Make room, and run the same "
            "command again: finished shards, and any earlier store there, are kept."
        ) from error


def _keep_encoders(root: Path, contents: Contents) -> None:
    """A forgotten flag must not throw away hours of encoding."""
    try:
        earlier = Manifest.read(root).encoders
    except NewerStore:
        raise
    except DataError:  # unfinished or damaged, which this pack mends
        return
    for name in earlier.keys() - contents.encoders.record.keys():
        raise DataError(
            f"{root} was packed with --{name.replace('_', '-')} {earlier[name]['name']}, and all "
            "that it gave would be deleted. Name it again, or give --out a new folder."
        )


def _fill(
    contents: Contents, writer: StoreWriter, team: Team, shard_size: int | None, quiet: bool
) -> tuple[pa.Table, pa.Table]:
    """Makes sure that every item is in a shard. Gives the survey, and the items' places."""
    data = contents.data
    threads = min(data._cores, 8) if data.num_workers is None else data.num_workers
    held = team.gather("stock", PLACES, stock(writer, team.share(writer.files("shards")), quiet))
    tasks = team.share(survey_tasks(contents))
    records = team.gather("survey", RECORDS, survey(contents, tasks, threads, quiet))

    needed = [distinct_items(records, column) for column in ("images", "texts")]
    have = held["key"].combine_chunks()
    images, texts = (items.filter(pc.invert(pc.is_in(items["key"], have))) for items in needed)
    jobs = make_jobs(contents, images, texts, shard_size)
    size, free = sum(job.bytes for job in jobs), shutil.disk_usage(writer.root).free
    if not quiet:
        log.info(
            f"To encode: {len(images)} of {len(needed[0])} images and {len(texts)} of "
            f"{len(needed[1])} prompts. That takes about {_size(size)} of disk; "
            f"{_size(free)} is free."
        )
        if size > free:
            raise DataError(
                f"{writer.root} has too little room. Make some, or use --dtype float16."
            )
        if getattr(data, "crop", None) == "random":
            log.warning('A store holds one crop of each image, so crop="random" is packed centred.')

    maker = ShardMaker(contents, writer, data.batch_size, threads)
    made = team.gather("made", PLACES, _run(maker, jobs[team.rank :: team.size], quiet))
    return records, pa.concat_tables([held, made])


def _run(maker: ShardMaker, jobs: list[Job], quiet: bool) -> Iterator[list[dict]]:
    splits, problems = maker.contents.splits.values(), []
    # An item can be one of several in a record, so this only ends a hopeless run early.
    hopeless = 64 + 16 * sum(map(allowance, splits))
    total = sum(len(job.items) for job in jobs)
    with tqdm(desc="Encoding", total=total, unit="item", disable=quiet or not total) as progress:
        for job in jobs:
            places = maker.run(job, progress)
            problems += [place["problem"] for place in places if "problem" in place]
            if len(problems) > hopeless:
                raise over_budget(maker.contents.first, len(problems), problems)
            yield places


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
