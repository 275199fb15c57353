"""A small data set of coloured shapes, drawn on the spot in each layout, with a tiny VQGAN."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import torch

from datamodules.datasets.features import MSCOCOOptions
from datamodules.demo.features import write_feature_sets
from datamodules.demo.layouts import write_images, write_other_layouts, write_pairs
from datamodules.demo.shapes import scenes
from datamodules.demo.vqgan import write_vqgan
from datamodules.errors import DataError
from datamodules.pack.encoders import Settings
from datamodules.pack.packer import pack

_MARKER = ".t2i-demo"


def make_demo(folder: Path) -> None:
    """The folder appears whole or not at all, so several ranks may ask for it at once."""
    if (folder / _MARKER).exists():
        return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DataError(f"{folder} is not empty, so it is left alone. Name a new folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".t2i-demo-")).absolute()
    try:
        drawn = scenes(512, seed=0)
        write_images(work, drawn)
        write_pairs(work, drawn)
        write_other_layouts(work, drawn[:96])
        write_feature_sets(work, drawn[:160])
        write_vqgan(work / "vqgan", drawn)
        with contextlib.chdir(work):  # so that the store finds its source after the move
            features = MSCOCOOptions("mscoco_features").open_dataset()
            name, cpu = "MSCOCOFeatureDataModule", torch.device("cpu")
            pack(features, work / "packed", Settings(), cpu, source_name=name, quiet=True)
        (work / _MARKER).touch()
        work.chmod(0o755)
        work.rename(folder)
    except OSError:
        if not (folder / _MARKER).exists():  # else another rank was faster
            raise
    finally:
        shutil.rmtree(work, ignore_errors=True)
