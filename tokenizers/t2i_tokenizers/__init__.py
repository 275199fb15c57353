"""Tokenizers and encoders for text-to-image training: prompts, VQGANs, and pipelines' encoders."""

from typing import TYPE_CHECKING

from t2i_tokenizers.lazy import lazy_exports

if TYPE_CHECKING:
    from t2i_tokenizers.encoder import Encoder
    from t2i_tokenizers.latents import LatentScaling
    from t2i_tokenizers.pipeline import PipelineEncoder
    from t2i_tokenizers.prompts import PromptTokenizer
    from t2i_tokenizers.vqgan import VQGAN

__all__ = ["VQGAN", "Encoder", "LatentScaling", "PipelineEncoder", "PromptTokenizer"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Encoder": "encoder",
        "LatentScaling": "latents",
        "PipelineEncoder": "pipeline",
        "PromptTokenizer": "prompts",
        "VQGAN": "vqgan",
    },
)
