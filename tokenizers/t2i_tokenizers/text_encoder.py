"""An encoder of text: the last hidden state of a CLIP or T5 model."""

import logging
import os
from functools import cached_property
from typing import Any

import torch

from t2i_tokenizers.encoder import Encoder, Inputs, computing_in, weights_digest
from t2i_tokenizers.errors import DataError, require
from t2i_tokenizers.pretrained import (
    PIPELINE_INDEX,
    fetch,
    fetch_json,
    find_config,
    load_pretrained,
)
from t2i_tokenizers.prompts import PromptTokenizer
from t2i_tokenizers.vqgan import DTYPES, Precision

log = logging.getLogger(__name__)

_MODELS = {
    **dict.fromkeys(("clip", "clip_text_model"), "CLIPTextModel"),
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
}


class TextEncoder(Encoder):
    gives: tuple[str, ...] = ("text_embeds",)

    def __init__(
        self,
        name: str,
        scale: float = 1.0,
        precision: Precision = "32",
        *,
        float32_weights: bool = False,
    ) -> None:
        import transformers

        self.name, self.scale, self._dtype = name, scale, DTYPES[precision]
        self._root, self._subfolder, config = find_config(name, "text_encoder", "text encoder")
        kind = config.get("model_type")
        wanted = f"of the CLIP or T5 families ({', '.join(_MODELS)}), or given by --pipeline"
        require(kind in _MODELS, "The text encoder", kind, wanted)
        _warn_if_one_of_several(self._root, self._subfolder)
        model_class = getattr(transformers, _MODELS[str(kind)])
        dtype = torch.float32 if float32_weights else self._dtype
        self._model = load_pretrained(model_class, self._root, [self._subfolder], dtype)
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
        return {"kind": "text_encoder", "name": self.name, "digest": self.signature[0], **rest}

    def encode(self, batch: Inputs) -> dict[str, torch.Tensor]:
        device = self._model.device
        with computing_in(self._dtype, self._model):
            output = self._model(**{key: batch[key].to(device) for key in self.takes})
        return {"text_embeds": output.last_hidden_state.float() * self.scale}

    def tokenizer(self, given: PromptTokenizer | None, max_length: int | None) -> PromptTokenizer:
        """The given tokenizer if it speaks this model's vocabulary, and else the model's own."""
        name, own_folder = self.name, self._subfolder
        homes = [own_folder, own_folder.replace("text_encoder", "tokenizer"), "tokenizer", ""]
        files = ("tokenizer_config.json", "tokenizer.json", "spiece.model")
        found = (home for home in homes for f in files if fetch(self._root, os.path.join(home, f)))
        if (home := next(found, None)) is not None:
            length = given.max_length if given else max_length or 77
            own = PromptTokenizer(f"{self._root}/{home}".rstrip("/"), length)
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


def _warn_if_one_of_several(root: str, subfolder: str) -> None:
    index = fetch_json(root, PIPELINE_INDEX) if subfolder else {}
    encoders = [name for name in index if name.startswith("text_encoder") and all(index[name])]
    if len(encoders) > 1:
        log.warning(
            f"Warning: {root} has {len(encoders)} text encoders, and --text-encoder takes only its "
            f"{subfolder}. That is not what its denoiser expects: use --pipeline {root}."
        )
