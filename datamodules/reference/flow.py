"""Text-conditioned flow matching, on latents if the batch has them and else on pixels."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from datamodules.callbacks.encoding import EncodeCallback
from datamodules.errors import DataError
from datamodules.modules.progress import callbacks_of
from datamodules.reference.base import ReferenceModel
from datamodules.reference.networks import Denoiser
from datamodules.tools.pictures import false_colour
from t2i_tokenizers.vae import VAEEncoder


class FlowMatching(ReferenceModel):
    """A rectified flow from noise, at time 0, to data, at time 1.

    Args:
        width: Channels in the network.
        lr: AdamW's learning rate.
        channels: Channels in the data. By default, those of the DataModule's latents, or 3.
    """

    measures: tuple[str, ...] = ()
    inputs = ("latents", "images")

    def __init__(self, *, width: int = 48, lr: float = 2e-3, channels: int | None = None) -> None:
        super().__init__(lr, *self.measures)
        self.save_hyperparameters()

    def configure_model(self) -> None:
        if self.hparams["channels"] is None:
            shape = getattr(self.trainer.datamodule, "latent_shape", None)  # type: ignore[attr-defined]
            self.hparams["channels"] = shape[0] if shape else _encoded_channels(self.trainer) or 3
        if not hasattr(self, "denoiser"):
            self.denoiser = Denoiser(self.hparams["channels"], self.hparams["width"])

    def measure(self, batch: dict[str, Any], generator: torch.Generator) -> dict[str, Tensor]:
        data = self.data(batch, *self.inputs)
        return {"loss": flow_error(self.denoiser, data, *draw_noise(data, generator), batch)}

    def sample(self, batch: dict[str, Any], steps: int = 20) -> Tensor:
        like = next((batch[key] for key in self.inputs if key in batch), None)
        if like is None:  # prompts alone
            shape = (len(batch["indices"]), self.hparams["channels"], 32, 32)
            like = self.denoiser.head.weight.new_empty(shape)
        like = like.to(self.denoiser.head.weight.dtype)
        x, _ = draw_noise(like, torch.Generator().manual_seed(int(batch["indices"][0])))
        for step in range(steps):
            x = x + self.denoiser(x, x.new_full((len(x),), step / steps), batch) / steps
        return (x.float() + 1) / 2 if x.shape[1] == 3 else false_colour(x)

    def data(self, batch: dict[str, Any], *keys: str) -> Tensor:
        data = self.need(batch, *keys)
        if data.shape[1] != self.hparams["channels"]:
            raise DataError(
                f"The data has {data.shape[1]} channels, and the model "
                f"{self.hparams['channels']}. Set --model.channels {data.shape[1]}."
            )
        return data.to(self.denoiser.head.weight.dtype)  # keep_dtype may give another


def _encoded_channels(trainer: Trainer) -> int | None:
    """Of the latents that a callback makes."""
    parts = (part for own in callbacks_of(trainer, EncodeCallback) for part in own.encoder.parts)
    return next(
        (part.describe()["channels"] for part in parts if isinstance(part, VAEEncoder)), None
    )


def draw_noise(like: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """(noise, time) for each record."""
    noise = torch.randn(like.shape, generator=generator, dtype=torch.float32)
    time = torch.randn(len(like), generator=generator, dtype=torch.float32).sub(0.5).sigmoid()
    return noise.to(like), time.to(like)


def flow_error(denoiser: Denoiser, data: Tensor, noise: Tensor, time: Tensor, batch: Any) -> Tensor:
    """Each record's squared error in the velocity, at `time` on the line from noise to data."""
    velocity = denoiser(torch.lerp(noise, data, time.view(-1, 1, 1, 1)), time, batch)
    return (velocity - (data - noise)).float().square().flatten(1).mean(1)
