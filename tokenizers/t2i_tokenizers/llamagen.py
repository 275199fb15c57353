"""LlamaGen's VQGAN, which is Janus' too: taming's network under other names, with no config."""

import re
from collections.abc import Mapping

import torch
from torch.nn import functional as F

from t2i_tokenizers.errors import DataError, gist
from t2i_tokenizers.taming_codec import TamingCodec
from t2i_tokenizers.taming_loader import assign_weights

Weights = Mapping[str, torch.Tensor]


class CosineCodec(TamingCodec):
    """A feature's token is the code nearest in direction, and codes are decoded at length 1."""

    @property
    def codebook(self) -> torch.Tensor:
        return F.normalize(super().codebook, dim=1)

    def scorer(self) -> tuple[torch.Tensor, torch.Tensor]:
        codebook = self.codebook
        return codebook, codebook.new_zeros(len(codebook))


def llamagen_weights(checkpoint: Mapping[str, object]) -> Weights | None:
    """None if it is another kind of checkpoint."""
    own = next(
        (checkpoint[n] for n in ("ema", "model", "state_dict") if n in checkpoint), checkpoint
    )
    is_llamagen = isinstance(own, Mapping) and "encoder.conv_blocks.0.res.0.conv1.weight" in own
    return own if is_llamagen else None  # type: ignore[return-value]


def load_llamagen(found: Weights, name: str) -> CosineCodec:
    """Under LlamaGen's names or transformers'. Both start the decoder's levels at the deepest."""
    levels = len(
        {key.split(".")[2] for key in found if re.match(r"encoder\.(conv_blocks|down)\.", key)}
    )
    weights = {_as_in_taming(key, levels): value for key, value in found.items()}
    weights.pop("quantize.codebook_used", None)
    try:
        width = len(weights["encoder.conv_in.weight"])
        widths = [len(weights[f"encoder.down.{n}.block.0.conv1.weight"]) for n in range(levels)]
        shape = {
            "ch": width,
            "ch_mult": [own // width for own in widths],
            "num_res_blocks": sum(
                bool(re.fullmatch(r"encoder\.down\.0\.block\.\d+\.conv1\.bias", key))
                for key in weights
            ),
            "z_channels": len(weights["encoder.conv_out.weight"]),
            "resolution": 2 ** (levels - 1),
            "attn_resolutions": [1],  # the deepest level
        }
        codes, channels = weights["quantize.embedding.weight"].shape
        with torch.device("meta"):
            codec = CosineCodec(
                shape | {"in_channels": 3, "out_ch": 3, "double_z": False}, channels, codes
            )
    except (KeyError, ValueError, IndexError) as error:
        raise DataError(
            f"{name} is not a whole LlamaGen or Janus VQGAN ({gist(error)})."
        ) from error
    assign_weights(
        codec, weights, f"{name} is not a whole LlamaGen or Janus VQGAN", "Copy it again."
    )
    return codec


def _as_in_taming(key: str, levels: int) -> str:
    key = key.replace("encoder.conv_blocks.", "encoder.down.").replace(".res.", ".block.")
    key = re.sub(
        r"^decoder\.(?:conv_blocks|up)\.(\d+)",
        lambda m: f"decoder.up.{levels - 1 - int(m[1])}",
        key,
    )
    return re.sub(
        r"\.mid\.([012])", lambda m: ".mid." + ("block_1", "attn_1", "block_2")[int(m[1])], key
    )
