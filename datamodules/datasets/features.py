"""The .npy feature sets of U-ViT and CrossFlow."""

from dataclasses import KW_ONLY
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch

from datamodules.datasets.base import Dataset, Options, embeddings_of
from datamodules.datasets.options import with_options
from datamodules.datasets.selection import SourceSplits, worth_opening
from datamodules.datasets.split import Split, all_records
from datamodules.errors import DataError, require
from datamodules.io.limits import Limits
from datamodules.io.notices import notice
from datamodules.io.storage import DataPath
from datamodules.load.readers.features import FeatureReader
from datamodules.sources.features.base import EmptyContext, FeatureSource, read_previews
from datamodules.sources.features.jdb import JDBSource
from datamodules.sources.features.mscoco import MSCOCOSource
from datamodules.sources.fields import Text
from t2i_tokenizers.latents import LatentScaling


@with_options
class FeatureOptions(Options):
    """What the feature sets share.

    Args:
        root: The feature set's folder.
        latent_scale: What latents are multiplied by. U-ViT's COCO and CrossFlow use 0.23010.
        fid_stats: An .npz with mu and sigma. By default, one named fid_stats* in the set.
        limits: Ceilings to change, such as array_bytes.
    """

    root: str | Path
    _: KW_ONLY
    latent_scale: float = 0.18215
    fid_stats: str | Path | None = None
    limits: dict[str, int] | None = None


@with_options
class MSCOCOOptions(FeatureOptions):
    def open_dataset(self) -> Dataset:
        return MSCOCODataset(self)


@with_options
class JDBOptions(FeatureOptions):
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

    def open_dataset(self) -> Dataset:
        return JDBDataset(self)


class FeatureDataset(Dataset):
    options: FeatureOptions
    tests_on_validation = True

    @property
    def latent_scaling(self) -> LatentScaling:
        return LatentScaling(self.options.latent_scale)

    @property
    def latent_shape(self) -> tuple[int, ...]:
        source = self.first_split.source
        assert isinstance(source, FeatureSource)
        channels, *grid = source.example.moments.shape
        return (channels // 2, *grid)

    @property
    def empty_context(self) -> torch.Tensor | None:
        embeddings = embeddings_of([self._empty.text] if self._empty.text else [])
        return None if embeddings is None else embeddings[0]

    @cached_property
    def previews(self) -> list[Text]:
        return read_previews(self._folders, self._limits)

    @property
    def found_fid_stats(self) -> Path | None:
        found = (
            folder / name for folder in self._folders for name in folder.glob("fid_stats*.npz")
        )
        return min((Path(str(path.on_disk())) for path in found), default=None)

    @property
    def _folders(self) -> list[DataPath]:
        """Where to look for the files that belong to no record."""
        return [self.path(self.options.root)]

    @property
    def _limits(self) -> Limits:
        return Limits.parse(self.options.limits)

    @cached_property
    def _empty(self) -> EmptyContext:
        return EmptyContext(self._folders, self._limits)

    def _whole(self, source: FeatureSource, resolution: int = 0, trains: bool = True) -> Split:
        options = self.options
        if options.fid_stats is not None and not self.path(options.fid_stats).is_file():
            raise DataError(f"fid_stats: there is no file {options.fid_stats}. Check the path.")
        reader = FeatureReader(source, self._empty, self.latent_scaling, resolution)
        if options.null_text_ratio and trains and reader.empty_text() is None:
            found = f"it is {self._empty.text.shapes}" if self._empty.text else "there is none"
            raise DataError(
                f"null_text_ratio needs an empty_context.npy of {source.example.text.shapes} in "
                f"{' or '.join(map(str, self._folders))}, but {found}. Encode the empty prompt "
                "with the same text encoder, or set null_text_ratio=0."
            )
        return self._split(reader, all_records(source))


class MSCOCODataset(FeatureDataset):
    def open_splits(self) -> SourceSplits:
        root = self.path(self.options.root)
        train, val = (path if path.is_folder() else None for path in (root / "train", root / "val"))
        if not train and not val:
            raise DataError(f"{root} has neither train/ nor val/. Name the folder that holds them.")
        train, val = worth_opening(train, val, self.options.val_fraction)
        return SourceSplits(
            self._whole(MSCOCOSource(train, self._limits)) if train else None,
            self._whole(MSCOCOSource(val, self._limits), trains=False) if val else None,
        )


class JDBDataset(FeatureDataset):
    options: JDBOptions

    @property
    def _folders(self) -> list[DataPath]:
        roots = (self.options.root, self.options.val_root)
        return [self.path(root) for root in roots if root is not None]

    def open_splits(self) -> SourceSplits:
        options, size = self.options, self.options.resolution
        root = self.path(options.root)
        train = JDBSource(root, size, options.text_encoder, options.load_images, self._limits)
        if options.val_root is None:
            return SourceSplits(self._whole(train, size), None)
        folder = self.path(options.val_root) / "val"
        if not folder.is_folder():
            raise DataError(f"val_root {folder.parent} has no val/. Name a MSCOCO feature set.")
        val = MSCOCOSource(folder, self._limits)
        examples = (train.example, val.example)
        shapes = [(moments.shape, text.shapes["text_embeds"]) for moments, text in examples]
        if shapes[0] != shapes[1]:
            notice(
                f"Latents and text are {shapes[0]} in training but {shapes[1]} in {folder}. "
                "Check that val_root was made at this resolution, with this text encoder."
            )
        return SourceSplits(self._whole(train, size), self._whole(val, trains=False))
