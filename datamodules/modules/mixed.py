"""Several DataModules' data in one stream."""

import copy
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from itertools import combinations
from typing import Any

import torch

from datamodules.errors import DataError, require
from datamodules.load.split import Split
from datamodules.modules.base import BaseDataModule, Splits
from datamodules.modules.options import with_options
from datamodules.plan.schedules import MixedSchedule, Schedule

_PASSED_ON = ("null_text_ratio", "val_fraction", "max_bad_fraction", "exclude")


def _from_sources(name: str) -> property:
    def find(mix: "MixedDataModule") -> Any:
        values = [getattr(source, name, None) for source in mix._sources]
        return next((v for v in values if torch.is_tensor(v) or v), values[0])

    return property(find)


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
    null_text_ratio: float | None = None  # type: ignore[assignment]
    val_fraction: float | None = None  # type: ignore[assignment]
    max_bad_fraction: float | None = None  # type: ignore[assignment]

    _is_mix = True

    # Each is that of the first source that has it, or None.
    latent_shape = _from_sources("latent_shape")
    latent_scale = _from_sources("latent_scale")
    vocab_size = _from_sources("vocab_size")
    empty_context = _from_sources("empty_context")
    preview_prompts = _from_sources("preview_prompts")
    preview_contexts = _from_sources("preview_contexts")
    prompt_tokenizer = _from_sources("prompt_tokenizer")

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

    @cached_property
    def _sources(self) -> list[BaseDataModule]:
        """Copies, with the mix's settings."""
        settings = {n: value for n in _PASSED_ON if (value := getattr(self, n)) is not None}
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
        _check_agreement(list(splits.train.values()))
        return splits

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        shares = [round(weight / sum(self.weights), 9) for weight in self.weights]
        return super()._fingerprint | {"weights": " + ".join(map(str, shares))}

    def _schedule(self) -> Schedule:
        pools = [split.pool for split in self._splits.train.values()]
        return MixedSchedule(pools, self.seed, self.weights)


def _check_agreement(splits: list[Split]) -> None:
    forms, meanings = list(map(_form, splits)), [split.build.meanings() for split in splits]
    for one, other in combinations(range(len(splits)), 2):
        if forms[one] != forms[other]:
            first, second = (
                ", ".join(sorted(forms[a] - forms[b])) or "nothing"
                for a, b in ((one, other), (other, one))
            )
            raise DataError(
                f"The sources' batch keys do not agree: only source {one} has {first}, and only "
                f"source {other} has {second}. Give them the same kind of data and the same "
                "tokenizer, or pack them with the same encoders."
            )
        for name, value in meanings[one].items():
            if meanings[other].get(name, value) != value:
                raise DataError(
                    f"The numbers of sources {one} and {other} mean different things. Give them "
                    f"the same {name}."
                )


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
