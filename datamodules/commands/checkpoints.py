"""How `t2i train` writes checkpoints, and finds the one to resume from."""

import logging
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from datamodules.errors import DataError, gist
from datamodules.io.files.whole import PARTIAL, writing_whole
from datamodules.io.storage import DataPath

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 3600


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
    owner: Any = trainer.strategy
    if isinstance(owner.checkpoint_io, AsyncCheckpointIO):
        owner = owner.checkpoint_io
    if type(owner.checkpoint_io) is TorchCheckpointIO:
        owner.checkpoint_io = WholeCheckpointIO()


class FinalCheckpoint(Callback):
    """Periodic checkpoints miss the steps after the last period."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = getattr(trainer.checkpoint_callback, "dirpath", None)
        if folder and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(path := f"{folder}/last.ckpt", weights_only=False)
            if trainer.is_global_zero:
                log.info(f"Saved {path}")


def find_checkpoint(given: str | None, trainer: Trainer) -> str | None:
    if given == "last":
        return _newest(trainer)
    if given and "://" not in given:
        if not Path(given).exists():
            raise DataError(f'There is no checkpoint {given}. Give a path, or "last".')
        if inside := max(Path(given).glob("**/*.ckpt"), default=None):
            raise DataError(f'{given} is a folder. Give a checkpoint, such as {inside}, or "last".')
        if not _is_whole(Path(given)):
            raise DataError(f'{given} is cut short or damaged. Give an earlier one, or "last".')
    return given


def _newest(trainer: Trainer) -> str | None:
    root = Path(trainer.default_root_dir)
    folder = Path(
        getattr(trainer.checkpoint_callback, "dirpath", None)
        or getattr(trainer.logger, "save_dir", None)
        or root
    )

    def named(pattern: str) -> set[Path]:
        found = {*folder.glob(pattern), *folder.glob(f"**/checkpoints/{pattern}")}
        return set(filter(Path.exists, found))

    for partial in named(PARTIAL.format("*")):
        with suppress(OSError):  # another rank was faster
            if partial.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                partial.unlink()
    of_slurm = set(root.glob("hpc_ckpt_*.ckpt"))
    for path in sorted(named("*.ckpt") | of_slurm, key=_modified, reverse=True):
        if _is_whole(path):
            return str(path)
        log.warning(f"Warning: passing over {path}, which is cut short or damaged.")
    for path in of_slurm:  # or Lightning would pick it up by itself
        with suppress(OSError):
            path.rename(path.with_name(path.name.replace("_", "-") + ".damaged"))
    return None


def _modified(path: Path) -> int:
    version = DataPath.of(path).version()
    return version.modified if version else 0


def _is_whole(path: Path) -> bool:
    """A checkpoint is a zip file, whose table of contents is written last."""
    if not path.is_file():
        return path.is_dir()  # of shards, which their strategy writes in its own way
    try:
        with DataPath.of(path).open() as file:
            if file.read(2) == b"\x80\x02":  # torch's format before 1.6
                return True
            with zipfile.ZipFile(file) as archive:
                return any(archive.read(n) for n in archive.namelist() if n.endswith("/data.pkl"))
    except (zipfile.BadZipFile, EOFError):
        return False
