"""Several DataModules' data in one stream."""

import copy
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any

import torch

from datamodules.errors import DataError, require
from datamodules.load.split import Split
from datamodules.modules.base import BaseDataModule, Splits
from datamodules.modules.options import with_options
from datamodules.plan.schedules import MixedSchedule, Schedule

_PASSED_ON = ("null_text_ratio", "val_fraction", "max_bad_fraction", "exclude")


@with_options
class MixedDataModule(BaseDataModule):
    """Sources by weight. Each batch comes from one of them, and `batch["source"]` says which.

    The mix's seed and workers apply to all. null_text_ratio, val_fraction, max_bad_fraction and
    exclude are each source's own, unless they are set here.

    Args:
        sources: DataModules whose batches have the same keys.
        weights: Their shares of the steps, on any scale.
        batch_size: Records in a batch, on each rank. By default, that of the sources.
    """

    sources: Sequence[BaseDataModule]
    weights: Sequence[float]
    _: KW_ONLY
    batch_size: int | None = None  # type: ignore[assignment]

    _is_mix = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for source in self.sources:
            simple = isinstance(source, BaseDataModule) and not source._is_mix
            require(simple, "Each source", source, "a DataModule of this package, and no mix")
            budget = source._batching(1).pixels_per_batch
            require(budget is None, "In a mix, pixels_per_batch", budget, "unset, for equal shares")
        positive = all(0 < weight < math.inf for weight in self.weights)
        matching = positive and 0 < len(self.sources) == len(self.weights)
        require(matching, "weights", self.weights, "a number above 0 for each source")
        if self.batch_size is None:
            sizes = {source.batch_size for source in self.sources}
            require(len(sizes) == 1, "batch_size", None, f"set, since the sources' are {sizes}")
            self.batch_size = sizes.pop()

    @property
    def latent_shape(self) -> tuple[int, ...] | None:
        """The first source's."""
        return getattr(self._sources[0], "latent_shape", None)

    @property
    def vocab_size(self) -> int | None:
        """The first source's."""
        return getattr(self._sources[0], "vocab_size", None)

    @cached_property
    def _sources(self) -> list[BaseDataModule]:
        """Copies, with the mix's settings."""
        settings = {name: getattr(self, name) for name in _PASSED_ON}
        settings = {
            k: value for k, value in settings.items() if value != getattr(BaseDataModule, k)
        }
        copies = [copy.copy(source) for source in self.sources]
        for source in copies:
            vars(source).pop("_splits", None)
            vars(source).update(settings, seed=self.seed)
        return copies

    @cached_property
    def _splits(self) -> Splits:
        splits = Splits({}, {})
        for number, source in enumerate(self._sources):
            source._schedule()  # refuses a source with no training data
            splits.train[number] = source._splits.train[0]
            if source._splits.val:
                splits.val[number] = source._splits.val[0]
        forms = [_form(split) for split in splits.train.values()]
        for number, form in enumerate(forms):
            if form != forms[0]:
                only = [
                    ", ".join(sorted(a - b)) or "nothing"
                    for a, b in ((forms[0], form), (form, forms[0]))
                ]
                raise DataError(
                    f"The sources' batch keys do not agree: only source 0 has {only[0]}, and only "
                    f"source {number} has {only[1]}. Give them the same kind of data and the same "
                    "tokenizer, or pack them with the same encoders."
                )
        builders = [split.build for split in splits.train.values()]
        tokenizers = filter(None, (getattr(builder, "tokenizer", None) for builder in builders))
        if len({frozenset(each.tokenizer.get_vocab().items()) for each in tokenizers}) > 1:
            raise DataError("The sources' ids mean different things. Give them the same tokenizer.")
        scalings = {getattr(builder, "latent_scaling", None) for builder in builders}
        if len(scalings) > 1 and any(key.startswith("latents") for key in forms[0]):
            raise DataError(f"The sources' latents differ in (scale, shift): {scalings}. Set one.")
        return splits

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        shares = [round(weight / sum(self.weights), 9) for weight in self.weights]
        return super()._fingerprint | {"weights": " + ".join(map(str, shares))}

    def _schedule(self) -> Schedule:
        pools = [split.pool for split in self._splits.train.values()]
        return MixedSchedule(pools, self.seed, self.weights)


def _form(split: Split) -> set[str]:
    """The keys of a split's batches, with the widths that one model depends on."""
    batch, _ = split.load(split.alone(split.pool.records[0]), 0, training=True)
    widths = {"text_embeds": -1, "latents": 1, "latents_win": 1}
    return {
        f"{key} ({value.shape[widths[key]]} wide)"
        if torch.is_tensor(value) and key in widths
        else key
        for key, value in batch.items()
    }
