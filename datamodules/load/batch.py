"""The keys of a batch."""

from collections.abc import Mapping
from typing import TypedDict

from torch import Tensor

from datamodules.errors import DataError


class Batch(TypedDict, total=False):
    """A plain dict. A key that does not apply is absent. Extra images and columns add their own."""

    # (B,3,H,W): uint8 from the loader, float in [-1, 1] when a Trainer's step sees it
    images: Tensor
    latent_moments: Tensor  # (B,2C,h,w): the VAE's mean and log-variance, unscaled
    latents: Tensor  # (B,C,h,w): a sample from the moments, times latent_scale
    image_tokens: Tensor  # int64 (B,h,w)
    original_sizes: Tensor  # int64 (B,2): upright (height, width)
    crop_offsets: Tensor  # int64 (B,2): (top, left) in the resized image, true after a flip

    references: list[Tensor]  # a (B,3,H,W) for each of the records' references; it may be empty
    reference_latents: list[Tensor]

    images_win: Tensor
    images_lose: Tensor
    images_ref: Tensor  # the first of `references`
    latent_moments_win: Tensor
    latent_moments_lose: Tensor
    latent_moments_ref: Tensor
    latents_win: Tensor
    latents_lose: Tensor
    latents_ref: Tensor
    image_tokens_win: Tensor
    image_tokens_lose: Tensor
    image_tokens_ref: Tensor
    original_sizes_win: Tensor
    original_sizes_lose: Tensor
    crop_offsets_win: Tensor
    crop_offsets_lose: Tensor

    prompts: list[str]
    input_ids: Tensor  # int64 (B,L)
    attention_mask: Tensor  # int64 (B,L)
    text_embeds: Tensor  # (B,L,D)
    pooled_embeds: Tensor  # (B,D)
    text_mask: Tensor  # int64 (B,L), where the denoiser takes a mask
    text_dropped: Tensor  # bool (B,): every text key holds the empty prompt
    captions: list[list[str]]  # outside training: all the captions of each record
    labels: Tensor  # int64 (B,)

    indices: Tensor  # int64 (B,): the record delivered, by its position in the source
    source: Tensor  # int64 (B,): in a mix, the source's position in `sources`
    groups: Tensor  # int64 (B,), with group_size: equal for the rows of one group
    seeds: Tensor  # int64 (B,), with group_size: for each row, and new in each epoch
    group_seeds: Tensor  # int64 (B,), with group_size: for each group, and new in each epoch
    # bool (B,): False for a row that only evens out the ranks, and in validation an unreadable one
    valid: Tensor


# (seed, epoch, rows or None), which key the latent noise. It is there until an encoder has used it.
DRAWS = "_draws"


def is_batch_key(name: str) -> bool:
    """Whether it is one, or could be one for some image."""
    of_images = ("images_", "latents_", "latent_moments_", "image_tokens_")
    return name in Batch.__annotations__ or name.startswith(of_images)


def is_mask(images: Tensor) -> bool:
    return images.shape[-3:-2] == (1,)


def image_suffixes(batch: Mapping[str, object], name: str = "images") -> list[str]:
    """The images that a batch has this array of: "_win" for `images_win`, and "" for `images`."""
    keys = (key for key in batch if key == name or key.startswith(name + "_"))
    return [key.removeprefix(name) for key in keys if isinstance(batch[key], Tensor)]


_REMEDIES = {
    "images": "Use ImageTextDataModule, or a feature set or packed store of single images.",
    "images_win": "Use DPOPairDataModule, or a store packed from one.",
    "image_tokens": (
        "Tokenize single images with a VQGAN (--vqgan.checkpoint PATH, or "
        "VQGANTokenizationCallback), or use a store packed with --vqgan."
    ),
    **dict.fromkeys(
        ("latents", "latent_moments"),
        "Add --encode.pipeline MODEL, or use a feature set or a store with latents.",
    ),
    "prompts": "Use a source with captions.",
    **dict.fromkeys(
        ("input_ids", "attention_mask"), "Give the data a tokenizer (--data.tokenizer NAME)."
    ),
    "text_embeds": "Add --encode.pipeline MODEL, or use a feature set or a store with embeddings.",
    **dict.fromkeys(("pooled_embeds", "text_mask"), "Encode with a pipeline whose family has it."),
    "references": "Name the images that an edit starts from: --data.references COLUMN.",
    "reference_latents": "Give the data references, and add --encode.pipeline MODEL.",
    "labels": "Use class folders.",
}


def remedy_for(*keys: object) -> str | None:
    """The easiest way to get one of these, if any is a batch key."""
    names = {str(key).replace("_lose", "_win") for key in keys}
    return next((remedy for name, remedy in _REMEDIES.items() if name in names), None)


def missing_key(batch: Mapping[str, object], user: str, *keys: str) -> DataError:
    """The error for a model or callback that needs one of `keys` and got none."""
    wanted = " or ".join(f'"{key}"' for key in keys)
    remedy = remedy_for(*keys) or ""
    if "images" in keys and "latents" in batch:
        remedy += " If this batch is from val_root, which has no images, use val_fraction."
    return DataError(f"{user} needs the batch key {wanted}, but got {', '.join(batch)}. {remedy}")
