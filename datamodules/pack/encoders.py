"""The frozen models that a store is made with, and digests that tell when one has changed."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from datamodules.errors import DataError, require
from t2i_tokenizers.errors import why_not_loaded
from t2i_tokenizers.lazy import import_diffusers
from t2i_tokenizers.pixels import normalize
from t2i_tokenizers.pretrained import load_pretrained
from t2i_tokenizers.prompts import PromptTokenizer
from t2i_tokenizers.vqgan import DTYPES, VQGAN, Precision

log = logging.getLogger(__name__)

_TEXT_MODELS = {
    **dict.fromkeys(("clip", "clip_text_model"), "CLIPTextModel"),
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What decides the stored values, beside the data."""

    vae: str | None = None
    text_encoder: str | None = None
    text_scale: float = 1.0
    vqgan: str | None = None
    vqgan_config: str | None = None
    precision: Precision = "32"
    dtype: str = "float32"
    preview_prompts: list[str] | None = None


def load_vae(name: str) -> Any:
    kind = import_diffusers("A VAE").AutoencoderKL
    return load_pretrained(kind, name, ("", "vae"), low_cpu_mem_usage=False)


class Encoders:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        scale = settings.text_scale
        require(
            scale == 1 or bool(settings.text_encoder),
            "Without --text-encoder, --text-scale",
            scale,
            "1",
        )
        self.settings, self.device = settings, device
        self.vae = self.text_model = self.vqgan = None
        self.record: dict[str, dict[str, Any]] = {}  # for the manifest
        if name := settings.vae:
            self.vae = load_vae(name).to(device)
            config = self.vae.config
            self.record["vae"] = {
                "name": name,
                "digest": _digest(self.vae, config.act_fn, config.norm_num_groups),
                "downsample": 2 ** (len(config.block_out_channels) - 1),
                "channels": config.latent_channels,
            }
        if name := settings.vqgan:
            self.vqgan = VQGAN.load(name, settings.vqgan_config).to(device)
            self.record["vqgan"] = {
                "name": name,
                "digest": _digest(self.vqgan, self.vqgan.codec.extra_repr()),
                "downsample": self.vqgan.downsample,
                "vocab_size": self.vqgan.vocab_size,
            }
        if name := settings.text_encoder:
            self.text_model = _load_text_model(name).to(device)
            config = self.text_model.config
            activation = getattr(config, "hidden_act", None) or config.feed_forward_proj
            self.record["text_encoder"] = {
                "name": name,
                "digest": _digest(self.text_model, activation, config.num_attention_heads),
                "scale": scale,
                "width": config.hidden_size,
            }

    def signature(self, *names: str) -> str:
        """Changes when anything does that these encoders' stored outputs depend on."""
        used = [
            (self.record[n]["digest"], self.record[n].get("scale"))
            for n in names
            if n in self.record
        ]
        return repr((used, self.settings.precision if used else None, self.settings.dtype))

    def tokenizer(self, given: PromptTokenizer | None, max_length: int | None) -> PromptTokenizer:
        """The data's tokenizer if it speaks the text encoder's vocabulary, else the encoder's."""
        name, model = self.settings.text_encoder, self.text_model
        assert name is not None
        assert model is not None
        homes = [
            home
            for home in (Path(name), Path(name, "tokenizer"))
            if any(home.glob("tokenizer*.json"))
        ]
        if homes or not Path(name).is_dir():
            length = given.max_length if given else max_length or 77
            own = PromptTokenizer(homes[0] if homes else name, length)
            if given and given.tokenizer.get_vocab() != own.tokenizer.get_vocab():
                log.warning(f"The data's tokenizer is not that of {name}, whose own is used.")
                given = None
            given = given or own
        if given is None or len(given.tokenizer) > model.config.vocab_size:
            raise DataError(
                f"{name} comes with no tokenizer that fits it. Save one into that folder, or set "
                "tokenizer in the data config."
            )
        length = given.prefix_length + given.max_length + given.suffix_length
        most = getattr(model.config, "max_position_embeddings", length)
        require(length <= most, f"For {name}, max_length", length, f"at most {most}")
        return given

    @torch.no_grad()
    def images(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """What to store for uint8 (B,3,H,W)."""
        images, encoded = images.to(self.device), {}
        if self.vae is not None:
            with self._autocast():
                encoded["latent_moments"] = self.vae.encode(
                    normalize(images)
                ).latent_dist.parameters
        if self.vqgan is not None:
            encoded["image_tokens"] = self.vqgan.encode(images, precision=self.settings.precision)
        return encoded

    @torch.no_grad()
    def texts(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.text_model is None:
            return {}
        # CLIP is causal, and diffusion models are trained on its output without a mask.
        masked = "clip" not in self.text_model.config.model_type
        keys = ("input_ids", "attention_mask") if masked else ("input_ids",)
        with self._autocast():
            output = self.text_model(**{key: tensors[key].to(self.device) for key in keys})
        return {"text_embeds": output.last_hidden_state.float() * self.settings.text_scale}

    def _autocast(self) -> torch.autocast:
        reduced = self.settings.precision != "32"
        dtype = DTYPES[self.settings.precision] if reduced else None
        return torch.autocast(self.device.type, dtype, enabled=reduced)


def _load_text_model(name: str) -> Any:
    import transformers

    subfolder = "text_encoder" if Path(name, "text_encoder").is_dir() else ""
    try:
        config = transformers.AutoConfig.from_pretrained(
            name, subfolder=subfolder, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise DataError(
            f'Cannot load the text encoder "{name}": {why_not_loaded(name, error)}. Give a hub '
            "name, or a folder written by save_pretrained."
        ) from error
    wanted = f"of the CLIP or T5 families ({', '.join(_TEXT_MODELS)})"
    require(config.model_type in _TEXT_MODELS, "The text encoder", config.model_type, wanted)
    kind = getattr(transformers, _TEXT_MODELS[config.model_type])
    return load_pretrained(kind, name, (subfolder,), dtype=torch.float32)


def _digest(model: torch.nn.Module, *settings: object) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for _, value in sorted(model.state_dict().items()):
        digest.update(value.cpu().contiguous().numpy().data)
    return digest.hexdigest()
