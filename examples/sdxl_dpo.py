"""Diffusion-DPO on SDXL's UNet. It runs in the three ways that flux_finetune.py shows, as in:

t2i train --model sdxl_dpo.SDXLDPO --model.pipeline $SDXL --data pairs-store
"""

import copy

import lightning
import torch
from diffusers import AutoencoderKL, DDPMScheduler, StableDiffusionXLPipeline, UNet2DConditionModel
from torch.nn import functional as F

from datamodules import Batch


class SDXLDPO(lightning.LightningModule):
    def __init__(
        self, pipeline: str, out: str = "sdxl-tuned", lr: float = 1e-7, beta: float = 2500.0
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.unet = UNet2DConditionModel.from_pretrained(pipeline, subfolder="unet").train()
        self.reference = copy.deepcopy(self.unet).requires_grad_(False)
        self.scheduler = DDPMScheduler.from_pretrained(pipeline, subfolder="scheduler")
        vae = AutoencoderKL.load_config(pipeline, subfolder="vae")
        self.stride = 2 ** (len(vae["block_out_channels"]) - 1)

    def training_step(self, batch: Batch) -> torch.Tensor:
        noise = torch.randn_like(batch["latents_win"])  # shared, as the time is
        times = torch.randint(len(self.scheduler), (len(noise),), device=self.device)
        win, lose = (self.gain(batch, side, noise, times) for side in ("_win", "_lose"))
        loss = (-F.logsigmoid(self.hparams.beta * (win - lose)) * batch["valid"]).mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def gain(self, batch: Batch, side: str, noise: torch.Tensor, times: torch.Tensor):
        """How much better than the reference the UNet finds the noise in these images."""
        noisy = self.scheduler.add_noise(batch["latents" + side], noise, times)
        target = noisy.new_tensor(noisy.shape[2:]).mul(self.stride).expand(len(noisy), 2)
        sizes = torch.cat([batch["original_sizes" + side], batch["crop_offsets" + side], target], 1)
        added = {"text_embeds": batch["pooled_embeds"], "time_ids": sizes}
        before, now = (
            (unet(noisy, times, batch["text_embeds"], added_cond_kwargs=added).sample - noise) ** 2
            for unet in (self.reference, self.unet)
        )
        return (before - now).mean((1, 2, 3))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.unet.parameters(), self.hparams.lr)

    def on_train_end(self) -> None:
        if self.trainer.is_global_zero:
            self.unet.save_pretrained(self.hparams.out)


def sample(pipeline: str, out: str, prompt: str, **options: int):
    tuned = UNet2DConditionModel.from_pretrained(out)
    whole = StableDiffusionXLPipeline.from_pretrained(pipeline, unet=tuned)
    return whole(prompt, **options).images[0]
