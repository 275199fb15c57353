"""Builds a DataModule from a config, or from the path of some data."""

import inspect
import json
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from datamodules.commands.options import ShortErrors
from datamodules.datasets.images import ImageDataset, ImageOptions
from datamodules.errors import DataError, nearest
from datamodules.io.files.configs import data_section, find_config
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath
from datamodules.io.urls import is_url
from datamodules.modules.base import BaseDataModule
from datamodules.modules.hooks import SETUP_HOOKS, overridden
from datamodules.plan.buckets import Buckets, BucketSpec
from datamodules.sources.discovery.patterns import expand, has_pattern
from datamodules.sources.discovery.split_names import NoTrainingSplit
from datamodules.sources.index.writing import NoRecords
from datamodules.sources.reading import NoPairs
from datamodules.store.info import holds_stores, is_store

log = logging.getLogger(__name__)

DEMO = "t2i-demo"  # the folder that the bundled configs read, made on first use
_DEMO_BUCKETS: list[BucketSpec] = [
    [(32, 32), (24, 40), (40, 24)],
    {"base": 32, "count": 5, "multiple": 4},
]
_OF_STORAGE = r"--data\.(init_args\.)?(storage_options|retry_seconds)"
PARSER_OPTIONS = {"parser_mode": "omegaconf", "allow_abbrev": False}
# What jsonargparse says about the alternatives that it tried, around the one line that matters.
_UNION_NOISE = re.compile(
    r"^\s*(- )?(Does not validate against|Subtypes:|Errors:|Given value|Expected a path but"
    r"|Expected a <class 'NoneType'>).*\n?",
    re.MULTILINE,
)


class ConfigParser(ShortErrors, LightningArgumentParser):
    def error(self, message: str, *_: Any) -> NoReturn:
        if unknown := re.search(r"(?:Option|does not accept option) '([^']+)'", message):
            name = unknown[1].rpartition(".")[2]
            hint = nearest(name, self._names())
            advice = f' Did you mean "{hint}"?' if hint else ""
            if hint == name:
                advice = " It belongs to another class than the one in use, or to another section."
            raise DataError(f'there is no option "{name}".{advice}')
        message = re.sub(_UNION_NOISE, "", message)
        if "filters" in message and "Expected a <class 'list'>" in message:
            raise DataError(
                """filters must be a list, with operators in quotes: '[[width, ">", 9]]'."""
            )
        if "storage_options" in message:  # without the value, which may hold a secret
            raise DataError('storage_options must be a dict, as in \'{"endpoint_url": "..."}\'.')
        message = re.sub(r'Parser key "([^"]+)":\s*', r"\1: ", message)
        super().error(" ".join(re.sub(r"(?m)(^|(?<=: ))\s*- ", "", message).split()))

    def _names(self) -> set[str]:
        """The options of the parser, and of every model and DataModule that is imported."""
        names = {option.lstrip("-").rpartition(".")[2] for option in self._option_string_actions}
        classes: list[type] = [LightningDataModule, LightningModule]
        for each in classes:
            classes += each.__subclasses__()
            names |= set(inspect.signature(each.__init__).parameters)  # type: ignore[misc]
        return names


def make_demo_if_used(config: Any) -> None:
    if not Path(DEMO).exists() and any(text.startswith(DEMO + "/") for text in _strings(config)):
        from datamodules.demo import make_demo

        log.info(f"Drawing the demo data into {DEMO}/ ...")
        make_demo(Path(DEMO))


def open_data(
    given: str, overrides: Sequence[str], held_out_will_do: bool = False
) -> BaseDataModule:
    """`given` is a data config, a training config or the path of data. Overrides are `--data.X`."""
    path = find_config(given)
    data = _build(
        data_section(path) if path else section_for(given, overrides, held_out_will_do), overrides
    )
    warn_of_demo_buckets(data, overrides)
    if overridden(data, SETUP_HOOKS):
        data.prepare_data()  # a subclass may fetch its data there, or name it
        data.setup("predict")
    return data


def warn_of_demo_buckets(data: object, overrides: Sequence[str]) -> None:
    """They come along unnoticed when only the path in a bundled config is changed."""
    if any(re.match(r"--data\.(init_args\.)?buckets", word) for word in overrides):
        return
    for own in data.parts() if isinstance(data, BaseDataModule) else []:
        if isinstance(own, ImageOptions) and own.train is not None and DEMO not in str(own.train):
            sizes = Buckets.parse(own.buckets).sizes
            if sizes in [Buckets.parse(each).sizes for each in _DEMO_BUCKETS]:
                notice(
                    "Warning: these are the demo's buckets, so your images are shrunk to about "
                    "32 px. Add --data.buckets mar_256, or mar_512 or mar_1024."
                )


def section_for(
    path: str, overrides: Sequence[str], held_out_will_do: bool = False
) -> dict[str, Any]:
    """The data config that reads what lies at a path."""
    own = [pair for pair in _pairs(overrides) if re.match(_OF_STORAGE, pair[0])]
    module = _build(_section("ImageTextDataModule"), list(chain.from_iterable(own)))
    root = module.open_dataset().path(path)
    is_pattern = has_pattern(path.partition("?")[0])
    if not (is_pattern and is_url(path)) and (kind := _kind_of_root(root)):
        return _section(kind, root=path)
    matches = expand(path, root.storage)  # a wrong path comes before the options it makes wrong
    if is_pattern and "PackedDataModule" in map(_kind_of_root, matches[:2]):
        return _section("PackedDataModule", root=path)
    try:
        return _images_or_pairs("train", path, overrides)
    except NoTrainingSplit as error:
        if not held_out_will_do:
            raise
        return _images_or_pairs("test" if error.found == ["test"] else "val", path, overrides)


def _kind_of_root(root: DataPath) -> str | None:
    if root.suffix and root.is_file():
        return None
    if is_store(root) or holds_stores(root):
        return "PackedDataModule"
    if (root / "img_text_pair.jsonl").is_file():
        return "JDBFeatureDataModule"
    has_features = any(root.glob(f"{split}/[0-9]*_[0-9].npy") for split in ("train", "val"))
    return "MSCOCOFeatureDataModule" if has_features else None


def _pairs(overrides: Sequence[str]) -> Iterator[list[str]]:
    words = iter(overrides)
    for word in words:
        yield [word] if "=" in word else [word, next(words, "")]


def _images_or_pairs(option: str, path: str, overrides: Sequence[str]) -> dict[str, Any]:
    pairs = _section("DPOPairDataModule", **{option: path})
    dataset = _build(pairs, overrides).open_dataset()
    assert isinstance(dataset, ImageDataset)
    try:
        dataset.open_source(option)
    except (NoPairs, NoRecords):
        return _section("ImageTextDataModule", **{option: path})
    return pairs


def _section(name: str, **arguments: str) -> dict[str, Any]:
    return {"class_path": f"datamodules.{name}", "init_args": arguments}


def _build(section: Any, overrides: Sequence[str]) -> BaseDataModule:
    parser = ConfigParser(prog="t2i", allow_abbrev=False)
    parser.add_subclass_arguments(LightningDataModule, "data", required=True)
    config = parser.parse_args(["--data", json.dumps(section), *overrides])
    make_demo_if_used(config.as_dict())
    data = parser.instantiate(config).data
    if not isinstance(data, BaseDataModule):
        raise DataError(f"{type(data).__name__} is not one of this package's DataModules.")
    return data


def _strings(value: Any) -> Iterator[str]:
    if hasattr(value, "as_dict"):
        value = value.as_dict()
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif isinstance(value, str | Path):
        yield str(value)
