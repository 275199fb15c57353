"""Finds the checkpoint to resume from, on a disk or at a URL. It may be a folder of shards."""

import logging
import time
import zipfile
from contextlib import suppress
from pathlib import Path

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer

from datamodules.errors import DataError
from datamodules.io.files.whole import PARTIAL
from datamodules.io.storage import DataPath

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 3600
_WRITTEN_LAST = ("meta.pt", "latest")  # into a folder: by FSDP and ModelParallel, and by DeepSpeed


def find_checkpoint(given: str | None, trainer: Trainer) -> str | None:
    if given == "last":
        return _newest(trainer)
    if given and not (path := DataPath.of(given)).url:
        if not path.exists():
            raise DataError(f'There is no checkpoint {given}. Give a path, or "last".')
        if inside := max(Path(given).glob("**/*.ckpt"), default=None):
            raise DataError(f'{given} is a folder. Give a checkpoint, such as {inside}, or "last".')
        if not _is_whole(path):
            raise DataError(f'{given} is cut short or damaged. Give an earlier one, or "last".')
    return given


def _newest(trainer: Trainer) -> str | None:
    root = DataPath.of(trainer.default_root_dir)
    folder = DataPath.of(
        getattr(trainer.checkpoint_callback, "dirpath", None)
        or getattr(trainer.logger, "save_dir", None)
        or trainer.default_root_dir
    )

    def named(pattern: str) -> set[DataPath]:
        names = [*folder.glob(pattern), *folder.glob(f"**/checkpoints/{pattern}")]
        return {folder / name for name in names if (folder / name).exists()}

    for partial in () if folder.url else (Path(own.text) for own in named(PARTIAL.format("*"))):
        with suppress(OSError):  # another rank was faster
            if partial.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                partial.unlink()
    of_slurm = {root / name for name in root.glob("hpc_ckpt_*.ckpt")}
    overwritten = []
    for path in sorted(named("*.ckpt") | of_slurm, key=_recency, reverse=True):
        if _is_whole(path) and not _was_being_overwritten(path):
            return path.text
        overwritten += [path] * _is_whole(path)
        log.warning(f"Warning: passing over {path}, which is cut short or damaged.")
    if overwritten:  # all of them look so once they have been copied, with new times
        return overwritten[0].text
    for path in of_slurm:  # or Lightning would pick it up by itself
        with suppress(OSError):
            aside = root / f"{path.name.replace('_', '-')}.damaged"
            get_filesystem(path.text).mv(path.text, aside.text, recursive=True)
    return None


def _recency(path: DataPath) -> tuple[float, bool, int, str]:
    """An object store's clock counts whole seconds, so the name decides within one."""
    files = [path] if path.is_file() else [path / name for name in path.walk()]
    modified = max(map(_modified, files), default=0.0)
    return modified, path.name == "last.ckpt", len(path.name), path.name


def _modified(file: DataPath) -> float:
    return get_filesystem(file.text).modified(file.text).timestamp()


def _last_file(folder: DataPath) -> DataPath | None:
    return next((folder / name for name in _WRITTEN_LAST if (folder / name).is_file()), None)


def _was_being_overwritten(path: DataPath) -> bool:
    """Whether a folder has shards that are newer than the file that is written last."""
    last = None if path.is_file() else _last_file(path)
    return last is not None and _modified(last) < _recency(path)[0]


def _is_whole(path: DataPath) -> bool:
    """A checkpoint in one file is a zip file, whose table of contents is written last."""
    if not path.is_file():
        last = _last_file(path)
        return last is not None and (last.suffix != ".pt" or _is_whole(last))
    try:
        with path.open() as file:
            if file.read(2) == b"\x80\x02":  # torch's format before 1.6
                return True
            with zipfile.ZipFile(file) as archive:
                return any(archive.read(n) for n in archive.namelist() if n.endswith("/data.pkl"))
    except (zipfile.BadZipFile, EOFError):
        return False
