"""REPA: a denoiser's hidden layer learns to predict DINOv2's features of the clean image.

t2i pack --data my.yaml --out store --encoder repa.Dino --keep-pixels
t2i train --data store --model repa.Repa
"""

import torch
from torch.nn import functional as F
from transformers import AutoModel

from datamodules.reference import FlowMatching
from t2i_tokenizers import Encoder

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


class Dino(Encoder):
    """A token for each 16 x 16 pixels. A store never crops a record that has them."""

    takes, gives, stride = ("images",), ("dino",), 16

    def __init__(self):
        self.model = AutoModel.from_pretrained("facebook/dinov2-small")

    def encode(self, batch):
        size = [side // 16 * 14 for side in batch["images"].shape[2:]]
        images = F.interpolate(batch["images"] / 2 + 0.5, size, mode="bicubic", antialias=True)
        tokens = self.model((images - MEAN.to(images)) / STD.to(images)).last_hidden_state
        return {"dino": tokens[:, 1:]}


class Repa(FlowMatching):
    measures = ("alignment",)

    def configure_model(self):
        super().configure_model()
        if not hasattr(self, "projection"):
            self.projection = torch.nn.Linear(self.hparams["width"], 384)
            self.denoiser.blocks[2].register_forward_hook(self.keep)

    def keep(self, block, inputs, output):
        self.hidden = output

    def measure(self, batch, generator):
        loss = super().measure(batch, generator)["loss"]
        grid = [side // 16 for side in batch["images"].shape[2:]]
        guess = self.projection(F.adaptive_avg_pool2d(self.hidden, grid).flatten(2).mT)
        alignment = F.cosine_similarity(guess, batch["dino"], dim=-1).mean(1)
        return {"loss": loss - 0.5 * alignment, "alignment": alignment}
