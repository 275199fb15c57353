"""What each family of diffusers pipelines needs said about it. The rest is the pipeline's own."""

from collections.abc import Iterable
from typing import NamedTuple

from t2i_tokenizers.errors import DataError

EMBEDS, POOLED, MASK = "text_embeds", "pooled_embeds", "text_mask"


class Family(NamedTuple):
    # The batch key for each value that `encode_prompt` returns, as far as they are needed.
    returns: tuple[str | None, ...]
    # The same under guidance, where the null condition is not what "" is encoded to.
    returns_null: tuple[str | None, ...] = ()
    is_padded_to_longest: bool = False  # in its batch, and not to one length
    takes_mean: bool = False  # of the VAE's distribution, where others take a sample


_FLUX = Family((EMBEDS, POOLED))
FAMILIES = {
    "StableDiffusionPipeline": Family((EMBEDS,)),
    "StableDiffusionXLPipeline": Family((EMBEDS, None, POOLED), (None, EMBEDS, None, POOLED)),
    "StableDiffusion3Pipeline": Family((EMBEDS, None, POOLED)),
    "FluxPipeline": _FLUX,
    "FluxKontextPipeline": _FLUX,
    "Flux2Pipeline": Family((EMBEDS,)),
    "Flux2KleinPipeline": Family((EMBEDS,)),
    "PixArtAlphaPipeline": Family((EMBEDS, MASK)),
    "PixArtSigmaPipeline": Family((EMBEDS, MASK)),
    "SanaPipeline": Family((EMBEDS, MASK), (None, None, EMBEDS, MASK)),
    "QwenImagePipeline": Family((EMBEDS, MASK), is_padded_to_longest=True),
    "ZImagePipeline": Family((EMBEDS,), is_padded_to_longest=True, takes_mean=True),
    "LongCatImagePipeline": Family((EMBEDS,)),
}


def known_class(name: str, classes: Iterable[str]) -> str:
    """The first of a pipeline's classes that is a family's."""
    classes = list(classes)
    if known := [each for each in classes if each in FAMILIES]:
        return known[0]
    raise DataError(
        f"{name} is a {classes[0]}, and how that encodes is not known (these are: "
        f"{', '.join(FAMILIES)}). Write a t2i_tokenizers.Encoder for it."
    )
