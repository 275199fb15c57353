"""Finds the steps around a step number or a checkpoint, and draws their batches."""

import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from datamodules.datasets.base import Dataset
from datamodules.datasets.split import Split
from datamodules.datasets.stages import Stages
from datamodules.datasets.stream import STAGE
from datamodules.errors import DataError
from datamodules.imaging.decode import Decoded, decode
from datamodules.imaging.geometry import covering_size, resize
from datamodules.io.storage import DataPath
from datamodules.load.batch import image_suffixes, is_mask
from datamodules.load.readers.images import ImageReader
from datamodules.plan.position import find_state, read_state
from datamodules.plan.steps import Step
from datamodules.sources.fields import LOSER, REFERENCE, WINNER
from datamodules.tools.pictures import Cell, contact_sheet, false_colour, token_colours
from t2i_tokenizers.checkpoints import read_checkpoint
from t2i_tokenizers.vae import VAEEncoder
from t2i_tokenizers.vqgan import VQGAN

_NAMES = {WINNER: "winner", LOSER: "loser", REFERENCE: "reference"}


class Named(NamedTuple):
    name: str
    step: Step
    dataset: Dataset


def steps_from(stages: Stages, first: int, world_size: int, count: int) -> list[Named]:
    found: list[Named] = []
    for stretch in stages.stretches(world_size):
        numbers = range(
            max(first, stretch.first), min(first + count, stretch.first + stretch.length)
        )
        for number in numbers:
            stage, start, at = stretch.stream.stage, stretch.start, number - stretch.first
            name = f"step {number} (epoch {start.epoch}, batch {start.step + at})"
            name += "" if stage is None else f", stage {stage}"
            found.append(Named(name, stretch.plan[at], stages.datasets[stage or 0]))
        if len(found) == count:
            break
    return found


def steps_before(stages: Stages, checkpoint: DataPath, count: int) -> list[Named]:
    """The run's last steps, as far back as the start of their epoch or stage."""
    state = find_state(content := read_checkpoint(_file_with_state(checkpoint)))
    if state is None:
        raise DataError(f"{checkpoint} has no position in the data. Use --step instead.")
    end, batching, _ = read_state(state)
    dataset = stages.datasets[min(state.get(STAGE, 0), len(stages.steps))]
    dataset = dataset.resumed(state, content.get("datamodule_hyper_parameters") or {})
    if found := dataset.changes_since(state):
        raise DataError(f"{checkpoint} was made with other data:\n{found}\nPass that run's config.")
    stream = replace(dataset.stream(1), batching=batching)
    plan = stream.rest(replace(end, step=0))
    first = stream.steps_per_epoch - len(plan)
    numbers = range(max(first, end.step - count), end.step)
    if not numbers:
        raise DataError(f"{checkpoint} was saved before its run took a step. Use --step instead.")
    return [Named(f"epoch {end.epoch}, batch {n}", plan[n - first], dataset) for n in numbers]


def _file_with_state(checkpoint: DataPath) -> Path:
    """In a folder of shards, FSDP's `meta.pt` or DeepSpeed's model states hold the position."""
    if checkpoint.is_folder():
        names = checkpoint.glob("meta.pt") or checkpoint.glob("*/*model_states.pt")
        if not names:
            raise DataError(f"{checkpoint} is a folder, but no whole checkpoint. Name another.")
        checkpoint /= names[0]
    return Path(checkpoint.on_disk().text)


@dataclass
class Painter:
    vqgan: VQGAN | None
    vae: VAEEncoder | None

    @classmethod
    def load(cls, vqgan: str | None, config: str | None, vae: str | None) -> "Painter":
        return cls(
            VQGAN.load(vqgan, config) if vqgan else None,
            VAEEncoder(vae) if vae else None,
        )

    def sheet(self, steps: list[Named], rank: int) -> Image.Image:
        sheets = []
        for name, step, dataset in (
            own._replace(step=part) for own in steps for part in own.step.parts
        ):
            split = dataset.splits.train[step.source]
            batch, _ = split.load(step, rank, training=True)
            views = split.context(step, rank, training=True).choices(step.rows_of(rank)[0]).views
            cells = [self._cell(batch, row, split, view.flip) for row, view in enumerate(views)]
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

    def _cell(self, batch: dict[str, Any], row: int, split: Split, flip: bool) -> Cell:
        index, pictures, notes = int(batch["indices"][row]), [], []
        declared = [image.suffix for image in split.source.fields.images]
        for slot, suffix in enumerate(dict.fromkeys(declared + image_suffixes(batch))):
            keys = {name: name + suffix for name in ("images", "latents", "image_tokens")}
            own = {name: batch[key][row : row + 1] for name, key in keys.items() if key in batch}
            if not own and slot in split.source.fields.reference_slots:
                continue
            shown, remark = self._pictures(own, split)
            pictures += [picture[0] for picture in shown]
            if (whole := _with_what_was_cropped(batch, row, split, slot, flip)) is not None:
                lost = 1 - own["images"][0, 0].numel() / whole[0].numel()
                pictures[-len(shown)], remark = whole, f"{remark}, {lost:.0%} cropped away"
            name = _NAMES.get(
                suffix[1:], re.sub(r"^ref(\d+)$", r"reference \1", suffix[1:]) or f"#{index}"
            )
            where = (
                _short(split.source.describe(index, slot)) if slot < len(declared) else "(added)"
            )
            notes.append(f"{name} {where}{remark}")
        for key in (column.key for column in split.source.fields.columns):
            value = batch[key][row]
            notes.append(f"{key}: {value.numpy() if torch.is_tensor(value) else value!s}")
        notes += ["a repeat that evens out the ranks"] * (not batch["valid"][row])
        prompt = batch["prompts"][row] if "prompts" in batch else "(embedding only)"
        return pictures, ["(text dropped)" if batch["text_dropped"][row] else prompt, *notes]

    @torch.no_grad()
    def _pictures(self, one: dict[str, Tensor], split: Split) -> tuple[list[Tensor], str]:
        """What there is to show of one image, and a remark on it."""
        pictures, remark = [], ""
        if "images" in one:
            pictures.append(images := one["images"].expand(-1, 3, -1, -1))
            if self.vqgan and not is_mask(one["images"]):
                pictures.append(again := self.vqgan.decode(self.vqgan.encode(images)))
                remark = f", PSNR {-10 * (again - images / 255).square().mean().log10():.1f} dB"
        if "image_tokens" in one:
            tokens = one["image_tokens"]
            pictures.append(self.vqgan.decode(tokens) if self.vqgan else token_colours(tokens))
        if "latents" in one and self.vae:
            pictures.append(self.vae.decode(split.reader.latent_scaling.undo(one["latents"])))
        elif "latents" in one:
            pictures.append(false_colour(one["latents"]))
        return pictures, remark


def _with_what_was_cropped(
    batch: dict[str, Any], row: int, split: Split, slot: int, flip: bool
) -> Tensor | None:
    """A target as it is in the batch, amid the dimmed rest of its picture. None if that is all."""
    reader, images = split.reader, split.source.fields.images
    if not isinstance(reader, ImageReader) or slot >= len(images) or not images[slot].is_target:
        return None
    crop, (top, left) = (
        batch[key + images[slot].suffix][row] for key in ("images", "crop_offsets")
    )
    picture = reader.source.picture(int(batch["indices"][row]), slot)
    pixels = decode(picture, reader.source.limits, reader.decoding)
    size = covering_size(Decoded.whole(pixels).size, (crop.shape[1], crop.shape[2]))
    if not 1.02 < math.prod(size) / crop[0].numel() < 8:
        return None
    whole = torch.from_numpy(resize(pixels, size).copy()).permute(2, 0, 1) // 3 + 85
    whole = whole.flip(2) if flip else whole
    whole[:, top : top + crop.shape[1], left : left + crop.shape[2]] = crop
    return whole


def _short(name: str) -> str:
    """The last two parts of a path."""
    return "/".join(name.split(os.sep)[-2:])
