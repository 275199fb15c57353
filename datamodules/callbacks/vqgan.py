"""VQGAN tokens, made on the device just before each step."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.batch import ROLES, missing_key
from datamodules.errors import require
from datamodules.modules.base import BaseDataModule
from t2i_tokenizers.pixels import to_bytes
from t2i_tokenizers.vqgan import DTYPES, VQGAN


class VQGANTokenizationCallback(Callback):
    """Adds `image_tokens` to each batch, or `image_tokens_win` and `image_tokens_lose`.

    The VQGAN belongs to the callback, so it is in neither the checkpoint nor the DDP wrapper.

    Args:
        checkpoint: A taming or ldm checkpoint, or a diffusers VQModel's folder or hub name.
        config: Its YAML. By default, the one beside the checkpoint.
        precision: The encoder's own, whatever the Trainer's: 32, bf16 or 16.
        chunk_size: Images encoded at once, to bound memory. By default, the batch.
        keep_images: Whether the images stay in the batch.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        config: str | Path | Mapping[str, Any] | None = None,
        *,
        precision: str | int = "32",
        chunk_size: int | None = None,
        keep_images: bool = True,
    ) -> None:
        require(str(precision) in DTYPES, "precision", precision, f"one of {', '.join(DTYPES)}")
        require(chunk_size is None or chunk_size > 0, "chunk_size", chunk_size, "None, or above 0")
        self.checkpoint, self.config, self.precision = checkpoint, config, str(precision)
        self.chunk_size, self.keep_images = chunk_size, keep_images

    @cached_property
    def vqgan(self) -> VQGAN:
        return VQGAN.load(self.checkpoint, self.config)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.vqgan.to(trainer.strategy.root_device)
        data = getattr(trainer, "datamodule", None)
        if isinstance(data, BaseDataModule):
            for split in (*data._splits.train.values(), *data._splits.val.values()):
                split.pool.buckets.check_stride(self.vqgan.downsample, "VQGAN")

    def _tokenize(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        roles = [role for role in ROLES if "images" + role in batch]
        if not roles and not any("image_tokens" + role in batch for role in ROLES):
            raise missing_key(batch, type(self).__name__, "images")
        for role in roles:
            images = batch["images" + role] if self.keep_images else batch.pop("images" + role)
            if images.dtype in (torch.bfloat16, torch.float16):  # undo the Trainer's rounding
                images = to_bytes(images)
            chunks = images.split(self.chunk_size or len(images))
            tokens = [self.vqgan.encode(chunk, precision=self.precision) for chunk in chunks]  # type: ignore[arg-type]
            batch["image_tokens" + role] = torch.cat(tokens)

    on_train_batch_start = on_validation_batch_start = _tokenize
    on_test_batch_start = on_predict_batch_start = _tokenize


def find_vqgan(trainer: Any) -> VQGAN | None:
    callbacks = (each for each in trainer.callbacks if isinstance(each, VQGANTokenizationCallback))
    return next((callback.vqgan for callback in callbacks), None)


def vocab_size(trainer: Any) -> int | None:
    """The number of image codes in this Trainer's batches: from a packed store, or a VQGAN."""
    vqgan = find_vqgan(trainer)
    return getattr(trainer.datamodule, "vocab_size", None) or (vqgan.vocab_size if vqgan else None)
