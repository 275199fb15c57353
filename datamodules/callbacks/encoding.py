"""Runs an image encoder on each batch, on the device, just before the step."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.datasets.base import Dataset
from datamodules.load.batch import image_suffixes, is_mask, missing_key
from datamodules.modules.base import BaseDataModule
from datamodules.modules.progress import step_takes_iterator
from t2i_tokenizers.encoder import Encoder


def dataset_of(trainer: Trainer) -> Dataset | None:
    data = getattr(trainer, "datamodule", None)
    return data.open_dataset() if isinstance(data, BaseDataModule) else None


class EncodingCallback(Callback):
    """The encoder belongs to the callback, so it is in neither the checkpoint nor DDP's wrapper."""

    chunk_size: int | None = None  # images encoded at once
    keep_images = True
    _may_lack_images = False

    @property
    def encoder(self) -> Encoder:
        raise NotImplementedError

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.encoder.to(trainer.strategy.root_device)
        self._may_lack_images = stage == "predict"  # it is then there to decode
        if dataset := dataset_of(trainer):
            dataset.check_stride(self.encoder.stride, self.encoder.kind.upper())

    def encode_batch(self, batch: Any) -> None:
        suffixes = [own for own in image_suffixes(batch) if not is_mask(batch["images" + own])]
        is_encoded = all(image_suffixes(batch, name) for name in self.encoder.gives)
        if not suffixes and not is_encoded and not self._may_lack_images:
            raise missing_key(batch, type(self).__name__, "images")
        for suffix in suffixes:
            images = batch["images" + suffix] if self.keep_images else batch.pop("images" + suffix)
            chunks = images.split(self.chunk_size or len(images))
            results = [self.encoder.encode({"images": chunk}) for chunk in chunks]
            for name in self.encoder.gives:
                batch[name + suffix] = torch.cat([result[name] for result in results])

    def _before_step(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        if not step_takes_iterator(trainer):  # else the DataModule calls, as each is fetched
            self.encode_batch(batch)

    on_train_batch_start = on_validation_batch_start = _before_step
    on_test_batch_start = on_predict_batch_start = _before_step
