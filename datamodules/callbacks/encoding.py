"""Runs encoders on each batch, on the device, just before the step."""

import os
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.datasets.base import Dataset
from datamodules.errors import DataError, require
from datamodules.load.batch import DRAWS, image_suffixes, is_mask, missing_key
from datamodules.load.device_noise import normal_noise
from datamodules.load.latents import is_sampled
from datamodules.load.objects import load_object
from datamodules.load.references import gather_references, with_reference_keys
from datamodules.modules.base import BaseDataModule
from datamodules.modules.progress import step_takes_iterator
from datamodules.plan.draws import key_of
from datamodules.sources.fields import MOMENTS, PIXELS
from t2i_tokenizers.encoder import Encoder, parts_of, run_encoder
from t2i_tokenizers.latents import LatentScaling
from t2i_tokenizers.pipeline import PipelineEncoder
from t2i_tokenizers.pixels import normalize, to_bytes


class EncodeCallback(Callback):
    """Adds to each batch what it lacks of an encoder's keys.

    The encoder belongs to the callback, so it is in neither the checkpoint nor the DDP wrapper.

    Args:
        encoder: A diffusers pipeline, by hub name or folder or loaded; or an Encoder.
        chunk_size: Images encoded at once, to bound memory. By default, the batch.
        keep_images: Whether images stay in the batch once they are encoded.
    """

    def __init__(
        self, encoder: Any, *, chunk_size: int | None = None, keep_images: bool = True
    ) -> None:
        require(chunk_size is None or chunk_size > 0, "chunk_size", chunk_size, "None, or above 0")
        self._given, self.chunk_size, self.keep_images = encoder, chunk_size, keep_images
        self._trainer: Trainer | None = None
        self._may_lack_images = False

    @cached_property
    def encoder(self) -> Encoder:
        if isinstance(self._given, str | os.PathLike) or hasattr(self._given, "encode_prompt"):
            return PipelineEncoder(self._given)
        return load_object(self._given, "encoder")

    @cached_property
    def _parts(self) -> list[Encoder]:
        return parts_of(self.encoder)

    @property
    def needs_draws(self) -> bool:
        return any(MOMENTS.name in part.gives for part in self._parts)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, self._may_lack_images = trainer, stage == "predict"
        for part in self._parts:
            part.to(trainer.strategy.root_device)
        data = getattr(trainer, "datamodule", None)
        if isinstance(data, BaseDataModule):
            for dataset in data.open_stages().datasets:
                self._check(dataset)

    def encode_batch(self, batch: Any) -> None:
        # Batches of other loaders have no draws of their own.
        trainer = self._trainer
        own_draws = (trainer.global_step, trainer.global_rank, None) if trainer else (None,)
        draws = batch.get(DRAWS) or own_draws
        inputs, added, encoded = with_reference_keys(batch), dict[str, torch.Tensor](), []
        for part in self._parts:
            if PIXELS.name in part.takes:
                for suffix in self._lacking(part, inputs):
                    added |= self._encoded_images(part, inputs, suffix, draws)
                    encoded.append(PIXELS.name + suffix)
            elif part.gives[0] not in batch:
                added |= run_encoder(part, self._text_inputs(part, batch))
        batch.update(trainer.precision_plugin.convert_input(added) if trainer else added)
        gives_latents = any(
            PIXELS.name in own.takes and _final_key(own) == "latents" for own in self._parts
        )
        if "references" in batch and "reference_latents" not in batch and gives_latents:
            gather_references(batch, ["latents"])
        if encoded and not self.keep_images:
            encoded.append("references")
        for key in [*[DRAWS] * self.needs_draws, *([] if self.keep_images else encoded)]:
            batch.pop(key, None)

    def _text_inputs(self, part: Encoder, batch: Any) -> Any:
        for key in set(part.takes) - batch.keys() - {"references"}:
            raise missing_key(batch, type(self).__name__, key)
        if "references" not in part.takes:
            return batch
        if batch.get("reference_latents") and "references" not in batch:
            raise DataError(
                "The text encoder must see the references, and the store has only their latents. "
                "Pack it with --pipeline MODEL --only images, or with --keep-pixels."
            )
        return {**batch, "references": list(map(_in_float32, batch.get("references", ())))}

    def _check(self, dataset: Dataset) -> None:
        images = dataset.first_split.source.fields.images
        self._may_lack_images |= not images
        for part in self._parts:
            _refuse_other_family(part, dataset)
            for split in dataset.splits.all():
                part.check_references(*split.reference_counts())
            has_work = any(
                own.has(PIXELS) and not own.is_mask and not own.gives(_final_key(part))
                for own in images
            )
            if PIXELS.name in part.takes and has_work:  # or its weights are never loaded
                dataset.check_stride(part.stride, type(part).__name__.removesuffix("Encoder"))

    def _lacking(self, part: Encoder, batch: Any) -> list[str]:
        """The suffixes of the images that it is to encode."""
        own = [each for each in image_suffixes(batch) if not is_mask(batch[PIXELS.name + each])]
        done = image_suffixes(batch, _final_key(part))
        if not own and not done and not self._may_lack_images:
            raise missing_key(batch, type(self).__name__, PIXELS.name)
        return [suffix for suffix in own if suffix not in done]

    def _encoded_images(
        self, part: Encoder, batch: Any, suffix: str, draws: tuple[Any, ...]
    ) -> dict[str, torch.Tensor]:
        images = _in_float32(batch[PIXELS.name + suffix])
        chunks = images.split(self.chunk_size or len(images))
        results = [run_encoder(part, {PIXELS.name: chunk}) for chunk in chunks]
        outputs = {name: torch.cat([result[name] for result in results]) for name in part.gives}
        if (moments := outputs.get(MOMENTS.name)) is not None:
            scaling, mean = part.latent_scaling or LatentScaling(), moments.chunk(2, dim=1)[0]
            *purpose, rows = draws
            if rows is None:
                rows = batch.get("indices", torch.arange(len(mean), device=mean.device))
            noise = normal_noise(key_of(*purpose, "noise" + suffix), rows, mean[0].numel())
            noise = noise.view(mean.shape) * is_sampled(suffix, scaling)
            outputs["latents"] = scaling.sample(moments, noise)
        return {name + suffix: value for name, value in outputs.items()}

    def _before_step(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        if not step_takes_iterator(trainer):  # else the DataModule calls, as each is fetched
            self.encode_batch(batch)

    on_train_batch_start = on_validation_batch_start = _before_step
    on_test_batch_start = on_predict_batch_start = _before_step


def _refuse_other_family(part: Encoder, dataset: Dataset) -> None:
    """What a store has is not made again, so it must be what this pipeline would have made."""
    kind, option = ("vae", "images") if PIXELS.name in part.takes else ("text_encoder", "text")
    family = getattr(part, "family", None)
    for split in dataset.splits.all():
        if family and (stored := split.reader.family_of(kind)) not in (None, family):
            raise DataError(
                f"{split.source.name} holds {option} encoded for a {stored}, and this is a "
                f"{family}. Pack it again with this one, or if the two share that encoder, "
                f"pass {option}=False (--encode.{option} false)."
            )


def _in_float32(images: torch.Tensor) -> torch.Tensor:
    if images.dtype in (torch.bfloat16, torch.float16):  # undo a Trainer's rounding
        images = to_bytes(images)
    return normalize(images) if images.dtype == torch.uint8 else images.float()


def _final_key(part: Encoder) -> str:
    return "latents" if MOMENTS.name in part.gives else part.gives[0]
