"""Trains FLUX.1 Kontext's transformer on edits with any number of references.

t2i train --model flux_edit.FluxEdit --model.pipeline $KONTEXT --encode.pipeline $KONTEXT \
    --data edits.json --data.references edit_image
"""

import lightning
import torch
from diffusers import FluxTransformer2DModel
from torch.nn import functional as F

from datamodules import Batch


def as_sequence(latents: torch.Tensor, number: int) -> tuple[torch.Tensor, torch.Tensor]:
    """(patches, their places). The first axis of a place tells the images apart."""
    patches = F.pixel_unshuffle(latents, 2)
    rows, columns = map(torch.arange, patches.shape[2:])
    places = torch.cartesian_prod(torch.tensor([number]), rows, columns)
    return patches.flatten(2).mT, places.to(latents)


class FluxEdit(lightning.LightningModule):
    def __init__(self, pipeline: str, lr: float = 1e-5) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.transformer = FluxTransformer2DModel.from_pretrained(pipeline, subfolder="transformer")
        self.transformer.train()

    def training_step(self, batch: Batch) -> torch.Tensor:
        images, text = [batch["latents"], *batch["reference_latents"]], batch["text_embeds"]
        (data, *references), places = zip(
            *map(as_sequence, images, range(len(images))), strict=True
        )
        noise, time = torch.randn_like(data), torch.randn_like(data[:, 0, 0]).sigmoid()
        velocity = self.transformer(
            hidden_states=torch.cat([torch.lerp(data, noise, time[:, None, None]), *references], 1),
            encoder_hidden_states=text,
            pooled_projections=batch["pooled_embeds"],
            timestep=time,
            img_ids=torch.cat(places),
            txt_ids=text.new_zeros(text.shape[1], 3),
            guidance=torch.ones_like(time) if self.transformer.config.guidance_embeds else None,
        ).sample[:, : data.shape[1]]
        errors = (velocity - (noise - data)).square().mean((1, 2))
        self.log("loss", loss := (errors * batch["valid"]).mean(), prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)
