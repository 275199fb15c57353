"""A DataModule for each kind of data. Its arguments are those of the options that it inherits."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from datamodules.datasets.features import FeatureDataset, JDBOptions, MSCOCOOptions
from datamodules.datasets.images import ImageOptions, PairOptions
from datamodules.datasets.mix import MixOptions
from datamodules.datasets.prompts import PromptListOptions
from datamodules.datasets.store import StoreOptions
from datamodules.errors import DataError
from datamodules.modules.base import BaseDataModule
from t2i_tokenizers.latents import LatentScaling, by_channel
from t2i_tokenizers.prompts import PromptTokenizer


class _WithTokenizer(BaseDataModule):
    @property
    def prompt_tokenizer(self) -> PromptTokenizer | None:
        """The tokenizer in use, for prompts of your own."""
        return self.open_dataset().prompt_tokenizer


class _WithFeatures(BaseDataModule):
    @property
    def latent_shape(self) -> tuple[int, ...] | None:
        """(channels, height, width) of the first record's `latents`, if it has them."""
        return self.open_dataset().latent_shape

    @property
    def latent_scaling(self) -> LatentScaling | None:
        """Its `undo(latents)` gives what the VAE decodes."""
        return self.open_dataset().latent_scaling

    @property
    def latent_shift(self) -> float | torch.Tensor | None:
        """latents = (z - latent_shift) * latent_scale. One number, or (C,1,1)."""
        scaling = self.latent_scaling
        return None if scaling is None else by_channel(scaling.shift, torch.device("cpu"))

    @property
    def empty_context(self) -> torch.Tensor | None:
        """The empty prompt's embedding, (L,D)."""
        return self.open_dataset().empty_context

    @property
    def preview_prompts(self) -> list[str] | None:
        return self.open_dataset().preview_prompts

    @property
    def preview_contexts(self) -> torch.Tensor | None:
        """The preview prompts' embeddings, (N,L,D)."""
        return self.open_dataset().preview_contexts


class _WithStores(_WithFeatures):
    @property
    def latent_scale(self) -> float | torch.Tensor | None:
        """One number, or (C,1,1)."""
        scaling = self.latent_scaling
        return None if scaling is None else by_channel(scaling.scale, torch.device("cpu"))

    @property
    def vocab_size(self) -> int | None:
        """The number of codes that `image_tokens` can take, if the data has them."""
        return self.open_dataset().vocab_size


class _FeatureDataModule(_WithFeatures):
    @property
    def fid_stats(self) -> str | Path | None:
        """The path that was given, or else a fid_stats*.npz that lies in the set."""
        if self._given_fid_stats is not None:
            return self._given_fid_stats
        dataset = self.open_dataset()
        assert isinstance(dataset, FeatureDataset)
        return dataset.found_fid_stats

    @fid_stats.setter
    def fid_stats(self, path: str | Path | None) -> None:
        self._given_fid_stats = path

    def option_value(self, name: str) -> Any:
        return self._given_fid_stats if name == "fid_stats" else super().option_value(name)


class ImageTextDataModule(_WithTokenizer, ImageOptions):
    """Images with captions or class names, in aspect-ratio buckets."""


class DPOPairDataModule(ImageTextDataModule, PairOptions):
    """Preference pairs. Winner and loser share the winner's bucket, the crop and the flip."""


class PromptDataModule(_WithTokenizer, PromptListOptions):
    """Prompts alone. `validate`, `test` and `predict` get each once, with `valid=True`."""


class MSCOCOFeatureDataModule(_FeatureDataModule, MSCOCOOptions):
    """MSCOCO features in U-ViT's or CrossFlow's layout: `train/` and `val/` under `root`.

    With `val_fraction`, validation is held out of `train/`, or of `val/` if that is all there is.
    """


class JDBFeatureDataModule(_FeatureDataModule, JDBOptions):
    """JourneyDB features in CrossFlow's layout."""


class OfAnyKind(_WithStores, _WithTokenizer):
    """It has the members of every kind of data. Each is None where it does not apply."""


class PackedDataModule(OfAnyKind, StoreOptions):
    """Latents, tokens, embeddings or pixels from `t2i pack`, memory-mapped."""


class MixedDataModule(OfAnyKind, MixOptions):
    """Sources by weight or by rows. `batch["source"]` says which one each row is from.

    `latent_shape` and its like are those of the first source that has them.
    """

    def __post_init__(self) -> None:
        self.sources = as_modules(self.sources)
        super().__post_init__()


def as_modules(given: Any) -> Any:
    """A mix's sources, or stages. A checkpoint gives each as a dict."""
    if isinstance(given, Sequence) and any(isinstance(own, Mapping) for own in given):
        return [_rebuilt(own) if isinstance(own, Mapping) else own for own in given]
    return given


def _rebuilt(source: Mapping[str, Any]) -> BaseDataModule:
    """A checkpoint is data, so it may name only the classes of this file."""
    kind = globals().get(str(source.get("class_path")).removeprefix("datamodules."))
    if not (isinstance(kind, type) and issubclass(kind, BaseDataModule)):
        raise DataError(
            f"The source {source.get('class_path')} is not one of this package's DataModules. "
            "Pass the DataModules themselves, as sources=[...] or stages=[...]."
        )
    return kind(**source.get("init_args", {}))
