"""Encoding with the imagenet f16 architecture (16,384 codes) at 256 px, on random weights."""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from taming.modules.diffusionmodules.model import Decoder, Encoder
from taming.modules.vqvae.quantize import VectorQuantizer

from benchmarks.measure import Contender, compare
from benchmarks.peers import plain_recipe
from t2i_tokenizers import VQGAN

DDCONFIG = {
    "double_z": False,
    "z_channels": 256,
    "resolution": 256,
    "in_channels": 3,
    "out_ch": 3,
    "ch": 128,
    "ch_mult": [1, 1, 2, 2, 4],
    "num_res_blocks": 2,
    "attn_resolutions": [16],
}


Encode = Callable[[torch.Tensor], torch.Tensor]


@torch.no_grad()
def both_vqgans(images: torch.Tensor, folder: Path, **changes: Any) -> tuple[Encode, VQGAN]:
    """taming's own modules, and ours with the same weights, on the device of the images."""
    torch.manual_seed(0)
    ddconfig = DDCONFIG | changes
    with contextlib.redirect_stdout(io.StringIO()):
        parts = {"encoder": Encoder(**ddconfig), "decoder": Decoder(**ddconfig)}
    parts |= {name: torch.nn.Conv2d(256, 256, 1) for name in ("quant_conv", "post_quant_conv")}
    parts["quantize"] = VectorQuantizer(16384, 256, 0.25)
    taming = torch.nn.ModuleDict(parts).eval().to(images.device)

    def upstream(batch: torch.Tensor) -> torch.Tensor:
        return taming["quantize"](taming["quant_conv"](taming["encoder"](batch)))[2][2]

    # As in a trained model, codes lie among the features; the initial ones are all near zero.
    features = taming["quant_conv"](taming["encoder"](images[:2])).permute(0, 2, 3, 1).flatten(0, 2)
    codebook = taming.get_parameter("quantize.embedding.weight")
    codebook.copy_(features.mean(0) + features.std(0) * torch.randn_like(codebook))
    torch.save({"state_dict": taming.state_dict()}, folder / "last.ckpt")
    params = {"embed_dim": 256, "n_embed": 16384, "ddconfig": ddconfig}
    config = {"target": "taming.models.vqgan.VQModel", "params": params}
    return upstream, VQGAN.load(folder / "last.ckpt", config).to(images.device)


@torch.no_grad()
def run(photos: list[Path], folder: Path) -> None:
    images = torch.stack([plain_recipe(Image.open(path), (256, 256)) for path in photos[:8]])
    upstream, vqgan = both_vqgans(images, folder)

    def contender(encode: Encode) -> Contender:
        return {"batch 4": lambda: lambda: encode(images[:4]).numel() // 256}

    expected = torch.cat([upstream(batch) for batch in images.split(4)]).flatten()
    contenders = {"taming, float32": contender(upstream)}
    for precision in ("32", "bf16"):
        encode = partial(vqgan.encode, precision=precision)
        tokens = torch.cat([encode(batch) for batch in images.split(4)]).flatten()
        equal = (tokens == expected).float().mean()
        contenders[f"ours, {precision}: {equal:.2%} equal"] = contender(encode)
    title = f"VQGAN on the CPU, checked on {len(expected)} tokens: images"
    compare(title, contenders, first_is_baseline=True)
