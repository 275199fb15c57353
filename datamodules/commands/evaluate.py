"""`t2i validate`, `test` and `predict`: they take all that `t2i train` takes."""

from datamodules.commands.resuming import find_checkpoint
from datamodules.commands.train import explained, make_cli
from datamodules.errors import DataError


def evaluate(stage: str, args: list[str]) -> None:
    text = f"Runs a model's {stage} step on any source, by config. Name its weights by --ckpt_path."
    cli = make_cli(stage, text, args)
    checkpoint = find_checkpoint(cli.config.ckpt_path, cli.trainer)
    if cli.config.ckpt_path and not checkpoint:
        raise DataError(
            "The run's folder has no checkpoint. Train first, or give --ckpt_path FILE."
        )
    options = {"return_predictions": False} if stage == "predict" else {}  # they would fill memory
    with explained(checkpoint):
        getattr(cli.trainer, stage)(
            cli.model, datamodule=cli.datamodule, ckpt_path=checkpoint, **options
        )
