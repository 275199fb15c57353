"""A pack from start to finish."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from datamodules.errors import DataError
from datamodules.modules.budget import allowance, over_budget
from datamodules.pack.contents import Contents
from datamodules.pack.encode import ShardMaker
from datamodules.pack.encoders import Encoders, Settings
from datamodules.pack.indexes import Indexer
from datamodules.pack.jobs import Job, announced, make_jobs, readable
from datamodules.pack.kinds import contents_of
from datamodules.pack.ledger import Ledger, Place
from datamodules.pack.recipe import recipe_of
from datamodules.pack.survey import stock, survey, survey_tasks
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
        with team.together(), ExitStack() as held:
            recipe = recipe_of(data, settings, root, config)
            data.setup("predict")
            contents, ledger = contents_of(data, Encoders(settings, device)), None
            if team.rank == 0:
                held.enter_context(writer.claim())
                _keep_encoders(root, contents)
                ledger = held.enter_context(Ledger.open(writer.scratch / "ledger"))
            team.meet("claimed")
            _fill(contents, writer, team, ledger, shard_size, quiet)
            team.meet("filled", wait=team.rank == 0)  # it must outlive the others' meetings
            if ledger:
                writer.commit(manifest := Indexer(contents, ledger, writer).write(recipe))
            if not quiet:
                log.info(f"{root} is complete: {readable(sum(manifest.bytes.values()))}.")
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
    contents: Contents,
    writer: StoreWriter,
    team: Team,
    ledger: Ledger | None,
    shard_size: int | None,
    quiet: bool,
) -> None:
    """Makes sure that every item is in a shard. Only the first rank has the ledger."""
    data = contents.data
    threads = min(data._cores, 8) if data.num_workers is None else data.num_workers
    if getattr(data, "crop", None) == "random" and not quiet:
        log.warning('A store holds one crop of each image, so crop="random" is packed centred.')
    if data.null_text_ratio and not quiet:
        log.info(f"null_text_ratio={data.null_text_ratio} is not stored: set it for the store too.")
    team.post("stock", stock(writer, team.share(writer.files("shards")), quiet))
    team.post("survey", survey(contents, team.share(survey_tasks(contents)), threads, quiet))

    jobs: Iterator[Job] = iter(())
    if ledger:
        ledger.add_places(team.read("stock"))
        ledger.add_records(team.read("survey"), contents)
        jobs = announced(make_jobs(contents, ledger, shard_size), ledger, writer.root, quiet)
    team.post("jobs", jobs)

    team.post("made", _encode(ShardMaker(contents, writer, data.batch_size, threads), team, quiet))
    if ledger:
        ledger.add_places(team.read("made"))


def _encode(maker: ShardMaker, team: Team, quiet: bool) -> Iterator[Place]:
    def jobs() -> Iterator[Job]:
        return map(Job._make, islice(team.read("jobs"), team.rank, None, team.size))

    splits, problems = maker.contents.splits.values(), []
    # An item can be one of several in a record, so this only ends a hopeless run early.
    hopeless = 64 + 16 * sum(map(allowance, splits))
    total = sum(len(job.items) for job in jobs())
    with tqdm(desc="Encoding", total=total, unit="item", disable=quiet or not total) as progress:
        for job in jobs():
            places = maker.run(job, progress)
            problems += [place.problem for place in places if place.problem]
            if len(problems) > hopeless:
                raise over_budget(maker.contents.first, len(problems), problems)
            yield from places
