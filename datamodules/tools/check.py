"""Surveys a dataset: every record of every split that is there, and any store's files."""

from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from datamodules.datasets.base import Dataset
from datamodules.datasets.crops import worst_crop
from datamodules.datasets.description import describe_left_out
from datamodules.datasets.images import ImageDataset
from datamodules.datasets.split import Split
from datamodules.errors import DataError
from datamodules.pack.recipe import changes
from datamodules.runtime.cores import core_count
from datamodules.runtime.workers import Workers
from datamodules.store.reader import DamagedStore, Store
from datamodules.store.shards import is_intact
from datamodules.store.split import StoredSplit
from datamodules.tools.duplicates import find_duplicates
from datamodules.tools.inspection import Inspector
from datamodules.tools.survey import Problem, SplitSurvey, Survey

_RECORDS_IN_A_TASK = 32


def check(dataset: Dataset, packed_from: Dataset | None = None) -> Survey:
    survey, workers = Survey(), dataset.options.num_workers
    try:
        survey.splits = {name: SplitSurvey(split) for name, split in dataset.named_splits.items()}
        _add_unused_splits(dataset, survey)
        survey.worst_pooled_crop = worst_crop(dataset, 1)
        sources = (own.split.source for own in survey.splits.values())
        stores = {source.store for source in sources if isinstance(source, StoredSplit)}
        for store in (member for own in stores for member in own.members):
            survey.problems += _inspect_store(store, packed_from)
        if not any(problem.kind == "checksum" for problem in survey.problems):
            for name in survey.splits:
                _inspect_split(survey, name, core_count() if workers is None else workers)
            find_duplicates(survey)
    except DamagedStore as error:
        survey.problems.append(Problem("error", "checksum", str(error)))
    return survey


def _add_unused_splits(dataset: Dataset, survey: Survey) -> None:
    """Adds the splits that lie beside the ones that the options ask for."""
    if not isinstance(dataset, ImageDataset):
        return
    for name in dataset.first_split.account.other_splits:
        try:
            split = dataset.unused_split(name)
        except DataError as error:
            message = f"The {name} split cannot be read. {error}"
            survey.problems.append(Problem("warning", "split not checked", message))
            continue
        if not any(_are_same(split, own.split) for own in survey.splits.values()):
            title = f"unused {name}" if name in survey.splits or name == "train" else name
            survey.splits[title] = SplitSurvey(split)


def _are_same(one: Split, other: Split) -> bool:
    return (one.source.name, one.source.digest) == (other.source.name, other.source.digest) and (
        np.array_equal(one.records.indices, other.records.indices)
    )


def _inspect_split(survey: Survey, name: str, workers: int) -> None:
    own = survey.splits[name]
    said = {problem.message for problem in survey.problems if problem.kind == "left out"}
    for reason, left_out in own.split.account.left_out.items():
        if left_out.remedy and (message := describe_left_out(reason, left_out)) not in said:
            survey.problems.append(Problem("warning", "left out", message, name))

    records, images, lengths = own.split.records.indices, [], []
    tasks = np.array_split(records, -(-len(records) // _RECORDS_IN_A_TASK))
    with tqdm(desc=f"Checking {name}", total=len(records), unit="record", delay=1) as progress:
        for inspected in Workers(Inspector(own.split), workers).map(tasks):
            progress.update(inspected.count)
            images.append(inspected.images)
            lengths.append(np.array(inspected.prompt_lengths, np.int32))
            survey.problems += [
                Problem(severity, kind, message, name, record, own.file(record, slot), slot)
                for record, slot, severity, kind, message in inspected.findings
            ]
    own.images, own.prompt_lengths = np.concatenate(images), np.concatenate(lengths)


def _inspect_store(store: Store, source: Dataset | None) -> Iterator[Problem]:
    for name in tqdm(store.info.shards, "Verifying", unit="shard", delay=1):
        if not is_intact(path := store.root / name):
            yield Problem("error", "checksum", str(DamagedStore.at(path)))
    try:
        for text, is_stale in changes(store, source):
            if is_stale:
                yield Problem("error", "stale", f"{text} Run the same `t2i pack` command again.")
            else:
                yield Problem("warning", "left out", f"Left out of the store. {text}")
    except DataError as error:
        message = f"{store.root} could not be compared with its source. {error}"
        yield Problem("warning", "source not compared", message)
