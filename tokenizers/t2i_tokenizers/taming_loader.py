"""Builds a codec from a taming or ldm checkpoint and its YAML, strictly."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from t2i_tokenizers.checkpoints import read_checkpoint
from t2i_tokenizers.codec import Codec
from t2i_tokenizers.errors import DataError, gist
from t2i_tokenizers.taming_codec import GumbelCodec, TamingCodec

_CODECS = {
    "taming.models.vqgan.VQModel": TamingCodec,
    "taming.models.vqgan.GumbelVQ": GumbelCodec,
    "ldm.models.autoencoder.VQModel": TamingCodec,
    "ldm.models.autoencoder.VQModelInterface": TamingCodec,
}
_SHAPE_OPTIONS = {
    *("ch", "ch_mult", "num_res_blocks", "attn_resolutions", "resolution", "z_channels"),
    *("dropout", "resamp_with_conv"),
}
# taming swallows options that it does not know. These are harmless at these values only.
_FIXED_OPTIONS: dict[str, tuple[object, ...]] = {
    "in_channels": (3,),
    "out_ch": (3,),
    "double_z": (False,),
    "attn_type": ("vanilla", "vanilla-xformers", "none"),
    "use_linear_attn": (False,),
    "tanh_out": (False,),
    "give_pre_end": (False,),
}
_PARTS = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.", "quantize.")


def find_config(checkpoint: Path) -> Path:
    """The YAML beside the checkpoint, or in the `configs` folder of a taming run."""
    folder = checkpoint.parent
    for candidates in (
        [checkpoint.with_suffix(".yaml")],
        [folder / "model.yaml"],
        [*folder.glob("*.yaml"), *folder.glob("*.yml")],
        list(folder.parent.glob("configs/*project.yaml")),
        list(folder.parent.glob("configs/model.yaml")),
    ):
        if len(candidates) == 1 and candidates[0].is_file():
            return candidates[0]
    raise DataError(f"{checkpoint}: found no single YAML config beside it. Pass config=PATH.")


def load_taming(checkpoint: Path, config: Mapping[str, Any], config_name: str) -> Codec:
    try:
        model, prefix = config.get("model", config), ""
        if "first_stage_config" in model["params"]:
            model, prefix = model["params"]["first_stage_config"], "first_stage_model."
        target, params = model["target"], model["params"]
        _refuse_unsupported(target, params, config_name)
        with torch.device("meta"):  # no random weight ever exists, so none can be left in
            codec = _CODECS[target](
                {"double_z": False, **params["ddconfig"]}, params["embed_dim"], params["n_embed"]
            )
    except DataError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else gist(error)
        raise DataError(
            f"{config_name}: not a VQGAN config ({cause}). It needs model.target, and embed_dim, "
            "n_embed and ddconfig under model.params."
        ) from error

    content = read_checkpoint(checkpoint)
    weights = {
        name.removeprefix(prefix): value
        for name, value in content.get("state_dict", content).items()
        if isinstance(value, torch.Tensor) and name.startswith(tuple(prefix + p for p in _PARTS))
    }
    remedy = "Pass the config that this checkpoint was trained with."
    assign_weights(codec, weights, f"{checkpoint} does not fit {config_name}", remedy)
    return codec


def assign_weights(
    model: torch.nn.Module, weights: dict[str, torch.Tensor], fault: str, remedy: str
) -> None:
    """Into a model on the meta device, where they must fit exactly."""
    if faults := _mismatches(model.state_dict(), weights):
        raise DataError(f"{fault}: {'; '.join(faults[:5])} ({len(faults)} in all). {remedy}")
    # Copied, so that the file may change or go while the model is in use.
    copies = {name: value.to(_type_for(value), copy=True) for name, value in weights.items()}
    model.load_state_dict(copies, assign=True)


def _type_for(weight: torch.Tensor) -> torch.dtype:
    return torch.float32 if weight.is_floating_point() else weight.dtype


def _refuse_unsupported(target: str, params: Mapping[str, Any], config_name: str) -> None:
    if target not in _CODECS:
        raise DataError(f'{config_name}: target "{target}" is not one of {", ".join(_CODECS)}.')
    if params.get("remap") is not None:
        raise DataError(
            f'{config_name}: "remap" renumbers the codes, which is not supported. '
            "Remove it to get ids in the full codebook."
        )
    for name, value in params["ddconfig"].items():
        if name not in _SHAPE_OPTIONS and value not in _FIXED_OPTIONS.get(name, ()):
            raise DataError(
                f'{config_name}: the ddconfig option "{name}: {value}" is not supported, and '
                "ignoring it could give wrong tokens. Use a model without it."
            )


def _mismatches(wanted: dict[str, torch.Tensor], found: dict[str, torch.Tensor]) -> list[str]:
    faults = [f"{name} is missing" for name in wanted if name not in found]
    for name, value in found.items():
        if name not in wanted:
            faults.append(f"{name} has no place in the model")
        elif value.shape != wanted[name].shape:
            faults.append(f"{name} is {tuple(value.shape)}, not {tuple(wanted[name].shape)}")
    return faults
