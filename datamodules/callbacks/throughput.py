"""Is the GPU waiting? Logs the pace of the data, and the share of time spent waiting for it."""

import logging
import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.callbacks.vqgan import vocab_size
from datamodules.errors import require
from datamodules.load.batch import image_suffixes
from datamodules.runtime.fetcher import BatchFetcher
from datamodules.runtime.loaders import TrainLoader

log = logging.getLogger(__name__)

_BOTTLENECK = 0.3  # the share of waiting that earns a hint


class ThroughputCallback(Callback):
    """Logs rank 0's `data/*` metrics to the Trainer's loggers.

    They are samples_per_second (rank 0's, times the ranks that get different data), wait_share,
    bad_records and, where batches have image tokens, codebook_usage. The device is only read when
    they are logged.

    Args:
        every_n_steps: Batches in each measurement. By default, the Trainer's log_every_n_steps.
    """

    def __init__(self, *, every_n_steps: int | None = None) -> None:
        require(
            every_n_steps is None or every_n_steps > 0, "every_n_steps", every_n_steps, "above 0"
        )
        self.every_n_steps, self._hinted = every_n_steps, False
        self._fetcher: BatchFetcher | None = None  # the one that is being measured

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        codes = vocab_size(trainer) or 0
        self._used = torch.zeros(codes, dtype=torch.bool, device=pl_module.device)
        self._fetcher = None
        self._batches = self._samples = 0

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fetcher:
            self._began += time.perf_counter() - self._paused

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not isinstance(trainer.train_dataloader, TrainLoader) or not trainer.is_global_zero:
            return
        fetcher = trainer.train_dataloader.fetcher
        if self._fetcher != fetcher:  # its first batch pays for starting the workers
            self._begin(fetcher)
            return
        self._batches += 1
        self._samples += len(batch["indices"])
        if len(self._used):
            for suffix in image_suffixes(batch, "image_tokens"):
                self._used.index_fill_(0, batch["image_tokens" + suffix].flatten(), True)
        if self._batches >= (self.every_n_steps or trainer.log_every_n_steps or 50):  # type: ignore[attr-defined]
            self._report(trainer, fetcher)
            self._begin(fetcher)

    def _begin(self, fetcher: BatchFetcher) -> None:
        self._fetcher, self._batches, self._samples = fetcher, 0, 0
        self._began, self._waited = time.perf_counter(), fetcher.seconds_waited
        self._used.zero_()

    def _report(self, trainer: Trainer, fetcher: BatchFetcher) -> None:
        seconds = time.perf_counter() - self._began
        waiting = (fetcher.seconds_waited - self._waited) / seconds
        metrics = {
            "data/samples_per_second": self._samples * fetcher.placement.world_size / seconds,
            "data/wait_share": waiting,
            "data/bad_records": float(fetcher.bad_records.count),
        }
        if len(self._used):
            metrics["data/codebook_usage"] = self._used.float().mean().item()
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step - 1)
        if waiting > _BOTTLENECK and not self._hinted:
            self._hinted = True
            log.warning(
                f"Data is the bottleneck: {waiting:.0%} of the time goes to waiting for it. Give "
                "each rank more cores and num_workers, move the data to a faster disk, or train "
                "from a store made by `t2i pack`."
            )
