"""taming-transformers' networks. The only file that imports taming.

`taming.models` does not import on Lightning 2, so the parts are put together here, under the
attribute names that checkpoints use.
"""

import contextlib
import io
from typing import Any

import torch
from einops import rearrange
from taming.modules.diffusionmodules.model import Decoder, Encoder
from torch import nn
from torch.nn import functional as F

from t2i_tokenizers.codec import Codec


class TamingCodec(Codec):
    """VQModel: a feature's token is its nearest code."""

    def __init__(self, ddconfig: dict[str, Any], embed_dim: int, n_embed: int) -> None:
        super().__init__()
        self.downsample = 2 ** (len(ddconfig["ch_mult"]) - 1)
        self.encoder = Encoder(**ddconfig)
        with contextlib.redirect_stdout(io.StringIO()):  # it prints its shape
            self.decoder = Decoder(**ddconfig)
        if ddconfig.get("attn_type") == "none":
            _remove_attention(self)
        self.quant_conv = nn.Conv2d(ddconfig["z_channels"], embed_dim, 1)
        self.post_quant_conv = nn.Conv2d(embed_dim, ddconfig["z_channels"], 1)
        self.quantize = nn.ModuleDict({"embedding": nn.Embedding(n_embed, embed_dim)})

    @property
    def codebook(self) -> torch.Tensor:
        return self.get_parameter("quantize.embedding.weight")

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        # The same sums as Encoder.forward, which keeps every activation alive and fuses nothing.
        encoder = self.encoder
        x = encoder.conv_in(pixels)
        for level in encoder.down:
            for position, block in enumerate(level.block):
                x = _residual(block, x)
                if level.attn:
                    x = _attend(level.attn[position], x)
            if hasattr(level, "downsample"):
                x = level.downsample(x)
        x = _attend(encoder.mid.attn_1, _residual(encoder.mid.block_1, x))
        x = _residual(encoder.mid.block_2, x)
        return self.quant_conv(encoder.conv_out(F.silu(encoder.norm_out(x), inplace=True)))

    def pixels(self, codes: torch.Tensor) -> torch.Tensor:
        return self.decoder(self.post_quant_conv(codes))


class GumbelCodec(TamingCodec):
    """GumbelVQ: a feature's token is its largest logit, without the noise that upstream adds."""

    def __init__(self, ddconfig: dict[str, Any], embed_dim: int, n_embed: int) -> None:
        super().__init__(ddconfig, embed_dim, n_embed)
        self.quantize = nn.ModuleDict(
            {"proj": nn.Conv2d(embed_dim, n_embed, 1), "embed": nn.Embedding(n_embed, embed_dim)}
        )

    @property
    def codebook(self) -> torch.Tensor:
        return self.get_parameter("quantize.embed.weight")

    def scorer(self) -> tuple[torch.Tensor, torch.Tensor]:
        projection: Any = self.quantize["proj"]
        return projection.weight.flatten(1), projection.bias


def _residual(block: Any, x: torch.Tensor) -> torch.Tensor:
    h = block.conv1(F.silu(block.norm1(x), inplace=True))
    h = block.conv2(F.silu(block.norm2(h), inplace=True))
    return h.add_(x if block.in_channels == block.out_channels else block.nin_shortcut(x))


def _attend(block: Any, x: torch.Tensor) -> torch.Tensor:
    if isinstance(block, nn.Identity):
        return x
    h = block.norm(x)
    q, k, v = (rearrange(part(h), "b c h w -> b 1 (h w) c") for part in (block.q, block.k, block.v))
    h = rearrange(F.scaled_dot_product_attention(q, k, v), "b 1 (h w) c -> b c h w", h=x.shape[2])
    return x + block.proj_out(h)


def _remove_attention(codec: nn.Module) -> None:
    """What ldm builds for `attn_type: none`."""
    for name, module in list(codec.named_modules()):
        if type(module).__name__ == "AttnBlock":
            codec.set_submodule(name, nn.Identity())
