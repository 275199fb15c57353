"""Finds the steps around a step number or a checkpoint, and draws their batches."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from datamodules.batch import LOSE, REF, ROLES, WIN
from datamodules.errors import DataError
from datamodules.load.split import Split
from datamodules.modules.base import BaseDataModule
from datamodules.modules.position import Position, find_state, read_state
from datamodules.modules.ranks import differences
from datamodules.pack.encoders import load_vae
from datamodules.pictures import Cell, contact_sheet, false_colour, token_colours
from datamodules.plan.steps import Step
from t2i_tokenizers.checkpoints import read_checkpoint
from t2i_tokenizers.vqgan import VQGAN

Named = tuple[str, Step]
_NAMES = {WIN: "winner", LOSE: "loser", REF: "reference"}


def steps_from(data: BaseDataModule, first: int, world_size: int, count: int) -> list[Named]:
    length = len(data.plan(0, world_size))
    places = (divmod(number, length) for number in range(first, first + count))
    return [
        (f"step {e * length + n} (epoch {e}, batch {n})", data.plan(e, world_size)[n])
        for e, n in places
    ]


def steps_before(data: BaseDataModule, checkpoint: Path, count: int) -> list[Named]:
    """The last steps that were trained on, as far back as the start of their epoch."""
    state = find_state(read_checkpoint(checkpoint))
    if state is None:
        raise DataError(f"{checkpoint} has no position in the data. Use --step instead.")
    if found := differences(state["fingerprint"], data._fingerprint, "then", "now"):
        raise DataError(f"{checkpoint} was made with other data:\n{found}\nPass that run's config.")
    end, batching = read_state(state)
    run = replace(data._run(), batching=batching)
    plan = run.rest(Position(end.epoch, 0, end.history))
    first = run.steps_per_epoch - len(plan)
    numbers = range(max(first, end.step - count), end.step)
    if not numbers:
        raise DataError(f"{checkpoint} was saved before its run took a step. Use --step instead.")
    return [(f"epoch {end.epoch}, batch {n}", plan[n - first]) for n in numbers]


@dataclass
class Painter:
    vqgan: VQGAN | None
    vae: Any

    @classmethod
    def load(cls, vqgan: str | None, config: str | None, vae: str | None) -> "Painter":
        return cls(VQGAN.load(vqgan, config) if vqgan else None, load_vae(vae) if vae else None)

    def sheet(self, data: BaseDataModule, steps: list[Named], rank: int) -> Image.Image:
        sheets = []
        for name, step in steps:
            split = data._splits.train[step.source]
            batch, _ = split.load(step, rank, training=True)
            cells = [self._cell(batch, row, split) for row in range(len(batch["indices"]))]
            bucket = f", bucket {step.size[0]}x{step.size[1]}" if step.size else ""
            title = (
                f"{name}, rank {rank} of {len(step.indices)}{bucket}: {_short(split.source.name)}"
            )
            sheets.append(contact_sheet(cells, title))
        size = (max(sheet.width for sheet in sheets), sum(sheet.height for sheet in sheets))
        whole, top = Image.new("RGB", size, "white"), 0
        for sheet in sheets:
            whole.paste(sheet, (0, top))
            top += sheet.height
        return whole

    def _cell(self, batch: dict[str, Any], row: int, split: Split) -> Cell:
        index, pictures, notes = int(batch["indices"][row]), [], []
        roles = [
            r for r in ROLES if any(k + r in batch for k in ("images", "latents", "image_tokens"))
        ]
        for slot, role in enumerate(roles):
            own = {
                key.removesuffix(role): value[row : row + 1]
                for key, value in batch.items()
                if key.endswith(role)
            }
            shown, remark = self._pictures(own, split)
            pictures += [picture[0] for picture in shown]
            name = _NAMES.get(role, f"#{index}")
            notes.append(f"{name} {_short(split.source.describe(index, slot))}{remark}")
        prompt = batch["prompts"][row] if "prompts" in batch else "(embedding only)"
        return pictures, ["(text dropped)" if batch["text_dropped"][row] else prompt, *notes]

    @torch.no_grad()
    def _pictures(self, one: dict[str, Any], split: Split) -> tuple[list[Tensor], str]:
        """What there is to show of one image, and a remark on it."""
        pictures, remark = [], ""
        if "images" in one:
            pictures.append(images := one["images"])
            if self.vqgan:
                pictures.append(again := self.vqgan.decode(self.vqgan.encode(images)))
                remark = f", PSNR {-10 * (again - images / 255).square().mean().log10():.1f} dB"
        if "image_tokens" in one:
            tokens = one["image_tokens"]
            pictures.append(self.vqgan.decode(tokens) if self.vqgan else token_colours(tokens))
        if "latents" in one and self.vae:
            scale, shift = split.build.latent_scaling  # type: ignore[attr-defined]
            if one["latents"].shape[1] != (channels := self.vae.config.latent_channels):
                raise DataError(f"The VAE takes {channels} channels, which these latents lack.")
            pictures.append((self.vae.decode(one["latents"] / scale + shift).sample + 1) / 2)
        elif "latents" in one:
            pictures.append(false_colour(one["latents"]))
        return pictures, remark


def _short(name: str) -> str:
    """The last two parts of a path."""
    return "/".join(name.split(os.sep)[-2:])
