"""How a store was made, kept in it so that `t2i check` can tell what has gone stale."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from datamodules.datasets.base import Dataset, Options
from datamodules.datasets.features import JDBOptions, MSCOCOOptions
from datamodules.datasets.images import ImageOptions, PairOptions
from datamodules.datasets.parts import Part
from datamodules.datasets.released import ReleasedRules
from datamodules.datasets.split import Split
from datamodules.errors import BadRecord, DataError, gist
from datamodules.io.files.configs import data_section
from datamodules.io.storage import DataPath
from datamodules.io.urls import hide_in_options
from datamodules.pack.encoders import Settings
from datamodules.pack.hashing import hash_records, hashing_tasks
from datamodules.pack.items import EXTRAS, DatasetItems
from datamodules.runtime.cores import core_count
from datamodules.store.reader import Store

# A store is data, so it may name only these, and never a class path.
_SOURCES: dict[str, type[Options]] = {
    "ImageTextDataModule": ImageOptions,
    "DPOPairDataModule": PairOptions,
    "MSCOCOFeatureDataModule": MSCOCOOptions,
    "JDBFeatureDataModule": JDBOptions,
}


def recipe_of(
    name: str | None, options: Options, settings: Settings, root: DataPath, config: Path | None
) -> dict[str, Any]:
    """`name` is that of the DataModule's class."""
    recipe = {
        "settings": asdict(settings),
        # where relative paths start
        "folder": os.getcwd() if root.url else os.path.relpath(".", os.path.realpath(root.text)),
    }
    source = {
        "name": name,
        "arguments": options.option_values(),
        "config": config and {"path": config, "arguments": _arguments_in(config)},
    }
    with contextlib.suppress(TypeError):  # an object, such as a data set, that JSON cannot hold
        recipe["source"] = json.loads(json.dumps(hide_in_options(source), default=os.fspath))
    return recipe


class Change(NamedTuple):
    text: str
    is_stale: bool = True  # if not, packing again would not help


def changes(store: Store, dataset: Dataset | None = None) -> Iterator[Change]:
    """How the store differs from a pack of `dataset` now; by default, of its own source."""
    info, recipe = store.info, store.info.recipe
    if recipe.get("settings", {}).get("encoder"):  # a store is data, and a class is code
        raise DataError("It was packed with --encoder. Packing it again redoes what is stale.")
    try:
        folder = Path(str(store.root)).resolve() / recipe["folder"]
        with contextlib.chdir(folder if folder.is_dir() else "."):
            dataset = dataset or _source(recipe.get("source"))
            if info.version < 3:  # as it was held out, repeated and coloured then
                arguments = recipe.get("source", {}).get("arguments", {})
                rules = ReleasedRules(None, arguments.get("color_profile", "ignore"))
                dataset = dataset.options.open_dataset().follow([rules])
            if info.part:
                dataset = dataset.options.open_dataset()
                dataset.part = Part(*info.part)
            items = DatasetItems(dataset, Settings(**recipe["settings"]), torch.device("cpu"))
            extras = items.hash_record(EXTRAS, 0)["texts"]
    except (KeyError, TypeError) as error:
        raise DataError(f"Its recipe is damaged ({gist(error)}).") from error
    for name, now in items.described.items():
        if now["digest"] != info.encoders[name]["digest"]:
            yield Change(f"The weights of the {name} {now['name']} have changed.")
    scaling = "the latent scale and shift"
    before = info.preprocessing | {scaling: [info.latent_scale, info.latent_shift]}
    settings = items.preprocessing | {scaling: items.latent_scaling[:2]}
    for name, value in json.loads(json.dumps(settings)).items():
        if value != (then := before[name]):
            yield Change(
                f"It was packed with other settings: {name} was {then}, and is now {value}."
            )
    ids = [n for n in (info.empty_prompt, *info.preview_prompts) if n is not None]
    if extras != list(map(store.text_key, ids)):
        yield Change("The empty prompt or the preview prompts have changed.")
    stored = {name: _hashes_in(store, name) for name in info.splits}
    for row in hash_records(items, hashing_tasks(items), core_count(), quiet=False):
        if row["split"] != EXTRAS:
            then = stored.get(row["split"], {}).pop(row["index"], None)
            split = items.splits[row["split"]]
            if then is None and (cause := _why_left_out(row, split, recipe)):
                yield Change(cause, is_stale=False)
            elif then != row.get("hash"):
                where = split.source.describe(row["index"])
                change = "it or its caption has changed" if then else "it is not in the store"
                yield Change(f"{where}: {change}.")
    for name, gone in stored.items():
        if gone:
            yield Change(f"{len(gone)} of the store's {name} records are no longer in the source.")


def _hashes_in(store: Store, split: str) -> dict[int, str]:
    """Of its records, by their positions."""
    table = store.table(store.info.splits[split]["index"], ["index", "hash"])
    return dict(zip(table["index"].to_pylist(), table["hash"].to_pylist(), strict=True))


def _why_left_out(row: dict[str, Any], split: Split, recipe: dict[str, Any]) -> str | None:
    """For a record that is not in the store, what would keep it out again."""
    if cause := row.get("problem") or recipe.get("left_out", {}).get(row["hash"]):
        return str(cause)
    try:  # the first release did not note what it left out
        split.load(split.alone(row["index"]), 0, training=False, stand_ins=False)
    except BadRecord as error:
        return str(error)
    return None


def _source(source: dict[str, Any] | None) -> Dataset:
    """The dataset that was packed, with any edits made to its config file since."""
    if not source or source["name"] not in _SOURCES:
        raise DataError("It does not say how to open it. Name it: t2i check STORE --data CONFIG.")
    name, arguments, config = source["name"], dict(source["arguments"]), source["config"] or {}
    if config and (now := _arguments_in(Path(config["path"]))):
        then: dict[str, Any] = config["arguments"]
        for removed in then.keys() - now.keys():
            arguments.pop(removed, None)
        arguments |= {key: value for key, value in now.items() if then.get(key) != value}
    if any(value for key, value in arguments.items() if key.endswith("_transform")):
        raise DataError(  # a store is data, and a transform is code
            "It was packed with a transform. Name the config: t2i check STORE --data CONFIG."
        )
    if "://" in json.dumps(arguments):  # or a store could send the user's credentials anywhere
        raise DataError("It was packed from a URL. Name the config: t2i check STORE --data CONFIG.")
    arguments.pop("index_dir", None)
    return _SOURCES[name](**arguments).open_dataset()


def _arguments_in(config: Path) -> dict[str, Any]:
    try:
        return dict(data_section(config)["init_args"]) if config.is_file() else {}
    except (DataError, KeyError, TypeError, ValueError):
        return {}
