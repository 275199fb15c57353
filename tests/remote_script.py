"""Two ranks with a cache each, as on two nodes: STAGE DATA STORAGE_OPTIONS START_METHOD."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

from lightning.pytorch import Callback

from datamodules import ImageTextDataModule
from helpers import RANDOM, fit


class Killer(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            trainer.save_checkpoint("at.ckpt")
        if trainer.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


class OwnHistory(Callback):
    """A checkpoint holds only the first rank's."""

    def on_train_start(self, trainer, module):
        if self.path(trainer).exists():
            module.seen = json.loads(self.path(trainer).read_text())[: trainer.global_step]

    def on_train_batch_end(self, trainer, module, *_):
        self.path(trainer).write_text(json.dumps(module.seen))
        trainer.strategy.barrier()

    def path(self, trainer):
        return Path(f"seen-{trainer.global_rank}.json")


if __name__ == "__main__":
    stage, train, storage, method = sys.argv[1:]
    multiprocessing.set_start_method(method)
    os.environ["T2I_CACHE_DIR"] = f"cache-{os.environ.get('LOCAL_RANK', 0)}"
    data = ImageTextDataModule(
        train, **RANDOM, batch_size=3, num_workers=1, storage_options=json.loads(storage)
    )
    callbacks = [OwnHistory(), *[Killer()] * (stage == "killed")]
    resume = "at.ckpt" if stage == "resumed" else None
    fit(data, resume, max_epochs=2, strategy="ddp", devices=2, callbacks=callbacks)
