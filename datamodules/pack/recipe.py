"""How a store was made, kept in it so that `t2i check` can tell what has gone stale."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import datamodules
from datamodules.config_files import data_section
from datamodules.errors import DataError, gist
from datamodules.load.cores import core_count
from datamodules.pack.contents import EXTRAS
from datamodules.pack.encoders import Encoders, Settings
from datamodules.pack.kinds import contents_of
from datamodules.pack.survey import survey, survey_tasks
from datamodules.store.reader import Store, StoredSplit

# A store is data, so it may name only these, and never a class path.
_SOURCES = (
    "ImageTextDataModule",
    "DPOPairDataModule",
    "MSCOCOFeatureDataModule",
    "JDBFeatureDataModule",
)


def recipe_of(data: Any, settings: Settings, root: Path, config: Path | None) -> dict[str, Any]:
    recipe = {
        "settings": asdict(settings),
        "folder": os.path.relpath(Path.cwd(), root.resolve()),  # where relative paths start
    }
    source = {
        "name": type(data).__name__,
        "arguments": {name: getattr(data, name) for name in data._option_fields},
        "config": config and {"path": config, "arguments": _arguments_in(config)},
    }
    with contextlib.suppress(TypeError):  # an object, such as a data set, that JSON cannot hold
        recipe["source"] = json.loads(json.dumps(source, default=os.fspath))
    return recipe


def stale(store: Store, data: Any = None) -> Iterator[str]:
    """How the store differs from a pack of `data` now; by default, of the source that it names."""
    manifest, recipe = store.manifest, store.manifest.recipe
    try:
        folder = store.root.resolve() / recipe["folder"]
        with contextlib.chdir(folder if folder.is_dir() else "."):
            encoders = Encoders(Settings(**recipe["settings"]), torch.device("cpu"))
            contents = contents_of(data or _source(recipe.get("source")), encoders)
            extras = contents.survey(EXTRAS, 0)["texts"]
    except (KeyError, TypeError) as error:
        raise DataError(f"Its recipe is damaged ({gist(error)}).") from error
    for name, now in encoders.record.items():
        if now["digest"] != manifest.encoders[name]["digest"]:
            yield f"The weights of the {name} {now['name']} have changed."
    scaling = "the latent scale and shift"
    before = manifest.preprocessing | {scaling: [manifest.latent_scale, manifest.latent_shift]}
    settings = contents.preprocessing | {scaling: contents.latent_scaling}
    for name, value in json.loads(json.dumps(settings)).items():
        if value != (then := before[name]):
            yield f"It was packed with other settings: {name} was {then}, and is now {value}."
    ids = [n for n in (manifest.empty_prompt, *manifest.preview_prompts) if n is not None]
    if extras != list(map(store.text_key, ids)):
        yield "The empty prompt or the preview prompts have changed."
    stored = {name: StoredSplit(store, name).content_hashes() for name in manifest.splits}
    for row in survey(contents, survey_tasks(contents), core_count(), quiet=False):
        if row["split"] != EXTRAS:
            then = stored.get(row["split"], {}).pop(row["index"], None)
            if then != row.get("hash"):
                where = contents.splits[row["split"]].source.describe(row["index"])
                change = "it or its caption has changed" if then else "it is not in the store"
                yield f"{where}: {change}."
    for name, gone in stored.items():
        if gone:
            yield f"{len(gone)} of the store's {name} records are no longer in the source."


def _source(source: dict[str, Any] | None) -> Any:
    """The DataModule that was packed, with any edits made to its config file since."""
    if not source or source["name"] not in _SOURCES:
        raise DataError("It does not say how to open it. Name it: t2i check STORE --data CONFIG.")
    name, arguments, config = source["name"], dict(source["arguments"]), source["config"] or {}
    if config and (now := _arguments_in(Path(config["path"]))):
        then: dict[str, Any] = config["arguments"]
        for removed in then.keys() - now.keys():
            arguments.pop(removed, None)
        arguments |= {key: value for key, value in now.items() if then.get(key) != value}
    return getattr(datamodules, name)(**arguments)


def _arguments_in(config: Path) -> dict[str, Any]:
    try:
        return dict(data_section(config)["init_args"]) if config.is_file() else {}
    except (DataError, KeyError, TypeError, ValueError):
        return {}
