"""Fine-tunes FLUX.1's transformer, or a LoRA of it, whichever way the batches are encoded:

TRAIN="t2i train --model flux_finetune.FluxFineTune --model.pipeline $FLUX"
$TRAIN --data my.yaml --encode.pipeline $FLUX  # all live
$TRAIN --data store                            # after t2i pack --pipeline $FLUX
$TRAIN --data store --encode.pipeline $FLUX    # after the same with --only images
"""

import lightning
import torch
from diffusers import FluxPipeline, FluxTransformer2DModel
from torch.nn import functional as F

from datamodules import Batch


class FluxFineTune(lightning.LightningModule):
    def __init__(
        self, pipeline: str, out: str = "flux-tuned", lr: float = 1e-5, lora_rank: int = 0
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.transformer = FluxTransformer2DModel.from_pretrained(pipeline, subfolder="transformer")
        self.transformer.train()
        if lora_rank:
            from peft import LoraConfig

            layers = ["to_q", "to_k", "to_v", "to_out.0"]
            self.transformer.add_adapter(
                LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules=layers)
            )

    def training_step(self, batch: Batch) -> torch.Tensor:
        patches = F.pixel_unshuffle(batch["latents"], 2)
        places = torch.cartesian_prod(*(torch.arange(n) for n in (1, *patches.shape[2:])))
        data, text = patches.flatten(2).mT, batch["text_embeds"]
        noise, time = torch.randn_like(data), torch.randn_like(data[:, 0, 0]).sigmoid()
        velocity = self.transformer(
            hidden_states=torch.lerp(data, noise, time[:, None, None]),
            encoder_hidden_states=text,
            pooled_projections=batch["pooled_embeds"],
            timestep=time,
            img_ids=places.to(data),
            txt_ids=text.new_zeros(text.shape[1], 3),
            guidance=torch.ones_like(time) if self.transformer.config.guidance_embeds else None,
        ).sample
        errors = (velocity - (noise - data)).square().mean((1, 2))
        self.log("loss", loss := (errors * batch["valid"]).mean(), prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            [own for own in self.parameters() if own.requires_grad], self.hparams.lr
        )

    def on_train_end(self) -> None:
        if self.trainer.is_global_zero and self.hparams.lora_rank:
            self.transformer.save_lora_adapter(self.hparams.out)
        elif self.trainer.is_global_zero:
            self.transformer.save_pretrained(self.hparams.out)


def sample(pipeline: str, out: str, prompt: str, **options: int):
    tuned = FluxTransformer2DModel.from_pretrained(out)
    return FluxPipeline.from_pretrained(pipeline, transformer=tuned)(prompt, **options).images[0]
