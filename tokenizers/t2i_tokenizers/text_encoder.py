"""An encoder of text: the last hidden state of a CLIP or T5 model."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from t2i_tokenizers.encoder import Tensors, autocast, weights_digest
from t2i_tokenizers.errors import DataError, require, why_not_loaded
from t2i_tokenizers.pretrained import load_pretrained
from t2i_tokenizers.prompts import PromptTokenizer
from t2i_tokenizers.vqgan import Precision

log = logging.getLogger(__name__)

_MODELS = {
    **dict.fromkeys(("clip", "clip_text_model"), "CLIPTextModel"),
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
}


class TextEncoder:
    kind = "text_encoder"
    takes: tuple[str, ...]
    gives: tuple[str, ...] = ("text_embeds",)
    stride = 1

    def __init__(self, name: str, scale: float = 1.0, precision: Precision = "32") -> None:
        self.name, self.scale, self.precision = name, scale, precision
        self._model = _load(name)
        self._config = self._model.config
        # CLIP is causal, and diffusion models are trained on its output without a mask.
        is_masked = "clip" not in self._config.model_type
        self.takes = ("input_ids", "attention_mask") if is_masked else ("input_ids",)

    @cached_property
    def signature(self) -> tuple[str, float]:
        activation = getattr(self._config, "hidden_act", None) or self._config.feed_forward_proj
        return weights_digest(self._model, activation, self._config.num_attention_heads), self.scale

    def describe(self) -> dict[str, Any]:
        rest = {"scale": self.scale, "width": self._config.hidden_size}
        return {"name": self.name, "digest": self.signature[0], **rest}

    def to(self, device: torch.device) -> None:
        self._model.to(device)

    @torch.no_grad()
    def encode(self, batch: Tensors) -> dict[str, torch.Tensor]:
        device = self._model.device
        with autocast(device, self.precision):
            output = self._model(**{key: batch[key].to(device) for key in self.takes})
        return {"text_embeds": output.last_hidden_state.float() * self.scale}

    def tokenizer(self, given: PromptTokenizer | None, max_length: int | None) -> PromptTokenizer:
        """The given tokenizer if it speaks this model's vocabulary, and else the model's own."""
        name = self.name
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
        if given is None or len(given.tokenizer) > self._config.vocab_size:
            raise DataError(
                f"{name} comes with no tokenizer that fits it. Save one into that folder, or set "
                "tokenizer in the data config."
            )
        length = given.prefix_length + given.max_length + given.suffix_length
        most = getattr(self._config, "max_position_embeddings", length)
        require(length <= most, f"For {name}, max_length", length, f"at most {most}")
        return given


def _load(name: str) -> Any:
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
    wanted = f"of the CLIP or T5 families ({', '.join(_MODELS)})"
    require(config.model_type in _MODELS, "The text encoder", config.model_type, wanted)
    model_class = getattr(transformers, _MODELS[config.model_type])
    return load_pretrained(model_class, name, (subfolder,), dtype=torch.float32)
