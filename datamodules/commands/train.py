"""Trains any LightningModule on any source, by config. With no arguments, it runs the demo."""

import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger

from datamodules.callbacks.throughput import ThroughputCallback
from datamodules.callbacks.vqgan import VQGANTokenizationCallback
from datamodules.commands.configs import (
    PARSER_OPTIONS,
    ConfigParser,
    find_config,
    make_demo_if_used,
    read_config,
    section_for,
)
from datamodules.commands.options import split_overrides
from datamodules.errors import DataError

log = logging.getLogger(__name__)


class TrainCLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # Not Lightning's own --ckpt_path, which lets saved values override the command line.
        text = 'The checkpoint to resume from. "last" is the newest of this run\'s folder, if any.'
        parser.add_argument("--ckpt_path", type=str | None, default=None, help=text)
        # Not among trainer.callbacks, since a later config's list replaces an earlier one's.
        parser.add_class_arguments(
            VQGANTokenizationCallback, "vqgan", instantiate=False, skip={"checkpoint"}
        )
        text = "A VQGAN checkpoint. With one, batches get image_tokens."
        parser.add_argument("--vqgan.checkpoint", type=str | None, default=None, help=text)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)  # without Lightning's warning about sys.argv

    def before_instantiate_classes(self) -> None:
        make_demo_if_used(self.config)

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Callback]) -> Trainer:
        own: list[Callback] = [ThroughputCallback(), _FinalCheckpoint()]
        if self.config.vqgan.checkpoint:
            own.insert(0, VQGANTokenizationCallback(**self.config.vqgan.as_dict()))
        listed = config["callbacks"] or []
        listed = listed if isinstance(listed, list) else [listed]
        if config["enable_checkpointing"] is False:
            listed = [each for each in listed if not isinstance(each, Checkpoint)]
        # Lightning's defaults depend on what is installed, and its rich bar is mute in a job's log.
        has_bar = any(isinstance(each, ProgressBar) for each in listed)
        if config["enable_progress_bar"] is not False and not has_bar:
            own.append(TQDMProgressBar())
        if config["logger"] is None:
            config["logger"] = CSVLogger(config["default_root_dir"] or "runs/default", name="")
        return super()._instantiate_trainer(config | {"callbacks": listed}, [*callbacks, *own])


class _FinalCheckpoint(Callback):
    """Periodic checkpoints miss the steps after the last period."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = getattr(trainer.checkpoint_callback, "dirpath", None)
        if folder and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(path := f"{folder}/last.ckpt", weights_only=False)
            if trainer.is_global_zero:
                log.info(f"Saved {path}")


def main(args: list[str]) -> None:
    # A resumed run logs into a new version's folder on purpose.
    warnings.filterwarnings("ignore", "The dirpath has changed from")
    warnings.filterwarnings("ignore", ".*LeafSpec.* is deprecated")  # Lightning's use of torch
    warnings.filterwarnings("ignore", ".*smaller than the logging interval")  # steps span epochs
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_advert)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for --model, as with `python -m`
    cli = TrainCLI(
        args=_resolved(args),
        run=False,
        seed_everything_default=0,
        parser_class=ConfigParser,
        parser_kwargs={"prog": "t2i train", "description": __doc__, **PARSER_OPTIONS},
        save_config_kwargs={"overwrite": True},
    )
    checkpoint = _find_checkpoint(cli.config.ckpt_path, cli.trainer)
    cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=checkpoint)


def _is_no_advert(record: logging.LogRecord) -> bool:
    return "Tip: For seamless cloud" not in record.getMessage()


def _resolved(args: list[str]) -> list[str]:
    """The arguments with configs found, after the demo's model and data if they name none."""
    resolved, given = [], set()
    for option, value in _options(args):
        if value and option in ("--config", "-c"):
            path = find_config(value) or Path(value)
            given |= set(read_config(path))
            value = str(path)
        elif value and option == "--data":
            value, replaces = _data_argument(value, split_overrides(args)[1])
            resolved += ["--data=null"] * replaces  # or the earlier source's settings would linger
        given.add(option.removeprefix("--"))
        resolved += [option] if value is None else [option, value]
    if "model" not in given:
        return ["--config", str(find_config("configs/flow.yaml")), *resolved]
    if "data" not in given and split_overrides(args)[1]:
        return ["--data", str(find_config("configs/data/image_text.yaml")), *resolved]
    return resolved


def _data_argument(value: str, overrides: list[str]) -> tuple[str, bool]:
    """What to give the parser for a config, the data itself or a class; and if that is a source."""
    if path := find_config(value):
        return str(path), "class_path" in read_config(path)
    if os.path.exists(value) or re.fullmatch(r"[^{]*[/*].*", value):
        return json.dumps(section_for(value, overrides)), True
    return value, False


def _options(args: list[str]) -> Iterator[tuple[str, str | None]]:
    words = iter(args)
    for word in words:
        option, equals, value = word.partition("=")
        if option in ("--config", "-c", "--data", "--model"):
            yield option, value if equals else next(words, None)
        else:
            yield word, None


def _find_checkpoint(given: str | None, trainer: Trainer) -> str | None:
    if given != "last":
        if given and "://" not in given and not Path(given).exists():
            raise DataError(f'There is no checkpoint {given}. Give a path, or "last".')
        return given
    folder = Path(
        getattr(trainer.checkpoint_callback, "dirpath", None)
        or getattr(trainer.logger, "save_dir", None)
        or trainer.default_root_dir
    )
    found = [*folder.glob("*.ckpt"), *folder.glob("**/checkpoints/*.ckpt")]
    if not found:
        log.info(f"There is no checkpoint in {folder} yet, so this run starts from the beginning.")
        return None
    return str(max(found, key=lambda path: path.stat().st_mtime_ns))
