"""Stores latents, tokens, text embeddings or pixels. Run it again to redo only what is stale."""

import logging
import re
from argparse import ArgumentTypeError
from dataclasses import fields

from datamodules.commands.options import Parser, positive
from datamodules.errors import DataError, gist

log = logging.getLogger(__name__)


def parser() -> Parser:
    parser = Parser("pack", __doc__)
    parser.data_option()
    parser.option(
        "out", "the store: a new folder or URL, or an earlier store", required=True, metavar="DIR"
    )
    parser.option(
        "part", "pack only this share of the records; I counts from 0", type=_part, metavar="I/N"
    )
    parser.option("pipeline", "a diffusers pipeline, by hub name or folder", metavar="MODEL")
    parser.option("only", "the half of the pipeline to use", choices=["images", "text"])
    parser.option("max-length", "the pipeline's tokens in a prompt", type=positive, metavar="N")
    parser.option("encoder", "an Encoder of your own, as in my_file.MyEncoder", metavar="CLASS")
    parser.option("vae", "a diffusers VAE, by hub name or folder", metavar="MODEL")
    parser.option(
        "text-encoder",
        "one CLIP or T5 model, by hub name or folder",
        metavar="MODEL",
        action="append",
    )
    parser.option(
        "text-scale",
        "multiplies the embeddings; CrossFlow's T5 has 10",
        type=float,
        default=1.0,
        metavar="X",
    )
    parser.option("vqgan", "a VQGAN's checkpoint, folder or hub name", metavar="CHECKPOINT")
    parser.option("vqgan-config", "its YAML, if that is not beside it", metavar="FILE")
    parser.option(
        "precision", "that the encoders run in", choices=["32", "bf16", "16"], default="32"
    )
    parser.option(
        "dtype",
        "that floats are stored in",
        choices=["float32", "float16", "bfloat16"],
        default="float32",
    )
    parser.option(
        "caption-variants",
        "results of prompt_transform to keep for each record",
        type=positive,
        metavar="N",
    )
    parser.option("keep-pixels", "keep the pixels beside what encoders give", action="store_true")
    parser.option("prune", "delete the files that the store no longer uses", action="store_true")
    parser.option("pixels-only", "extra images not to encode", nargs="+", metavar="NAME")
    parser.option(
        "encoded-only", "extra images whose pixels are not kept", nargs="+", metavar="NAME"
    )
    parser.option("preview-prompts", "prompts to keep for sampling", nargs="+", metavar="TEXT")
    parser.option(
        "shard-size", "items in a shard (default: about 128 MB)", type=positive, metavar="N"
    )
    parser.option("accelerator", "as in Lightning", default="auto", metavar="NAME")
    parser.option("devices", "processes on each node", type=positive, default=1, metavar="N")
    parser.option(
        "num-nodes", "nodes, all of which must see --out", type=positive, default=1, metavar="N"
    )
    return parser


def _part(text: str) -> tuple[int, int]:
    numbers = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not numbers or int(numbers[1]) >= int(numbers[2]):
        raise ArgumentTypeError(f"must be I/N with I from 0 to N - 1, as in 0/8; got {text!r}")
    return int(numbers[1]), int(numbers[2])


def main(args: list[str]) -> None:
    options = parser().parse(args)
    from lightning.fabric import Fabric

    from datamodules.commands.configs import open_data
    from datamodules.datasets.parts import Part
    from datamodules.io.files.configs import find_config
    from datamodules.modules.hooks import BATCH_HOOKS, overridden
    from datamodules.pack.encoders import Settings
    from datamodules.pack.packer import pack

    if "://" in options.out and options.num_nodes > 1:
        raise DataError("Nodes need a disk in common to write one store. Give each its own --part.")
    data = open_data(options.data, options.overrides)
    if data.open_stages().steps:
        raise DataError("Pack each stage by itself, and make the stores the stages.")
    for hook in overridden(data, BATCH_HOOKS):
        raise DataError(
            f"{type(data).__name__} has its own {hook}, which a pack cannot run, so the store "
            "would lack what it does. Move that into prompt_transform or image_transform, or pack "
            "the parent class and put the hook into a subclass of PackedDataModule."
        )
    *ignored, options.text_encoder = options.text_encoder or [None]
    if ignored:
        log.warning(
            f"Warning: --text-encoder is given more than once, and only {options.text_encoder} is "
            "used. For a model with several text encoders, use --pipeline."
        )
    names = {field.name for field in fields(Settings)}
    settings = Settings(**{name: value for name, value in vars(options).items() if name in names})
    strategy = "ddp" if options.devices * options.num_nodes > 1 else "auto"
    try:
        fabric = Fabric(
            accelerator=options.accelerator,
            strategy=strategy,
            devices=options.devices,
            num_nodes=options.num_nodes,
        )
    except (ValueError, RuntimeError) as error:
        raise DataError(f"{gist(error)}. Check --accelerator and --devices.") from error
    fabric.launch()
    dataset = data.snapshot().open_dataset()
    dataset.part = options.part and Part(*options.part)
    pack(
        dataset,
        options.out,
        settings,
        fabric.device,
        source_name=type(data).__name__,
        config=find_config(options.data),
        shard_size=options.shard_size,
        prune=options.prune,
    )
