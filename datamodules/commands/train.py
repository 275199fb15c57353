"""Trains any LightningModule on any source, by config. With no arguments, it runs the demo."""

import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from datamodules.callbacks.encoding import EncodeCallback
from datamodules.callbacks.throughput import ThroughputCallback
from datamodules.callbacks.vqgan import VQGANTokenizationCallback
from datamodules.commands.checkpoints import (
    FinalCheckpoint,
    write_whole_checkpoints,
)
from datamodules.commands.configs import (
    PARSER_OPTIONS,
    ConfigParser,
    make_demo_if_used,
    warn_of_demo_buckets,
)
from datamodules.commands.resuming import find_checkpoint
from datamodules.commands.train_arguments import expand
from datamodules.commands.train_help import short_help
from datamodules.errors import DataError, gist
from datamodules.io.urls import hide_in_options
from datamodules.load.batch import remedy_for
from datamodules.load.objects import load_object
from datamodules.modules.signals import SignalsBetweenSteps
from t2i_tokenizers.pipeline import PipelineEncoder

log = logging.getLogger(__name__)


@dataclass
class EncodeOptions:
    """Encodes each batch as a pipeline's denoiser expects. What a store has already is left.

    Args:
        pipeline: A diffusers pipeline, by hub name or folder.
        encoder: Or an Encoder of your own, by class path.
        images: Whether the pipeline encodes images.
        text: Whether it encodes prompts.
        max_length: Tokens in a prompt. By default, as many as it samples with.
        precision: That its weights are loaded in: 32, bf16 or 16.
        chunk_size: Images encoded at once, to bound memory. By default, the batch.
    """

    pipeline: str | None = None
    encoder: str | dict[str, Any] | None = None
    images: bool = True
    text: bool = True
    max_length: int | None = None
    precision: str | int = "32"
    chunk_size: int | None = None

    def callbacks(self) -> list[Callback]:
        encoders = [load_object(self.encoder, "--encode.encoder")] if self.encoder else []
        if self.pipeline:
            parts = (self.images, self.text, self.max_length)
            encoders.append(PipelineEncoder(self.pipeline, *parts, precision=self.precision))
        return [EncodeCallback(encoder, chunk_size=self.chunk_size) for encoder in encoders]


def _without_secrets(value: Any, name: str = "") -> Any:
    if isinstance(value, Namespace):
        copy = value.clone()
        for key, own in value.items():
            copy[key] = _without_secrets(own, key.rpartition(".")[2])
        return copy
    return (
        list(map(_without_secrets, value)) if type(value) is list else hide_in_options(value, name)
    )


class _Parser(ConfigParser):
    is_help_short = False  # the parser that --data.help makes is of this class too

    def parse_args(self, args: Any = None, *rest: Any, **named: Any) -> Any:
        self.is_help_short = bool({"-h", "--help"} & set(args or ()))
        args = ["--help"] if "--help-all" in (args or ()) else args
        return super().parse_args(args, *rest, **named)

    def dump(self, config: Namespace, *rest: Any, **named: Any) -> str:
        """For a run's config.yaml, and for --print_config."""
        return super().dump(_without_secrets(config), *rest, **named)

    def format_help(self, *rest: Any, **named: Any) -> str:
        if self.is_help_short:
            return short_help(self.prog, self.description or "", self._option_string_actions)
        return super().format_help(*rest, **named)


class TrainCLI(LightningCLI):
    def init_parser(self, **options: Any) -> LightningArgumentParser:
        parser = _Parser(**options)
        parser.add_argument("-c", "--config", action="config", help="A YAML config, or its name.")
        return parser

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
        parser.add_class_arguments(EncodeOptions, "encode", instantiate=False)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)  # without Lightning's warning about sys.argv

    def before_instantiate_classes(self) -> None:
        make_demo_if_used(self.config)

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Callback]) -> Trainer:
        own: list[Callback] = [ThroughputCallback(), FinalCheckpoint(), SignalsBetweenSteps()]
        if self.config.vqgan.checkpoint:
            own.insert(0, VQGANTokenizationCallback(**self.config.vqgan.as_dict()))
        own[:0] = EncodeOptions(**self.config.encode.as_dict()).callbacks()
        listed = config["callbacks"] or []
        listed = listed if isinstance(listed, list) else [listed]
        if config["enable_checkpointing"] is False:
            listed = [each for each in listed if not isinstance(each, Checkpoint)]
        elif not any(isinstance(each, Checkpoint) for each in listed):
            own.append(ModelCheckpoint(every_n_train_steps=100))  # an epoch can take days
        # Lightning's defaults depend on what is installed, and its rich bar is mute in a job's log.
        has_bar = any(isinstance(each, ProgressBar) for each in listed)
        if config["enable_progress_bar"] is not False and not has_bar:
            own.append(TQDMProgressBar())
        if config["logger"] is None:
            config["logger"] = CSVLogger(config["default_root_dir"] or "runs/default", name="")
        try:
            return super()._instantiate_trainer(config | {"callbacks": listed}, [*callbacks, *own])
        except MisconfigurationException as error:
            raise DataError(f"{gist(error)}. Check the --trainer options.") from error


def main(args: list[str]) -> None:
    cli = make_cli("train", __doc__, args)
    checkpoint = find_checkpoint(cli.config.ckpt_path, cli.trainer)
    if cli.config.ckpt_path and not checkpoint:
        log.info("The run's folder has no checkpoint yet, so this run starts from the beginning.")
    with explained(checkpoint):
        cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=checkpoint)


def make_cli(command: str, description: str | None, args: list[str]) -> TrainCLI:
    # A resumed run logs into a new version's folder on purpose.
    warnings.filterwarnings("ignore", "The dirpath has changed from")
    warnings.filterwarnings("ignore", ".*LeafSpec.* is deprecated")  # Lightning's use of torch
    warnings.filterwarnings("ignore", ".*smaller than the logging interval")  # steps span epochs
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_advert)
    cli = TrainCLI(
        args=expand(args),
        run=False,
        seed_everything_default=0,
        parser_kwargs={"prog": f"t2i {command}", "description": description, **PARSER_OPTIONS},
        save_config_kwargs={"overwrite": True},
    )
    write_whole_checkpoints(cli.trainer)
    if cli.trainer.is_global_zero:
        warn_of_demo_buckets(cli.datamodule, args)
    return cli


@contextmanager
def explained(checkpoint: str | None) -> Iterator[None]:
    """Two errors that mean only that the model does not fit the data, or the checkpoint."""
    try:
        yield
    except DataError:
        print(file=sys.stderr)  # off the progress bar's line
        raise
    except KeyError as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if not (remedy := remedy_for(*error.args)):
            raise
        print(file=sys.stderr)
        where = f"{frame.filename}, line {frame.lineno}"
        raise DataError(f'{where} needs the batch key "{error.args[0]}". {remedy}') from error
    except RuntimeError as error:
        if not checkpoint or not str(error).startswith("Error(s) in loading state_dict"):
            raise
        raise DataError(
            f"{checkpoint} is of another model ({str(error).splitlines()[1].strip()[:200]}). "
            "Resume with the same model, or start a new run in another --trainer.default_root_dir."
        ) from error


def _is_no_advert(record: logging.LogRecord) -> bool:
    return "Tip: For seamless cloud" not in record.getMessage()
