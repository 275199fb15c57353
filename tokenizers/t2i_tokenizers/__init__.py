"""Tokenizers for text-to-image training: prompts to ids, and images to VQGAN codes."""

from typing import TYPE_CHECKING

from t2i_tokenizers.lazy import lazy_exports

if TYPE_CHECKING:
    from t2i_tokenizers.prompts import PromptTokenizer
    from t2i_tokenizers.vqgan import VQGAN

__all__ = ["VQGAN", "PromptTokenizer"]
__getattr__ = lazy_exports(__name__, {"VQGAN": "vqgan", "PromptTokenizer": "prompts"})
