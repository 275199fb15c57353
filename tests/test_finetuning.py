"""The examples for FLUX and SDXL, in each of the three ways, on two processes."""

import csv
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import REPO, config, write_jsonl
from processes import run
from tiny_pipelines import build

CASES = {
    "flux_finetune": ("Flux", "FluxFineTune", "ImageTextDataModule", "t2i-demo/train.jsonl", ()),
    "sdxl_dpo": (
        "StableDiffusionXL",
        "SDXLDPO",
        "DPOPairDataModule",
        "pairs.jsonl",
        ("--model.beta=5",),
    ),
}


def light_over_dark():
    """A preference that does not depend on a random text encoder's grasp of the prompt."""
    rows = list(map(json.loads, Path("t2i-demo/train.jsonl").read_text().splitlines()))
    light, dark = (
        [r["img_path"] for r in rows if own in r["prompt"]] for own in ("white", "black")
    )
    pairs = zip(light, dark, strict=False)
    write_jsonl(Path("pairs.jsonl"), [{"win": a, "lose": b, "prompt": "a shape"} for a, b in pairs])


@pytest.mark.parametrize("example", CASES)
def test_the_loss_falls_alike_and_the_pipeline_samples(with_demo, t2i, example):
    family, model, kind, manifest, flags = CASES[example]
    pipeline = build(family)
    with torch.no_grad():  # a random VAE's noise would drown its picture
        last = pipeline.vae.quant_conv or pipeline.vae.encoder.conv_out
        last.bias[4:] = -12
    pipeline.save_pretrained("tiny")
    shutil.copy(REPO / f"examples/{example}.py", ".")
    light_over_dark()
    data = config(kind, train=manifest, image_root="t2i-demo", buckets=8, batch_size=8)
    short = ("--max-length", 24)
    assert t2i("pack", "--data", data, "--out", "all", "--pipeline", "tiny", *short)[0] == 0
    assert (
        t2i("pack", "--data", data, "--out", "some", "--pipeline", "tiny", "--only", "images")[0]
        == 0
    )

    live = ("--encode.pipeline=tiny", "--encode.max_length=24")
    common = ["--model", f"{example}.{model}", "--model.pipeline=tiny", "--model.out=tuned", *flags]
    common += ["--model.lr=3e-3", "--data.batch_size=8", "--data.null_text_ratio=0.1"]
    common += ["--config=ddp", "--trainer.max_steps=50", "--trainer.log_every_n_steps=1"]
    curves = []
    for number, way in enumerate([(data, *live), ("all",), ("some", *live)]):
        run(
            "-m",
            "datamodules",
            "train",
            "--data",
            *way,
            *common,
            "--trainer.accelerator=cpu",
            ranks=2,
        )
        with open(f"runs/default/version_{number}/metrics.csv") as file:
            curves.append([float(row["loss"]) for row in csv.DictReader(file) if row["loss"]])
        assert np.mean(curves[-1][-15:]) < 0.85 * np.mean(curves[-1][:5])
    assert np.allclose(np.array(curves)[:, :10], curves[0][:10], atol=1e-3)

    sample = runpy.run_path(f"{example}.py")["sample"]
    picture = sample("tiny", "tuned", "a red circle", height=8, width=8, num_inference_steps=2)
    assert picture.size == (8, 8)
    assert np.array(picture).std() > 0
