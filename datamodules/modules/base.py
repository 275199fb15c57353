"""What all DataModules share: Lightning's hooks, each answered by the dataset."""

import inspect
import warnings
import weakref
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeGuard

import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningDataModule

from datamodules.datasets.base import Dataset, Options, Splits
from datamodules.datasets.crops import log_worst_crop
from datamodules.datasets.description import describe, log_splits
from datamodules.datasets.split import Split
from datamodules.datasets.stages import Stages
from datamodules.datasets.stream import TrainingStream
from datamodules.errors import DataError, require
from datamodules.io.notices import notice
from datamodules.io.urls import hide_in_options
from datamodules.load.batch import DRAWS, Batch, image_suffixes, is_mask
from datamodules.load.rows import rows_if_repeated
from datamodules.modules.changed_options import OptionWatch, refuse_without_changes
from datamodules.modules.hyperparameters import as_plain, refuse_left_out
from datamodules.modules.loaders import LightningTrainLoader, TrialLoader
from datamodules.modules.progress import (
    TrainerProgress,
    as_for_a_step,
    callbacks_of,
    has_batch_size_finder,
    step_takes_iterator,
)
from datamodules.modules.signals import give_exit_status
from datamodules.plan.steps import Step
from datamodules.runtime import ranks
from datamodules.runtime.bad_records import BadRecordCounter
from datamodules.runtime.cores import core_count
from datamodules.runtime.fetcher import BatchFetcher, Placement
from datamodules.runtime.loaders import EvalLoader, TrainLoader
from datamodules.runtime.progress import BATCHES, OwnProgress
from t2i_tokenizers.pixels import normalize


class BatchEncoder(Protocol):
    """A callback that adds keys to each batch."""

    @property
    def needs_draws(self) -> bool: ...

    def encode_batch(self, batch: Any) -> None: ...


def _is_encoder(callback: object) -> TypeGuard[BatchEncoder]:
    return hasattr(callback, "encode_batch")


class BaseDataModule(Options, LightningDataModule):
    """A subclass also inherits from one kind of options, which gives it its arguments."""

    def __post_init__(self) -> None:
        refuse_left_out(self.option_values())
        super().__post_init__()
        self._log_hyperparams = True
        self._opened: Dataset | None = None
        self._stage = 0  # the present one, of data that has several
        # For each stage, so that none of this is done twice.
        self._agreed_on: dict[int, Options] = {}  # the options under which the ranks compared data
        self._reported_on: dict[int, Options] = {}
        self._logged: dict[int, Splits] = {}
        self._option_watch = OptionWatch()
        self._own_progress: OwnProgress | None = None
        self._bad_records, self._cores = BadRecordCounter(), core_count()
        self._fetchers: weakref.WeakSet[BatchFetcher] = weakref.WeakSet()
        self._encoders: list[BatchEncoder] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_fetchers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _fetchers=weakref.WeakSet())

    def __str__(self) -> str:
        try:
            return f"{type(self).__name__}\n{describe(self.open_dataset())}"
        except DataError as error:
            return f"{type(self).__name__}, which cannot be opened: {error}"

    def open_dataset(self) -> Dataset:
        """The dataset under the options as they are now. It is opened again when they change."""
        if self._opened is None:
            self._opened = self.snapshot().open_dataset()
        elif self.changed_options(self._opened.options):
            self._opened = self._opened.under(self.snapshot())
        return self._opened

    def open_stages(self) -> Stages:
        return Stages([self.open_dataset()])

    def plan(self, epoch: int = 0, world_size: int = 1) -> Sequence[Step]:
        """The steps of an epoch. Each has `indices`, a row for each rank, and `size`."""
        require(epoch >= 0, "epoch", epoch, "0 or more")
        require(world_size > 0, "world_size", world_size, "above 0")
        return self.open_dataset().plan(epoch, world_size)

    # Setting up

    def prepare_data(self) -> None:
        """Builds any index now: Lightning lets the other ranks wait here without a time limit."""
        with suppress(DataError):  # `setup` raises it, on all ranks together
            for dataset in self.open_stages().datasets:
                # The ranks share the reading of these, in `setup`.
                if not (self.trainer and self.trainer.world_size > 1 and dataset.shards_to_share()):
                    _ = dataset.splits

    def setup(self, stage: str = "fit") -> None:
        for number, dataset in enumerate(self.open_stages().datasets):
            self._set_up(number, dataset, for_training=stage == "fit")
        if self.trainer and self._is_running():
            self._encoders = [
                each for each in callbacks_of(self.trainer, object) if _is_encoder(each)
            ]
            batching = self.open_dataset().options.batching(1)
            if (batching.pixels_per_batch or batching.by_source) and has_batch_size_finder(
                self.trainer
            ):
                raise DataError(
                    "scale_batch_size changes batch_size, which a mix's rows or "
                    "pixels_per_batch replaces. Run it without that, on your largest bucket alone, "
                    "and multiply its result by the bucket's pixels."
                )
        if self.trainer and self._is_fitting():
            self._option_watch = OptionWatch()
            TrainerProgress.attach(self.trainer, self._stream, self._go_on_from)

    def _set_up(self, number: int, dataset: Dataset, for_training: bool) -> None:
        if self._agreed_on.get(number) is not dataset.options:
            self._cores = ranks.agree(dataset)
            if ranks.is_distributed():
                self._agreed_on[number] = dataset.options
        if self._logged.get(number) is not dataset.splits:
            self._logged[number] = dataset.splits
            log_splits(dataset)
        if for_training and self._reported_on.get(number) is not dataset.options:
            _ = dataset.schedule  # refuses data with no training split
            self._reported_on[number] = dataset.options
            if (placement := self._placement()).rank == 0:
                log_worst_crop(dataset, placement.world_size)

    def teardown(self, stage: str = "fit") -> None:
        for fetcher in self._fetchers:
            fetcher.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()
        give_exit_status(exception)

    # Loaders

    def train_dataloader(self) -> TrainLoader:
        stream = self._stream()
        _ = stream.steps_per_epoch  # too little data is an error now, not at the first batch
        fetcher = self._fetcher(self.open_dataset().splits.train, training=True)
        if self.trainer is None or not self._is_fitting():
            loader = LightningTrainLoader(fetcher, stream, self._progress_in(stream))
            loader.after_loading = self._loader_after
            return loader
        if progress := TrainerProgress.of(self.trainer):
            self._option_watch.before_loader(self, self.trainer)
            return LightningTrainLoader(fetcher, stream, progress)
        return TrialLoader(fetcher, stream, self.trainer)  # the tuner has put the callbacks away

    def val_dataloader(self) -> EvalLoader | list[EvalLoader]:
        dataset = self.open_dataset()
        splits = dataset.splits.val
        if not splits and self._is_fitting():
            warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
        elif not splits and dataset.evaluates_on_everything:
            splits = dataset.splits.train
        elif not splits and self._is_running():
            raise DataError("There is no validation data. Give some, or set val_fraction.")
        return self._eval_loaders(splits)

    def test_dataloader(self) -> EvalLoader | list[EvalLoader]:
        dataset = self.open_dataset()
        if dataset.splits.test:
            return self._eval_loaders(dataset.splits.test)
        if dataset.splits.val and dataset.tests_on_validation:
            notice("A feature set has no test data, so val/ is scored, as its papers do.")
        elif not dataset.evaluates_on_everything:
            remedy = "To score the validation data, pass it as test=, or use validate."
            raise DataError(
                f"There is no test data. {remedy if dataset.splits.val else 'Give test=.'}"
            )
        return self.val_dataloader()

    def predict_dataloader(self) -> EvalLoader | list[EvalLoader]:
        """The validation data, or else the test data, or else each training record once."""
        splits = self.open_dataset().splits
        return self._eval_loaders(splits.val or splits.test or splits.train)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        """Pixels cross to the device as bytes. There images become [-1, 1], and masks [0, 1]."""
        if isinstance(batch, dict | list | tuple):  # a CombinedLoader's holds several
            for own in batch.values() if isinstance(batch, dict) else batch:
                if isinstance(own, dict) and "indices" in own:
                    BaseDataModule.on_after_batch_transfer(self, own)
        if not isinstance(batch, MutableMapping):
            return batch
        if references := batch.get("references"):
            batch["references"] = list(map(self._as_floats, references))
            batch["images_ref"] = batch["references"][0]
        for key in ["images" + suffix for suffix in image_suffixes(batch)]:
            batch[key] = self._as_floats(batch[key])
        if self.trainer and self._encoders and self._is_running() and "indices" in batch:
            # Their own hooks get no batch if the step fetches it, and none while the tuner runs.
            called = [] if step_takes_iterator(self.trainer) else callbacks_of(self.trainer, object)
            for encoder in self._encoders:
                if encoder not in called:
                    encoder.encode_batch(batch)
        return batch

    # Checkpoints and loggers

    def state_dict(self) -> dict[str, Any]:
        if progress := TrainerProgress.of(self.trainer):  # of the data that it trained on
            return self._option_watch.added_to(progress.state(), self, progress.steps_taken())
        if self.trainer:
            return {}
        return (self._own_progress or self._progress_in(self._stream())).state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not self._is_running():
            self._load_position(state_dict)
        elif not self._is_fitting():  # else TrainerProgress does it, with Lightning's counters
            self._go_on_from(state_dict, {}, None)  # for the hold-out that the run had

    @property
    def hparams(self) -> AttributeDict:
        """The options as they are now, unless a subclass has called `save_hyperparameters`."""
        saved = super().hparams
        if not super().hparams_initial:
            arguments = inspect.signature(type(self)).parameters
            options = hide_in_options(as_plain(self.option_values()))
            saved.update({name: value for name, value in options.items() if name in arguments})
        return saved  # type: ignore[return-value]

    @property
    def hparams_initial(self) -> AttributeDict:
        """What loggers get. Lightning refuses a name that the model has too; that gets a prefix."""
        if saved := super().hparams_initial:
            return AttributeDict(hide_in_options(saved))
        model = self.trainer.lightning_module if self.trainer else None
        taken = model.hparams_initial if model else {}
        options = hide_in_options(as_plain(self.option_values()))
        return AttributeDict({f"data.{n}" if n in taken else n: v for n, v in options.items()})

    def _as_floats(self, images: torch.Tensor) -> torch.Tensor:
        if images.dtype != torch.uint8:
            return images
        images = images.float() / 255 if is_mask(images) else normalize(images)
        return self.trainer.precision_plugin.convert_input(images) if self.trainer else images

    def _go_on_from(
        self, state: Mapping[str, Any], saved_options: Mapping[str, Any], steps_taken: int | None
    ) -> None:
        """`steps_taken` is None where they are not known, or training does not go on."""
        if steps_taken is not None:
            refuse_without_changes(state, self)
        self._opened = self.open_dataset().resumed(state, saved_options)

    def _loader_after(self, state: Mapping[str, Any]) -> TrainLoader:
        self._load_position(state)
        return BaseDataModule.train_dataloader(self)

    def _load_position(self, state: Mapping[str, Any]) -> None:
        self._go_on_from(state, {}, state.get(BATCHES))
        self._own_progress = self._own_progress or OwnProgress(self._stream())
        self._own_progress.load(state, self._stream())

    def _stream(self) -> TrainingStream:
        return self.open_stages().stream(self._stage, self._placement().world_size)

    def _progress_in(self, stream: TrainingStream) -> OwnProgress:
        self._own_progress = self._own_progress or OwnProgress(stream)
        self._own_progress.follow(stream)
        return self._own_progress

    def _eval_loaders(self, splits: dict[int, Split]) -> EvalLoader | list[EvalLoader]:
        """One for each source."""
        batching = self.open_dataset().options.batching(self._placement().world_size)
        loaders = [
            EvalLoader(
                self._fetcher({source: split}, training=False),
                split.records.in_order(batching.of_source(source)).marked(source=source),
                comes_again=self._is_fitting(),
            )
            for source, split in splits.items()
        ]
        return loaders[0] if len(loaders) == 1 else loaders

    def _fetcher(self, splits: dict[int, Split], training: bool) -> BatchFetcher:
        dataset, placement = self.open_dataset(), self._placement()
        fetcher = BatchFetcher(
            dataset,
            splits,
            training,
            placement,
            self._bad_records,
            partial(self._deliver, dataset.options.seed, placement.rank),
        )
        self._fetchers.add(fetcher)
        return fetcher

    def _deliver(self, seed: int, rank: int, batch: Batch, step: Step) -> Batch:
        if self.trainer is None or not self._is_running():
            return batch
        if any(encoder.needs_draws for encoder in self._encoders):
            batch[DRAWS] = (seed, step.epoch, rows_if_repeated(batch, step, rank))  # type: ignore[literal-required]
        return as_for_a_step(self.trainer, batch) if step_takes_iterator(self.trainer) else batch

    def _placement(self) -> Placement:
        (rank, world_size), device = ranks.place(), None
        if self.trainer:
            if shards := self.trainer.distributed_sampler_kwargs:
                rank, world_size = shards["rank"], shards["num_replicas"]
            if self.trainer.strategy.root_device.type == "cuda":
                device = self.trainer.strategy.root_device
        elif torch.cuda.is_initialized():
            device = torch.device("cuda", torch.cuda.current_device())
        if (replication := self.open_dataset().options.replication) > 1:
            rank, world_size = ranks.place()
            wanted = f"a divisor of the number of ranks, {world_size}"
            require(world_size % replication == 0, "replication", replication, wanted)
            rank, world_size = rank // replication, world_size // replication
        return Placement(rank, world_size, self._cores, device, self._float_type())

    def _float_type(self) -> torch.dtype | None:
        if self.trainer is None or not self._is_running():
            return None
        dtype = self.trainer.precision_plugin.convert_input(torch.zeros(1).float()).dtype
        return None if dtype == torch.float32 else dtype

    def _is_running(self) -> bool:
        return self.trainer is not None and self.trainer.state.status == "running"

    def _is_fitting(self) -> bool:
        return self._is_running() and self.trainer is not None and self.trainer.state.fn == "fit"
