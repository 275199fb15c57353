"""Trains a diffusers UNet on a feature set: `python diffusers_unet.py t2i-demo/mscoco_features`."""

import sys

import lightning
import torch
from diffusers import DDPMScheduler, UNet2DConditionModel

from datamodules import Batch, MSCOCOFeatureDataModule


class LatentDiffusion(lightning.LightningModule):
    def __init__(self, channels: int, text_width: int) -> None:
        super().__init__()
        self.scheduler = DDPMScheduler()
        self.unet = UNet2DConditionModel(
            in_channels=channels,
            out_channels=channels,
            cross_attention_dim=text_width,
            block_out_channels=(32, 32),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        )

    def training_step(self, batch: Batch) -> torch.Tensor:
        latents = batch["latents"]
        noise = torch.randn_like(latents)
        times = torch.randint(len(self.scheduler), (len(latents),), device=self.device)
        noisy = self.scheduler.add_noise(latents, noise, times)
        guess = self.unet(noisy, times, batch["text_embeds"]).sample
        self.log("loss", loss := (guess - noise).square().mean(), prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 2e-3)


if __name__ == "__main__":
    data = MSCOCOFeatureDataModule(sys.argv[1], batch_size=4, null_text_ratio=0.1)
    model = LatentDiffusion(data.latent_shape[0], data.empty_context.shape[-1])
    trainer = lightning.Trainer(max_steps=20, limit_val_batches=0, log_every_n_steps=5)
    trainer.fit(model, datamodule=data)
    print(f"loss {trainer.callback_metrics['loss']:.3f}")
