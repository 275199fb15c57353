"""diffusers' VAEs, each with its own way from pixels to latents."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch.nn import functional as F

from t2i_tokenizers.encoder import Encoder, Inputs, computing_in, weights_digest
from t2i_tokenizers.errors import DataError
from t2i_tokenizers.families import check_references
from t2i_tokenizers.latents import LatentScaling
from t2i_tokenizers.lazy import import_diffusers
from t2i_tokenizers.pretrained import find_config, load_pretrained
from t2i_tokenizers.vqgan import DTYPES, Precision

_PROBE_SIDE = 128


def _by_config(vae: Any) -> LatentScaling:
    scale, config = vae.config.get("scaling_factor", 1.0), vae.config
    if config.get("latents_mean") is None or config.get("latents_std") is None:
        return LatentScaling(scale, config.get("shift_factor") or 0.0)
    return LatentScaling(
        tuple(scale / std for std in config.latents_std), tuple(config.latents_mean)
    )


def _by_batch_norm(vae: Any) -> LatentScaling:
    # On the CPU, since a device's square root may differ in its last bit, and keys hold this.
    scale = (vae.bn.running_var.cpu().double() + vae.config.batch_norm_eps).rsqrt()
    return LatentScaling(tuple(scale.tolist()), tuple(vae.bn.running_mean.tolist()), fold=2)


# For each class: its scaling, and whether models are trained on a sample or on a fixed value.
_CLASSES: dict[str, tuple[Callable[[Any], LatentScaling], bool]] = {
    "AutoencoderKL": (_by_config, True),
    "AutoencoderKLQwenImage": (_by_config, True),
    "AutoencoderKLFlux2": (_by_batch_norm, False),
    "AutoencoderDC": (_by_config, False),
}


class VAEEncoder(Encoder):
    """Gives `latent_moments` where latents are sampled, and else the `latents` themselves.

    `vae` is a name or a loaded model. By name, the weights are loaded when first needed.
    """

    takes: tuple[str, ...] = ("images",)
    family: str | None = None  # the class of the pipeline that it is a part of

    def __init__(
        self,
        vae: Any,
        precision: Precision = "32",
        *,
        takes_mean: bool = False,
        mean_of_reference: bool = False,
        float32_weights: bool = False,
    ) -> None:
        self._dtype = self._weights_dtype = DTYPES[precision]
        self._mean_of_reference, self._device = mean_of_reference, torch.device("cpu")
        if isinstance(vae, str):
            self.name, (self._root, self._subfolder, config) = vae, find_config(vae, "vae", "VAE")
            self._class = config.get("_class_name", "AutoencoderKL")
            if float32_weights:
                self._weights_dtype = torch.float32
            elif config.get("force_upcast", self._class == "AutoencoderKL"):
                self._dtype = self._weights_dtype = torch.float32
        else:
            self.name = self._class = type(vae).__name__
            if vae.dtype == torch.float16 and vae.config.get("force_upcast"):  # it would overflow
                vae = copy.deepcopy(vae).float()
            self.model, self._dtype = vae.eval().requires_grad_(False), vae.dtype
        if self._class not in _CLASSES:
            raise DataError(
                f"{self.name} is an {self._class}, whose normalisation is not known (these are: "
                f"{', '.join(_CLASSES)}). Write a t2i_tokenizers.Encoder for it."
            )
        self._scaling_of, is_sampled = _CLASSES[self._class]
        self.gives = ("latent_moments",) if is_sampled and not takes_mean else ("latents",)
        self._has_frames = self._class == "AutoencoderKLQwenImage"

    @cached_property
    def model(self) -> Any:
        kind = getattr(import_diffusers("A VAE"), self._class)
        model = load_pretrained(kind, self._root, [self._subfolder], self._weights_dtype)
        return model.to(self._device)

    @cached_property
    def stride(self) -> int:
        probe = torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE)
        return _PROBE_SIDE // self._folded(probe).shape[-1]

    @cached_property
    def latent_scaling(self) -> LatentScaling:
        return self._scaling_of(self.model)._replace(mean_of_reference=self._mean_of_reference)

    @cached_property
    def signature(self) -> tuple[str, object]:
        config = self.model.config
        digest = weights_digest(self.model, config.get("act_fn"), config.get("norm_num_groups"))
        return digest, tuple(self.latent_scaling)[:3] if "latents" in self.gives else None

    def describe(self) -> dict[str, Any]:
        sizes = {
            "downsample": self.stride,
            "channels": self._channels * self.latent_scaling.fold**2,
        }
        family = {"family": self.family} if self.family else {}
        return {"kind": "vae", "name": self.name, "digest": self.signature[0], **sizes, **family}

    def check_references(self, fewest: int, most: int) -> None:
        if self.family:
            check_references(self.family, fewest, most)

    def to(self, device: torch.device) -> None:
        self._device = device
        if "model" in vars(self):
            self.model.to(device)

    def encode(self, batch: Inputs) -> dict[str, torch.Tensor]:
        folded = self._folded(batch["images"])
        if "latents" in self.gives:
            return {"latents": self.latent_scaling.apply(folded)}
        return {"latent_moments": folded}

    def decode(self, z: torch.Tensor) -> torch.Tensor:
        """The VAE's own values, with any scaling undone, to pixels in [0, 1]."""
        if z.shape[1] != self._channels:
            raise DataError(f"The VAE takes {self._channels} channels, which these latents lack.")
        z = z.to(self.model.device, self.model.dtype)
        with computing_in(self._dtype, self.model):
            pixels = self.model.decode(z[:, :, None] if self._has_frames else z).sample
        return ((pixels[:, :, 0] if self._has_frames else pixels).float() / 2 + 0.5).clamp(0, 1)

    @property
    def _channels(self) -> int:
        return self.model.config.get("latent_channels") or self.model.config.z_dim

    def _folded(self, images: torch.Tensor) -> torch.Tensor:
        """The moments, or the fixed value."""
        images = images.to(self.model.device, self.model.dtype)
        with computing_in(self._dtype, self.model):
            output = self.model.encode(images[:, :, None] if self._has_frames else images)
        if not hasattr(output, "latent_dist"):
            z = output.latent
        else:
            z = (
                output.latent_dist.mean
                if "latents" in self.gives
                else output.latent_dist.parameters
            )
        z = z[:, :, 0] if self._has_frames else z
        return F.pixel_unshuffle(z.float(), self.latent_scaling.fold)
