"""The demo's VQGAN: taming's architecture at its smallest, trained for a few seconds."""

from pathlib import Path

import numpy as np
import torch
import yaml

from datamodules.demo.shapes import Scene
from t2i_tokenizers.pixels import normalize
from t2i_tokenizers.taming_codec import TamingCodec

_PARAMS: dict = {
    "embed_dim": 4,
    "n_embed": 128,
    "ddconfig": {
        "double_z": False,
        "z_channels": 4,
        "resolution": 32,
        "in_channels": 3,
        "out_ch": 3,
        "ch": 32,
        "ch_mult": [1, 1, 1],
        "num_res_blocks": 0,
        "attn_resolutions": [],
    },
}


def write_vqgan(folder: Path, drawn: list[Scene], steps: int = 350) -> None:
    pixels = np.stack([np.array(scene.draw((24, 24))) for scene in drawn[:128]])
    images = normalize(torch.from_numpy(pixels).permute(0, 3, 1, 2))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        codec = TamingCodec(**_PARAMS)
        optimizer = torch.optim.Adam(codec.parameters(), betas=(0.8, 0.95))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps, pct_start=0.1)
        for _ in range(steps):  # as a plain autoencoder, with noise in place of quantisation
            batch = images[torch.randint(len(images), (8,))]
            features = codec.quant_conv(codec.encoder(batch))
            noisy = features + 0.1 * features.detach().std() * torch.randn_like(features)
            optimizer.zero_grad()
            (codec.pixels(noisy) - batch).square().mean().backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        features = codec.features(images).permute(0, 2, 3, 1).flatten(0, 2)
        codec.codebook.copy_(_k_means(features, _PARAMS["n_embed"]))
    folder.mkdir()
    torch.save({"state_dict": codec.state_dict()}, folder / "last.ckpt")
    config = {"model": {"target": "taming.models.vqgan.VQModel", "params": _PARAMS}}
    (folder / "model.yaml").write_text(yaml.safe_dump(config))


def _k_means(points: torch.Tensor, count: int) -> torch.Tensor:
    centres = points[:1]
    while len(centres) < count:  # each start is the point farthest from those before it
        centres = torch.cat([centres, points[torch.cdist(points, centres).amin(1).argmax(), None]])
    for _ in range(10):
        owners = torch.cdist(points, centres).argmin(1, keepdim=True).expand_as(points)
        centres.scatter_reduce_(0, owners, points, "mean", include_self=False)
    return centres
