"""An autoregressive transformer over VQGAN tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from datamodules.callbacks.vqgan import find_vqgan, vocab_size
from datamodules.reference.base import ReferenceModel
from datamodules.reference.networks import TextEncoder, sinusoids
from datamodules.tools.pictures import token_colours


class TokenTransformer(ReferenceModel):
    """Predicts each token of a grid, row by row, from the text and the tokens before it.

    Args:
        width: The model's width.
        depth: Its layers.
        lr: AdamW's learning rate.
        vocab_size: Image codes. By default, those of the VQGAN or the packed store.
    """

    def __init__(
        self, *, width: int = 96, depth: int = 2, lr: float = 2e-3, vocab_size: int | None = None
    ) -> None:
        super().__init__(lr)
        self.save_hyperparameters()

    def configure_model(self) -> None:
        if hasattr(self, "head"):
            return
        # With no source of tokens, any size will do: the first batch will say what it lacks.
        codes = self.hparams["vocab_size"] = (
            self.hparams["vocab_size"] or vocab_size(self.trainer) or 1
        )
        width = self.hparams["width"]
        self.text, self.embedding = TextEncoder(width), nn.Embedding(codes + 1, width)
        self.places = nn.Linear(64, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(self.hparams["depth"])
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, codes))

    def forward(self, earlier: Tensor, columns: int, batch: dict[str, Any]) -> Tensor:
        """Logits for each of the flat tokens `earlier`, and for the one after them."""
        x = self.embedding(F.pad(earlier + 1, (1, 0)))
        at = torch.arange(x.shape[1], device=x.device)
        places = torch.cat([sinusoids(at // columns, 32), sinusoids(at % columns, 32)], -1)
        x = x + self.places(places.to(x.dtype)) + self.text(batch)[:, None]
        future = at[None] > at[:, None]
        for layer in self.layers:
            x = layer(x, future, is_causal=True)
        return self.head(x)

    def measure(self, batch: dict[str, Any], generator: torch.Generator) -> dict[str, Tensor]:
        grid = self.need(batch, "image_tokens")
        tokens = grid.flatten(1)
        logits = self(tokens[:, :-1], grid.shape[2], batch).float()
        return {"loss": F.cross_entropy(logits.mT, tokens, reduction="none").mean(1)}

    def sample(self, batch: dict[str, Any]) -> Tensor:
        for_prompts_alone = batch["indices"].new_zeros(len(batch["indices"]), 8, 8)
        # There is no cache, so the cost is cubic.
        grid = batch.get("image_tokens", for_prompts_alone)[:, :16, :16]
        tokens = grid.flatten(1)[:, :0]
        for _ in range(grid[0].numel()):
            logits = self(tokens, grid.shape[2], batch)[:, -1].float()
            tokens = torch.cat([tokens, (logits / 0.7).softmax(-1).multinomial(1)], 1)
        vqgan, grid = find_vqgan(self.trainer), tokens.view(grid.shape)
        return vqgan.decode(grid) if vqgan else token_colours(grid)
