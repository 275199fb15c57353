"""DreamBooth with prior preservation, on a diffusers UNet.

Each batch has the subject's rows first, and then those of its class, as `rows` gives them:

t2i train --model dreambooth.DreamBooth --model.pipeline $SD --encode.pipeline $SD \
    --data dreambooth.yaml
"""

import lightning
import torch
from diffusers import DDPMScheduler, UNet2DConditionModel

from datamodules import Batch


class DreamBooth(lightning.LightningModule):
    def __init__(self, pipeline: str, prior_weight: float = 1.0, lr: float = 2e-6) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.unet = UNet2DConditionModel.from_pretrained(pipeline, subfolder="unet").train()
        self.scheduler = DDPMScheduler.from_pretrained(pipeline, subfolder="scheduler")

    def training_step(self, batch: Batch) -> torch.Tensor:
        latents, noise = batch["latents"], torch.randn_like(batch["latents"])
        steps = self.scheduler.config.num_train_timesteps
        time = torch.randint(steps, (len(latents),), device=self.device)
        noisy = self.scheduler.add_noise(latents, noise, time)
        errors = (self.unet(noisy, time, batch["text_embeds"]).sample - noise).square()
        errors = errors.mean((1, 2, 3)) * batch["valid"]
        subject, prior = (errors[batch["source"] == source].mean() for source in (0, 1))
        self.log_dict({"subject": subject, "prior": prior}, prog_bar=True)
        return subject + self.hparams.prior_weight * prior

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)
