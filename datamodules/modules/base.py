"""What all DataModules share: splits, loaders, sharding and resume."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, replace
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule

from datamodules.batch import ROLES
from datamodules.errors import DataError, require
from datamodules.load.cores import core_count
from datamodules.load.split import Split
from datamodules.load.workers import Workers
from datamodules.modules import ranks
from datamodules.modules.budget import Budget
from datamodules.modules.loaders import EvalLoader, Feed, OwnProgress, StepLoader, TrainLoader
from datamodules.modules.options import with_options
from datamodules.modules.position import Position, Run, fingerprint
from datamodules.modules.progress import TrainerProgress
from datamodules.modules.selection import select
from datamodules.plan.pool import Batching
from datamodules.plan.schedules import Schedule, SingleSchedule
from datamodules.plan.steps import Step
from t2i_tokenizers.pixels import normalize

_MOST_PROCESSES, _MOST_THREADS = 16, 4
_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "batch_size": (Integral, lambda n: n > 0, "a whole number above 0"),
    "num_workers": (Integral, lambda n: n >= 0, "None, or 0 or more"),
    "seed": (Integral, lambda n: True, "a whole number"),
    "null_text_ratio": (Real, lambda share: 0 <= share <= 1, "from 0 to 1"),
    "max_bad_fraction": (Real, lambda share: 0 <= share <= 1, "from 0 to 1"),
    "val_fraction": (Real, lambda share: 0 <= share < 1, "from 0 to below 1"),
}


class Splits(NamedTuple):
    """By source. Only a mix has more than one."""

    train: dict[int, Split]
    val: dict[int, Split]


@with_options
class BaseDataModule(LightningDataModule):
    """Subclasses say how to open their data, in `_open`.

    Args:
        batch_size: Records in a batch, on each rank.
        num_workers: Worker processes for each rank. None chooses; 0 loads in the main process.
        seed: Decides the order, crops, flips, captions, text dropout and latent noise.
        null_text_ratio: The share of training prompts replaced by the empty one.
        val_fraction: The share of the training data held out for validation.
        max_bad_fraction: The share of unreadable records past which the job stops.
        exclude: Files to leave out: a list of names, or a file with one on each line.
        on_data_change: What to do when a checkpoint was made with other data, buckets or seed.
    """

    _: KW_ONLY
    batch_size: int = 16
    num_workers: int | None = None
    seed: int = 0
    null_text_ratio: float = 0.0
    val_fraction: float = 0.0
    max_bad_fraction: float = 0.01
    exclude: str | Path | Sequence[str | Path] | None = None
    on_data_change: Literal["refuse", "restart"] = "refuse"

    _is_mix = False

    def __post_init__(self) -> None:
        super().__init__()
        for name, (kind, holds, wanted) in _RANGES.items():
            value, default = getattr(self, name), getattr(type(self), name)
            sound = default is None if value is None else isinstance(value, kind) and holds(value)
            require(sound, name, value, wanted)
            if isinstance(value, Integral):  # numpy's would not load with weights_only=True
                setattr(self, name, int(value))
        change = self.on_data_change
        require(change in ("refuse", "restart"), "on_data_change", change, '"refuse" or "restart"')
        self._own_progress, self._budget = OwnProgress(), Budget()
        self._cores, self._agreed = core_count(), False
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_feeds"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _feeds=weakref.WeakSet())

    def _open(self) -> tuple[Split | None, Split | None]:
        """All of the training data, and of the validation data."""
        raise NotImplementedError

    def prepare_data(self) -> None:
        """Builds any index now: Lightning lets the other ranks wait here without a time limit."""
        with suppress(DataError):  # `setup` raises it, on all ranks together
            _ = self._splits

    def setup(self, stage: str = "fit") -> None:
        if not self._agreed:
            self._cores, self._agreed = ranks.agree(self._description), ranks.is_distributed()
        if stage == "fit":
            self._schedule()
        if self._is_fitting():
            TrainerProgress.attach(self.trainer, self._run)

    def teardown(self, stage: str = "fit") -> None:
        for feed in self._feeds:
            feed.workers.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def plan(self, epoch: int = 0, world_size: int = 1) -> Sequence[Step]:
        """The steps of an epoch. Each has `indices`, a row for each rank, and `size`."""
        require(epoch >= 0, "epoch", epoch, "0 or more")
        require(world_size > 0, "world_size", world_size, "above 0")
        return self._schedule().epoch(epoch, self._batching(world_size))

    def train_dataloader(self) -> TrainLoader:
        run = self._run()
        _ = run.steps_per_epoch  # too little data is an error now, not at the first batch
        progress = TrainerProgress.of(self.trainer) if self._is_fitting() else None
        feed = self._feed(self._splits.train, training=True)
        return TrainLoader(feed, run, progress or self._own_progress)

    def val_dataloader(self) -> EvalLoader | list[EvalLoader]:
        if not self._splits.val and self._is_fitting():
            warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
        elif not self._splits.val and self._is_running():
            raise DataError("There is no validation data. Give some, or set val_fraction.")
        return self._sweeps(self._splits.val)

    def test_dataloader(self) -> EvalLoader | list[EvalLoader]:
        return self.val_dataloader()

    def predict_dataloader(self) -> EvalLoader | list[EvalLoader]:
        """The validation data, or else each training record once."""
        return self._sweeps(self._splits.val or self._splits.train)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """Pixels cross to the device as bytes, and become floats in [-1, 1] there."""
        for key in ("images" + role for role in ROLES):
            if key in batch and batch[key].dtype == torch.uint8:
                batch[key] = normalize(batch[key])
                if self.trainer:
                    batch[key] = self.trainer.precision_plugin.convert_input(batch[key])
        return batch

    def state_dict(self) -> dict[str, Any]:
        if progress := TrainerProgress.of(self.trainer):  # of the data that it trained on
            return progress.run().save(progress.reached())
        return {} if self.trainer else self._run().save(self._own_progress.reached())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not self._is_running():  # else TrainerProgress does it, with Lightning's counters
            self._own_progress.move_to(self._run().restore(state_dict) or Position())

    @cached_property
    def _splits(self) -> Splits:
        splits = select(*self._open(), self.exclude, self.val_fraction)
        names = ("seed", "null_text_ratio", "max_bad_fraction")
        settings = {name: getattr(self, name) for name in names}
        return Splits(*({0: replace(split, **settings)} if split else {} for split in splits))

    def _schedule(self) -> Schedule:
        if not self._splits.train:
            raise DataError(
                f"{self._splits.val[0].source.name} is validation data, and there is no training "
                "data beside it. Add some, or set val_fraction to train on a part of it."
            )
        return SingleSchedule([self._splits.train[0].pool], self.seed)

    def _batching(self, world_size: int) -> Batching:
        return Batching(self.batch_size, world_size)

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        return fingerprint(list(self._splits.train.values())) | {"seed": self.seed}

    def _description(self) -> dict[str, Any]:
        """What all ranks must agree on."""
        val = fingerprint(list(self._splits.val.values()))
        batch = {"batch": str(self._batching(1))}
        return self._fingerprint | batch | {f"validation {k}": value for k, value in val.items()}

    def _run(self) -> Run:
        batching, restart = self._batching(self._place()[1]), self.on_data_change == "restart"
        return Run(self._schedule(), batching, self._fingerprint, restart)

    def _place(self) -> tuple[int, int]:
        """(rank, ranks), among those that get different data."""
        if self.trainer and (shards := self.trainer.distributed_sampler_kwargs):
            return shards["rank"], shards["num_replicas"]
        return (dist.get_rank(), dist.get_world_size()) if ranks.is_distributed() else (0, 1)

    def _sweeps(self, splits: dict[int, Split]) -> EvalLoader | list[EvalLoader]:
        batching = self._batching(self._place()[1])
        loaders = [
            EvalLoader(self._feed({n: split}, False), split.pool.sweep(batching).marked(source=n))
            for n, split in splits.items()
        ]
        return loaders[0] if len(loaders) == 1 else loaders

    def _feed(self, splits: dict[int, Split], training: bool) -> Feed:
        load = StepLoader(splits, self._place()[0], training, self._is_mix)
        count, processes = self.num_workers, True
        if count is None:
            processes = any(split.build.heavy for split in splits.values())
            count = min(self._cores, _MOST_PROCESSES if processes else _MOST_THREADS)
        feed = Feed(splits, Workers(load, count, processes, self._pinning_device()), self._budget)
        self._feeds.add(feed)
        return feed

    def _pinning_device(self) -> torch.device | None:
        if self.trainer:
            device = self.trainer.strategy.root_device
            return device if device.type == "cuda" else None
        return (
            torch.device("cuda", torch.cuda.current_device())
            if torch.cuda.is_initialized()
            else None
        )

    def _is_running(self) -> bool:
        return self.trainer is not None and self.trainer.state.status == "running"

    def _is_fitting(self) -> bool:
        return self._is_running() and self.trainer is not None and self.trainer.state.fn == "fit"
