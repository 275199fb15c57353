"""Draws exactly the batch that training gets at a step, as a contact sheet."""

from pathlib import Path

from datamodules.commands.options import Parser, natural, positive
from datamodules.errors import DataError, gist, require


def parser() -> Parser:
    parser = Parser("preview", __doc__)
    parser.data_option()
    parser.option("out", "the picture to write", type=Path, default="sheet.png", metavar="FILE")
    parser.option(
        "step", "batches since the start of training (default: 0)", type=natural, metavar="N"
    )
    parser.option("rank", "whose batch to show", type=natural, default=0, metavar="R")
    parser.option("world-size", "the number of ranks (default: 1)", type=positive, metavar="W")
    parser.option("ckpt-path", "show the batches just before this checkpoint", metavar="FILE")
    parser.option(
        "batches",
        "how many to show (default: 1, or 2 before a checkpoint)",
        type=positive,
        metavar="N",
    )
    parser.option("vqgan", "show reconstructions, or decode stored tokens", metavar="CHECKPOINT")
    parser.option("vqgan-config", "its YAML, if that is not beside it", metavar="FILE")
    parser.option("vae", "decode latents with this diffusers VAE", metavar="MODEL")
    parser.option("pipeline", "or with this pipeline's", metavar="MODEL")
    return parser


def main(args: list[str]) -> None:
    options = parser().parse(args)
    if options.ckpt_path and (options.step is not None or options.world_size):
        raise DataError("--ckpt_path gives the step and the world size. Leave those out.")
    from datamodules.commands.configs import open_data
    from datamodules.io.storage import DataPath
    from datamodules.tools import preview

    stages = open_data(options.data, options.overrides).open_stages()
    if options.ckpt_path:
        checkpoint = DataPath.of(options.ckpt_path)
        steps = preview.steps_before(stages, checkpoint, options.batches or 2)
    else:
        steps = preview.steps_from(
            stages, options.step or 0, options.world_size or 1, options.batches or 1
        )
    ranks = len(steps[0].step.indices)
    require(options.rank < ranks, "--rank", options.rank, f"below the world size, {ranks}")
    painter = preview.Painter.load(
        options.vqgan, options.vqgan_config, options.vae or options.pipeline
    )
    sheet = painter.sheet(steps, options.rank)
    try:
        sheet.save(options.out)
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot write {options.out}: {gist(error)}. Name a .png file.") from error
    print(f"Wrote {options.out}")
