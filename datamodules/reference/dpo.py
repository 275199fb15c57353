"""Diffusion-DPO (Wallace et al., 2023) for the flow model."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from datamodules.errors import DataError, gist
from datamodules.reference.flow import FlowMatching, draw_noise, flow_error
from t2i_tokenizers.checkpoints import read_checkpoint


class DiffusionDPO(FlowMatching):
    """Learns to fit winners better, and losers worse, than a frozen reference does.

    Args:
        width: Channels in the network.
        lr: AdamW's learning rate.
        channels: Channels in the data. By default, those of the DataModule's latents, or 3.
        beta: How strongly the model is held to the reference.
        pretrained: A FlowMatching checkpoint, as the start and the reference. Else both are random.
    """

    measures = ("accuracy",)
    inputs = ("latents_win", "images_win")

    def __init__(
        self,
        *,
        width: int = 48,
        lr: float = 3e-4,
        channels: int | None = None,
        beta: float = 50.0,
        pretrained: str | None = None,
    ) -> None:
        super().__init__(width=width, lr=lr, channels=channels)
        self.save_hyperparameters()

    def configure_model(self) -> None:
        super().configure_model()
        if hasattr(self, "reference"):
            return
        if path := self.hparams["pretrained"]:
            weights = read_checkpoint(Path(path)).get("state_dict", {})
            own = {
                k.removeprefix("denoiser."): v
                for k, v in weights.items()
                if k.startswith("denoiser.")
            }
            try:
                self.denoiser.load_state_dict(own)
            except RuntimeError as error:
                raise DataError(
                    f"{path} is not a FlowMatching of this width and channels ({gist(error)})."
                ) from error
        self.reference = copy.deepcopy(self.denoiser).requires_grad_(False)

    def measure(self, batch: dict[str, Any], generator: torch.Generator) -> dict[str, Tensor]:
        winners = self.data(batch, *self.inputs)
        losers = self.data(batch, "latents_lose", "images_lose")
        shared = (*draw_noise(winners, generator), batch)
        win, lose = (
            flow_error(self.reference, data, *shared) - flow_error(self.denoiser, data, *shared)
            for data in (winners, losers)
        )
        margin = self.hparams["beta"] * (win - lose)
        return {"loss": -F.logsigmoid(margin), "accuracy": (margin.sign() + 1) / 2}
