"""The VQGAN inside Janus or Emu3, read out of the model's files without its language model."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import safe_open

from t2i_tokenizers.checkpoints import read_checkpoint
from t2i_tokenizers.codec import Codec
from t2i_tokenizers.errors import DataError
from t2i_tokenizers.llamagen import load_llamagen
from t2i_tokenizers.pretrained import fetch, fetch_json
from t2i_tokenizers.taming_loader import assign_weights

_PREFIX = re.compile(r"(model\.)?vqmodel\.|gen_vision_model\.")


class Emu3Codec(Codec):
    """A video model, to which an image is a few equal frames."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        import transformers

        super().__init__()
        self.model = transformers.Emu3VQVAE(transformers.Emu3VQVAEConfig(**config))
        self.downsample = self.model.vision_spatial_factor

    @property
    def codebook(self) -> torch.Tensor:
        return self.model.quantize.embedding.weight

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        frames = pixels[:, None].repeat(1, self.model.config.temporal_downsample_factor, 1, 1, 1)
        return self.model.quant_conv(self.model.encoder(frames).transpose(1, 2))[:, :, 0]

    def pixels(self, codes: torch.Tensor) -> torch.Tensor:
        codes = codes[:, :, None].contiguous()
        inputs = (own.transpose(1, 2) for own in (self.model.post_quant_conv(codes), codes))
        return self.model.decoder(*inputs).unflatten(0, (len(codes), -1))[:, 0]


def load_multimodal(name: str, config: Mapping[str, Any]) -> Codec:
    weights = _vqgan_weights(name)
    if not weights:
        raise DataError(
            f"{name} is a {config.get('model_type')} model with no VQGAN among its weights. Give "
            "Janus, or Emu3 in transformers' format."
        )
    if config["model_type"] != "emu3":
        return load_llamagen(weights, name)
    with torch.device("meta"):
        codec = Emu3Codec(config.get("vq_config") or {})
    assign_weights(codec.model, weights, f"{name} does not fit its config.json", "Copy it again.")
    return codec


def _vqgan_weights(name: str) -> dict[str, torch.Tensor]:
    """Only the files that hold them are fetched, and only they are read from those."""
    weights: dict[str, torch.Tensor] = {}
    for whole in ("model.safetensors", "pytorch_model.bin"):
        index = fetch_json(name, f"{whole}.index.json").get("weight_map", {})
        for file in sorted({index[key] for key in index if _PREFIX.match(key)}) or [whole]:
            if (path := fetch(name, file)) is None:
                continue  # what that leaves missing is reported by name
            if path.name.endswith(".safetensors"):
                with safe_open(path, "pt") as shard:
                    weights |= {
                        key: shard.get_tensor(key) for key in filter(_PREFIX.match, shard.keys())
                    }
            else:
                weights |= {k: v for k, v in read_checkpoint(path).items() if _PREFIX.match(k)}
        if weights:
            break
    return {_PREFIX.sub("", key, count=1): value for key, value in weights.items()}
