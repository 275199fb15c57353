"""What `make gpu-check` prints: `python -m benchmarks.gpu`. It makes its own data and weights.

Without a GPU it runs the same code small, on the CPU, and its figures mean nothing.
"""

import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from PIL import Image

from benchmarks.features import flux_store
from benchmarks.images import write_manifest
from benchmarks.measure import one_pass, rate
from benchmarks.vqgan import both_vqgans
from datamodules import ImageTextDataModule, PackedDataModule, StagedDataModule
from datamodules.runtime.cores import core_count
from t2i_tokenizers.encoder import run_encoder
from t2i_tokenizers.float32 import true_float32
from t2i_tokenizers.vae import VAEEncoder
from t2i_tokenizers.vqgan import DTYPES


@dataclass(frozen=True)
class Scale:
    device: torch.device
    batch: int
    side: int  # of the images that are loaded; the encoders get half of it
    text: tuple[int, int]
    width: int  # of the networks' first layers
    steps: int
    step_seconds: float
    seconds: float  # for each measurement


FULL = Scale(torch.device("cuda"), 16, 512, (512, 4096), 128, 100, 0.1, 1.5)
SMALL = Scale(torch.device("cpu"), 2, 64, (16, 64), 32, 4, 0, 0)
WARM_UP = 3


class Row(NamedTuple):
    work: str
    result: str
    beside: str = ""


def timed(work: Callable[[], object], scale: Scale) -> float:
    """The median, in seconds."""

    def once() -> float:
        began = time.perf_counter()
        work()
        if scale.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    once()
    times = [once()]
    while sum(times) < scale.seconds:
        times.append(once())
    return median(times)


def make_photos(folder: Path, side: int) -> list[Path]:
    """Noise at several scales, which as a JPEG is about as large as a photo."""
    draw, paths = np.random.default_rng(0), [folder / f"{n}.jpg" for n in range(16)]
    for n, path in enumerate(paths):
        size = (side, side * 3 // 4)[:: 1 if n % 2 else -1]
        coarse = (
            draw.integers(0, 256, (cells, cells, 3), np.uint8) for cells in (8, 64, side // 2)
        )
        layers = [np.array(Image.fromarray(own).resize(size)) for own in coarse]
        Image.fromarray(np.average(layers, 0, (3, 2, 1)).astype(np.uint8)).save(path, quality=92)
    return paths


class Model(LightningModule):
    """Its step keeps the device busy for a set time, and waits for it at the end."""

    def __init__(self, scale: Scale) -> None:
        super().__init__()
        self.layer, self.marks = torch.nn.Linear(32 * scale.width, 32 * scale.width), []
        self.register_buffer("inputs", torch.randn(scale.batch * scale.side, 32 * scale.width))
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.scale, self.repeats, self.waited = scale, 0, {}

    @torch.no_grad()
    def work(self, repeats: int) -> None:
        for _ in range(repeats):
            self.layer(self.inputs)

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        if not self.repeats:  # in here, since that is where autocast is
            ten = timed(partial(self.work, 10), self.scale)
            self.repeats = max(1, round(10 * self.scale.step_seconds / ten))
        self.work(self.repeats)
        return self.weight.sum() * batch.get("latents", batch.get("images")).mean()

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        outputs["loss"].item()
        fetcher = self.trainer.train_dataloader.fetcher
        self.waited[fetcher] = fetcher.seconds_waited  # each stage has one
        self.marks.append((time.perf_counter(), sum(self.waited.values())))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.0)


def waiting(scale: Scale, folder: Path, photos: list[Path]) -> Iterator[Row]:
    rows = [{"image": photos[n % 16], "text": ""} for n in range(scale.batch * scale.steps)]
    manifest = write_manifest(folder / "photos.jsonl", rows)
    images = partial(ImageTextDataModule, train=manifest, buckets={"base": scale.side})
    store = partial(PackedDataModule, flux_store(folder, 16 * scale.batch, scale.text))
    edits = [row | {"source": photos[(n + 1) % 16]} for n, row in enumerate(rows)]
    edits = write_manifest(folder / "edits.jsonl", edits)
    few = write_manifest(folder / "few.jsonl", rows[: 2 * scale.batch + 1])

    def staged(batch_size: int) -> StagedDataModule:
        stages = [images(buckets=scale.side // 2), images()]
        return StagedDataModule(stages, [WARM_UP + scale.steps // 2], batch_size=batch_size)

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    for name, data, precision in (
        (f"JPEG to {scale.side} px", images, "bf16-mixed"),
        (
            "the same with a reference",
            partial(images, train=edits, references="source"),
            "bf16-mixed",
        ),
        ("short epochs with short steps", partial(images, train=few, repeats=1.5), "bf16-mixed"),
        ("a change of stage", staged, "bf16-mixed"),
        (f"packed {scale.text} text", store, "bf16-mixed"),
        (f"packed {scale.text} text", store, "bf16-true"),
        (f"packed {scale.text} text, keep_dtype", partial(store, keep_dtype=True), "bf16-true"),
    ):
        options = {"accelerator": scale.device.type, "devices": 1, "precision": precision}
        trainer = Trainer(max_steps=WARM_UP + scale.steps, **options, **dict.fromkeys(quiet, False))
        trainer.fit(model := Model(scale), datamodule=data(batch_size=scale.batch))
        seconds, waited = np.subtract(model.marks[-1], model.marks[WARM_UP - 1])
        pace = f"{seconds / scale.steps * 1e3:.0f} ms a step"
        yield Row(f"Waiting for data: {name}, {precision}", f"{waited / seconds:.1%}", pace)


def workers(scale: Scale, folder: Path) -> Iterator[Row]:
    """As many as there are cores for."""
    rates = {}
    for count in (n for n in (1, 2, 4, 8, 16) if n <= core_count()):
        options = {"buckets": {"base": scale.side}, "batch_size": scale.batch, "num_workers": count}
        data = ImageTextDataModule(folder / "photos.jsonl", **options)
        loader = data.train_dataloader()
        next(iter(loader))  # which starts them
        rates[count] = rate(one_pass(loader))
        data.teardown()
        yield Row(
            f"Loading JPEG: {count} workers",
            f"{rates[count]:.0f} images/s",
            f"{rates[count] / rates[1]:.1f}x one worker",
        )


def transfers(scale: Scale) -> Iterator[Row]:
    for name, shape, dtype in (
        ("pixels as uint8", (3, scale.side, scale.side), torch.uint8),
        ("pixels as float32", (3, scale.side, scale.side), torch.float32),
        ("text as bfloat16", scale.text, torch.bfloat16),
        ("text as float32", scale.text, torch.float32),
    ):
        plain = torch.ones(scale.batch, *shape, dtype=dtype)
        pinned = plain.pin_memory() if scale.device.type == "cuda" else plain
        copies = (
            partial(t.to, scale.device, non_blocking=True, copy=True) for t in (pinned, plain)
        )
        fast, slow = (timed(copy, scale) * 1e3 for copy in copies)
        work = f"Transfer: {name}, {plain.nbytes / 1e6:.0f} MB"
        yield Row(work, f"{fast:.2f} ms", f"{slow:.2f} ms if not pinned")


def at_precision(encode: Callable[..., Any], images: torch.Tensor, precision: str) -> torch.Tensor:
    """As a training script would run a stock module: with torch's defaults, so TF32 on a GPU."""
    dtype = None if precision == "32" else DTYPES[precision]
    with torch.autocast(images.device.type, dtype, enabled=bool(dtype)):
        return encode(images)


def beside_stock(name: str, own: float, stock: float, agreement: str, scale: Scale) -> Row:
    speed = f"{scale.batch / own:.0f} images/s, {agreement}"
    return Row(name, speed, f"{stock / own:.2f}x the stock module")


@torch.no_grad()
def vqgans(scale: Scale, folder: Path, images: torch.Tensor) -> Iterator[Row]:
    upstream, vqgan = both_vqgans(images, folder, ch=scale.width)
    with true_float32():
        expected = upstream(images).flatten()
    for precision, channels_last in product(DTYPES, (False, True)):
        stock = timed(partial(at_precision, upstream, images, precision), scale)
        vqgan.channels_last = channels_last
        encode = partial(vqgan.encode, images, precision=precision)
        equal = f"{(encode().flatten() == expected).float().mean():.1%} equal tokens"
        name = f"VQGAN, {precision}, channels {'last' if channels_last else 'first'}"
        yield beside_stock(name, timed(encode, scale), stock, equal, scale)


@torch.no_grad()
def vaes(scale: Scale, folder: Path, images: torch.Tensor) -> Iterator[Row]:
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(  # Stable Diffusion's
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[scale.width * factor for factor in (1, 2, 4, 4)],
        layers_per_block=2,
        force_upcast=False,
    )
    vae.save_pretrained(folder / "vae")
    with true_float32():
        expected = vae.to(scale.device).eval().encode(images).latent_dist.parameters
    for precision, dtype in DTYPES.items():
        own = AutoencoderKL.from_pretrained(folder / "vae", torch_dtype=dtype).to(scale.device)
        stock = timed(partial(own.encode, images.to(dtype)), scale)
        (encoder := VAEEncoder(str(folder / "vae"), precision)).to(scale.device)
        encode = partial(run_encoder, encoder, {"images": images})
        error = f"{(encode()['latent_moments'] - expected).norm() / expected.norm():.2%} off"
        yield beside_stock(f"VAE, {precision}", timed(encode, scale), stock, error, scale)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    scale = FULL if torch.cuda.is_available() else SMALL
    device = torch.cuda.get_device_name() if scale is FULL else "No GPU, so this is only a trial"
    print(f"{device}; {core_count()} cores; torch {torch.__version__}; batches of {scale.batch}\n")
    print("| Work | Result | Beside it |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        os.environ["T2I_CACHE_DIR"] = str((folder := Path(name)) / "cache")
        photos, side = make_photos(folder, 2 * scale.side), scale.side // 2
        pixels = [np.array(Image.open(path).resize((side, side))) for path in photos[: scale.batch]]
        images = (torch.tensor(np.array(pixels)).permute(0, 3, 1, 2) / 127.5 - 1).contiguous()
        for rows in (
            waiting(scale, folder, photos),
            workers(scale, folder),
            transfers(scale),
            vqgans(scale, folder, images.to(scale.device)),
            vaes(scale, folder, images.to(scale.device)),
        ):
            for row in rows:
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
