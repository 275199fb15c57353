"""A tiny ControlNet on a transform's edges: `python controlnet_edges.py t2i-demo/train.jsonl`."""

import sys

import lightning
import torch
from diffusers import ControlNetModel, DDPMScheduler, UNet2DConditionModel

from datamodules import Batch, ImageTextDataModule, TransformContext


def add_edges(images: dict[str, torch.Tensor], context: TransformContext) -> dict:
    """It sees the image after the crop and the flip, so the edges lie exactly on it."""
    down, across = torch.gradient(images["images"].float(), dim=(1, 2))
    threshold = context.rng.uniform(20, 40) if context.training else 30
    edges = (down.hypot(across).amax(0, keepdim=True) > threshold).byte() * 255
    return images | {"images_edges": edges}  # one channel, so the step gets it in [0, 1]


class Controlled(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.scheduler = DDPMScheduler(prediction_type="sample")
        self.unet = UNet2DConditionModel(
            in_channels=3,
            out_channels=3,
            cross_attention_dim=8,
            block_out_channels=(32,),
            layers_per_block=1,
            down_block_types=("DownBlock2D",),
            up_block_types=("UpBlock2D",),
            mid_block_type="UNetMidBlock2D",
        )  # a real one is pretrained, and frozen
        self.control = ControlNetModel.from_unet(
            self.unet, conditioning_channels=1, conditioning_embedding_out_channels=(16,)
        )

    def training_step(self, batch: Batch) -> torch.Tensor:
        images, edges = batch["images"], batch["images_edges"]
        times = torch.randint(len(self.scheduler), (len(images),), device=self.device)
        noisy = self.scheduler.add_noise(images, torch.randn_like(images), times)
        inputs = (noisy, times, images.new_zeros(len(images), 1, 8))  # no text, to stay short
        down, mid = self.control(*inputs, edges, return_dict=False)
        guess = self.unet(
            *inputs, down_block_additional_residuals=down, mid_block_additional_residual=mid
        ).sample
        self.log("loss", loss := (guess - images).square().mean(), on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self) -> None:
        self.print(f"loss {self.trainer.callback_metrics['loss']:.3f}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 2e-3)


if __name__ == "__main__":
    data = ImageTextDataModule(sys.argv[1], buckets=16, hflip=0.5, image_transform=add_edges)
    trainer = lightning.Trainer(max_epochs=4, limit_train_batches=20, enable_progress_bar=False)
    trainer.fit(Controlled(), datamodule=data)
