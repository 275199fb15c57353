"""How a run answers a scheduler's signals."""

import signal
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException


def give_exit_status(exception: BaseException) -> None:
    """Lightning exits with 0 after SIGTERM, which a scheduler takes for a finished job."""
    if isinstance(exception, SIGTERMException):
        exception.code = 128 + signal.SIGTERM


class SignalsBetweenSteps(Callback):
    """Has all ranks act on a signal together, before the next step.

    Lightning's handlers run wherever the signal finds them. That can be inside a collective, where
    ranks then wait for ever, or halfway through a step, where no checkpoint resumes exactly.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._received: set[int] = set()
        self._handlers: dict[int, Callable[..., object]] = {signal.SIGTERM: _stop}
        cluster = getattr(trainer.strategy, "cluster_environment", None) or SLURMEnvironment()
        if isinstance(cluster, SLURMEnvironment) and (number := cluster.requeue_signal):
            save_and_requeue = signal.getsignal(number)
            if callable(save_and_requeue):
                self._handlers = {number: save_and_requeue, **self._handlers}
        for handled in self._handlers:  # Lightning puts the earlier handlers back at its end
            signal.signal(handled, lambda number, _: self._received.add(number))

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.fit_loop.batch_idx % trainer.accumulate_grad_batches:
            return  # a checkpoint would lose the gradients so far
        received = [number in self._received for number in self._handlers]
        if trainer.world_size > 1:
            own = torch.tensor(received, dtype=torch.int32, device=trainer.strategy.root_device)
            received = trainer.strategy.reduce(own, reduce_op="sum").tolist()
        for (number, handler), anywhere in zip(self._handlers.items(), received, strict=True):
            if anywhere:
                self._received.discard(number)
                handler(number, None)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        give_exit_status(exception)


def _stop(*_: object) -> None:
    raise SIGTERMException
