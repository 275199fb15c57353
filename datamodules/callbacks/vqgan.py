"""VQGAN tokens, made on the device just before each step."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from datamodules.callbacks.encoding import EncodeCallback
from datamodules.errors import require
from datamodules.modules.progress import callbacks_of
from t2i_tokenizers.vqgan import DTYPES, VQGAN
from t2i_tokenizers.vqgan_encoder import VQGANEncoder


class VQGANTokenizationCallback(EncodeCallback):
    """Adds `image_tokens` to each batch, or `image_tokens_win` and `image_tokens_lose`.

    The VQGAN belongs to the callback, so it is in neither the checkpoint nor the DDP wrapper.

    Args:
        checkpoint: A taming, ldm or LlamaGen checkpoint; or a diffusers VQModel, Janus or Emu3.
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
        super().__init__(None, chunk_size=chunk_size, keep_images=keep_images)
        self.checkpoint, self.config, self.precision = checkpoint, config, str(precision)

    @cached_property
    def vqgan(self) -> VQGAN:
        return VQGAN.load(self.checkpoint, self.config)

    @cached_property
    def encoder(self) -> VQGANEncoder:
        return VQGANEncoder(str(self.checkpoint), self.vqgan, self.precision)  # type: ignore[arg-type]


def find_vqgan(trainer: Trainer) -> VQGAN | None:
    return next((each.vqgan for each in callbacks_of(trainer, VQGANTokenizationCallback)), None)


def vocab_size(trainer: Trainer) -> int | None:
    """The number of image codes in this Trainer's batches: from a packed store, or a VQGAN."""
    stored = getattr(getattr(trainer, "datamodule", None), "vocab_size", None)
    vqgan = find_vqgan(trainer)
    return stored or (vqgan.vocab_size if vqgan else None)
