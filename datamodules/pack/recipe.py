"""How a store was made, kept in it so that `t2i check` can tell what has gone stale."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

import datamodules
from datamodules.errors import DataError
from datamodules.load.workers import core_count
from datamodules.pack.contents import EXTRAS, Contents
from datamodules.pack.encoders import Encoders, Settings
from datamodules.pack.survey import survey, survey_tasks
from datamodules.store.reader import Store, StoredSplit

# A store is data, so it may name only these, and never a class path.
_SOURCES = (
    "ImageTextDataModule",
    "DPOPairDataModule",
    "MSCOCOFeatureDataModule",
    "JDBFeatureDataModule",
)


def recipe_of(data: Any, settings: Settings, root: Path) -> dict[str, Any] | None:
    """None if the DataModule holds objects, such as a data set, that JSON cannot."""
    recipe = {
        "source": type(data).__name__,
        "arguments": {field.name: getattr(data, field.name) for field in fields(data)},
        "settings": asdict(settings),
        "folder": os.path.relpath(Path.cwd(), root.resolve()),  # where relative paths start
    }
    try:
        return (
            json.loads(json.dumps(recipe, default=os.fspath))
            if recipe["source"] in _SOURCES
            else None
        )
    except TypeError:
        return None


def stale(store: Store) -> Iterator[str]:
    """How the store differs from what packing would give now. Raises if that cannot be told."""
    recipe = store.manifest.recipe
    if not recipe or recipe["source"] not in _SOURCES:
        raise DataError("It was packed from objects in a program, not from a config.")
    folder = store.root.resolve() / recipe["folder"]
    with contextlib.chdir(folder if folder.is_dir() else "."):
        data = getattr(datamodules, recipe["source"])(**recipe["arguments"])
        encoders = Encoders(Settings(**recipe["settings"]), torch.device("cpu"))
        contents = Contents(data, encoders)
    for name, now in encoders.record.items():
        if now["digest"] != store.manifest.encoders[name]["digest"]:
            yield f"The weights of the {name} {now['name']} have changed."
    stored = {name: StoredSplit(store, name).content_hashes() for name in store.manifest.splits}
    for rows in survey(contents, survey_tasks(contents), core_count(), quiet=False):
        for row in (row for row in rows if row["split"] != EXTRAS):
            then = stored.get(row["split"], {}).pop(row["index"], None)
            if then != row.get("hash"):
                where = contents.splits[row["split"]].source.describe(row["index"])
                yield f"{where}: {'has changed since it was packed' if then else 'is not in the store'}."
    for name, gone in stored.items():
        if gone:
            yield f"{len(gone)} of the store's {name} records are no longer in the source."
