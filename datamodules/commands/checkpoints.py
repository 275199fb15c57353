"""How `t2i train` writes checkpoints."""

import logging
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from datamodules.errors import DataError, gist
from datamodules.io.files.whole import writing_whole

log = logging.getLogger(__name__)


class WholeCheckpointIO(TorchCheckpointIO):
    """Lightning writes into $TMPDIR and moves the file, which across file systems is a copy."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        try:
            with writing_whole(Path(path)) as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:  # torch has its own word for a failed write
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise DataError(
                f"Cannot write {path}: {gist(cause)}. Make room, and resume with --ckpt_path last: "
                "earlier checkpoints are whole."
            ) from error


def write_whole_checkpoints(trainer: Trainer) -> None:
    """Unless the user has chosen another way to write them."""
    given = trainer.strategy.checkpoint_io
    if type(given) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = WholeCheckpointIO()
    elif type(given) is AsyncCheckpointIO and type(given.checkpoint_io) is TorchCheckpointIO:
        # A new one, since it ignores an inner IO once it has one.
        trainer.strategy.checkpoint_io = AsyncCheckpointIO(WholeCheckpointIO())


class FinalCheckpoint(Callback):
    """Periodic checkpoints miss the steps after the last period."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = getattr(trainer.checkpoint_callback, "dirpath", None)
        if folder and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(path := f"{folder}/last.ckpt", weights_only=False)
            if trainer.is_global_zero:
                log.info(f"Saved {path}")
