"""What each family of diffusers pipelines needs said about it. The rest is the pipeline's own."""

import math
import sys
from collections.abc import Callable, Iterable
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
    references: range = range(1)  # the numbers of them that a record may have
    edit_form: str = ""  # the family to use instead, for records with references
    # If the text encoder sees each reference: the (height, width) that it gets one of some size at.
    shown_at: Callable[[int, int], tuple[int, int]] | None = None


def _at_area_of_384(height: int, width: int) -> tuple[int, int]:
    new_width = math.sqrt(384 * 384 * (width / height))
    return round(new_width / (width / height) / 32) * 32, round(new_width / 32) * 32


_ANY, _ONE = range(sys.maxsize), range(1, 2)
_QWEN = Family((EMBEDS, MASK), is_padded_to_longest=True)
FAMILIES = {
    "StableDiffusionPipeline": Family((EMBEDS,)),
    "StableDiffusionXLPipeline": Family((EMBEDS, None, POOLED), (None, EMBEDS, None, POOLED)),
    "StableDiffusion3Pipeline": Family((EMBEDS, None, POOLED)),
    "FluxPipeline": Family((EMBEDS, POOLED), edit_form="FluxKontextPipeline"),
    "FluxKontextPipeline": Family((EMBEDS, POOLED), references=_ANY),
    "Flux2Pipeline": Family((EMBEDS,), references=_ANY),
    "Flux2KleinPipeline": Family((EMBEDS,), references=_ANY),
    "PixArtAlphaPipeline": Family((EMBEDS, MASK)),
    "PixArtSigmaPipeline": Family((EMBEDS, MASK)),
    "SanaPipeline": Family((EMBEDS, MASK), (None, None, EMBEDS, MASK)),
    "QwenImagePipeline": _QWEN._replace(edit_form="QwenImageEditPlusPipeline"),
    "QwenImageEditPipeline": _QWEN._replace(
        references=_ONE, edit_form="QwenImageEditPlusPipeline", shown_at=lambda *size: size
    ),
    "QwenImageEditPlusPipeline": _QWEN._replace(references=_ANY, shown_at=_at_area_of_384),
    "ZImagePipeline": Family((EMBEDS,), is_padded_to_longest=True, takes_mean=True),
    "LongCatImagePipeline": Family((EMBEDS,), edit_form="LongCatImageEditPipeline"),
    "LongCatImageEditPipeline": Family(
        (EMBEDS,), references=_ONE, shown_at=lambda height, width: (height // 2, width // 2)
    ),
}


def check_references(class_name: str, fewest: int, most: int) -> None:
    family = FAMILIES[class_name]
    if fewest in family.references and most in family.references:
        return
    count = most if most not in family.references else fewest
    takes = "has no use for them" if family.references == range(1) else "takes exactly one"
    remedy = "For a model that you extend yourself, give them to extra_images instead."
    if family.references == _ONE:
        remedy = "Give each record one, and leave null_reference_ratio at 0."
    if family.edit_form:
        remedy = f"Use a {family.edit_form}. {remedy}"
    raise DataError(
        f"The data has records with {count} references, and a {class_name} {takes}. {remedy}"
    )


def known_class(name: str, classes: Iterable[str]) -> str:
    """The first of a pipeline's classes that is a family's."""
    classes = list(classes)
    if known := [each for each in classes if each in FAMILIES]:
        return known[0]
    raise DataError(
        f"{name} is a {classes[0]}, and how that encodes is not known (these are: "
        f"{', '.join(FAMILIES)}). Write a t2i_tokenizers.Encoder for it."
    )
