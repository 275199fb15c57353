"""DataModules over the .npy feature sets of U-ViT and CrossFlow."""

import logging
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any, Literal

import torch

from datamodules.errors import DataError, require
from datamodules.limits import Limits
from datamodules.load.features import FeatureBuilder
from datamodules.load.images import Pixels
from datamodules.load.split import Split
from datamodules.modules.base import BaseDataModule
from datamodules.modules.options import with_options
from datamodules.modules.selection import worth_opening
from datamodules.sources.features import Text, read_empty_context, read_previews
from datamodules.sources.find import absolute
from datamodules.sources.jdb import JDBSource
from datamodules.sources.mscoco import MSCOCOSource

log = logging.getLogger(__name__)


@with_options
class _FeatureDataModule(BaseDataModule):
    """What the feature sets share.

    Args:
        root: The feature set's folder.
        latent_scale: What latents are multiplied by. U-ViT's COCO and CrossFlow use 0.23010.
        fid_stats: An .npz with mu and sigma. By default, one named fid_stats* in the set.
        limits: Ceilings to change, of array_bytes, pixels, line_bytes and nesting.
    """

    root: str | Path
    _: KW_ONLY
    latent_scale: float = 0.18215
    fid_stats: str | Path | None = None
    limits: dict[str, int] | None = None

    @property
    def latent_shape(self) -> tuple[int, ...]:
        """(channels, height, width) of `latents`."""
        channels, *grid = self._example()[0].shape
        return (channels // 2, *grid)

    @property
    def empty_context(self) -> torch.Tensor | None:
        """The empty prompt's embedding, (L,D)."""
        empty = self._empty()
        return torch.tensor(empty.arrays["text_embeds"]) if empty else None

    @property
    def preview_prompts(self) -> list[str]:
        return [text.prompt or "" for text in self._previews()]

    @property
    def preview_contexts(self) -> torch.Tensor | None:
        """The preview prompts' embeddings, (N,L,D)."""
        embeds = [torch.tensor(text.arrays["text_embeds"]) for text in self._previews()]
        return torch.stack(embeds) if embeds else None

    def _folders(self) -> list[Path]:
        """Where to look for the files that belong to no record."""
        return [absolute(self.root)]

    def _empty(self) -> Text | None:
        return read_empty_context(self._folders(), Limits.parse(self.limits))

    def _previews(self) -> list[Text]:
        return read_previews(self._folders(), Limits.parse(self.limits))

    def _example(self) -> tuple[Any, Text]:
        source: Any = (self._splits.train or self._splits.val)[0].source
        return source.example

    def _split(self, source: Any, resolution: int = 0, trains: bool = True) -> Split:
        if self.fid_stats is None:
            found = (path for folder in self._folders() for path in folder.glob("fid_stats*.npz"))
            self.fid_stats = min(found, default=None)
        elif not absolute(self.fid_stats).is_file():
            raise DataError(f"fid_stats: there is no file {self.fid_stats}. Check the path.")
        empty, usual = None, source.example[1].shapes
        if self.null_text_ratio and trains:
            empty = self._empty()
            if empty is None or not empty.shapes.items() >= usual.items():
                found_shapes = f"it is {empty.shapes}" if empty else "there is none"
                raise DataError(
                    f"null_text_ratio needs an empty_context.npy of {usual} in "
                    f"{' or '.join(map(str, self._folders()))}, but {found_shapes}. Encode the "
                    "empty prompt with the same text encoder, or set null_text_ratio=0."
                )
        pixels = Pixels(source.images) if source.images else None
        return Split.of(
            source, FeatureBuilder(source, (self.latent_scale, 0.0), empty, pixels, resolution)
        )


class MSCOCOFeatureDataModule(_FeatureDataModule):
    """MSCOCO features in U-ViT's or CrossFlow's layout: `train/` and `val/` under `root`.

    With `val_fraction`, validation is held out of `train/`, or of `val/` if that is all there is.
    """

    def _open(self) -> tuple[Split | None, Split | None]:
        root, limits = absolute(self.root), Limits.parse(self.limits)
        train, val = (root / name if (root / name).is_dir() else None for name in ("train", "val"))
        if not train and not val:
            raise DataError(f"{root} has neither train/ nor val/. Name the folder that holds them.")
        train, val = worth_opening(train, val, self.val_fraction)
        return (
            self._split(MSCOCOSource(train, limits)) if train else None,
            self._split(MSCOCOSource(val, limits), trains=False) if val else None,
        )


@with_options
class JDBFeatureDataModule(_FeatureDataModule):
    """JourneyDB features in CrossFlow's layout.

    Args:
        val_root: A MSCOCO feature set to validate on. Its empty context and previews serve too.
        resolution: Which latents to take, and the size of the images.
        text_encoder: Which embeddings to take.
        load_images: Whether batches have `images` too.
    """

    _: KW_ONLY
    val_root: str | Path | None = None
    resolution: int = 256
    text_encoder: Literal["clip", "t5"] = "clip"
    load_images: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        encoder = self.text_encoder
        require(encoder in ("clip", "t5"), "text_encoder", encoder, '"clip" or "t5"')

    def _folders(self) -> list[Path]:
        return [absolute(root) for root in (self.root, self.val_root) if root is not None]

    def _open(self) -> tuple[Split | None, Split | None]:
        root, limits = absolute(self.root), Limits.parse(self.limits)
        train = JDBSource(root, self.resolution, self.text_encoder, self.load_images, limits)
        if self.val_root is None:
            return self._split(train, self.resolution), None
        if not (folder := absolute(self.val_root) / "val").is_dir():
            raise DataError(f"val_root {folder.parent} has no val/. Name a MSCOCO feature set.")
        val = MSCOCOSource(folder, limits)
        shapes = [(s.example[0].shape, s.example[1].shapes["text_embeds"]) for s in (train, val)]
        if shapes[0] != shapes[1]:
            log.warning(
                f"Latents and text are {shapes[0]} in training but {shapes[1]} in {folder}. "
                "Check that val_root was made at this resolution, with this text encoder."
            )
        return self._split(train, self.resolution), self._split(val, trains=False)
