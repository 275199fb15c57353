"""Each command on each kind of data that a lab's own encoders and options make."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from datamodules import ImageTextDataModule, PackedDataModule
from helpers import config, make_images, records
from t2i_tokenizers import Encoder


class Vectors(Encoder):
    """As CLIP's are, with no grid among them."""

    takes, gives, signature = ("images",), ("colour",), "1"

    def encode(self, batch):
        return {"colour": batch["images"].mean((2, 3))}


class Moments(Encoder):
    takes, gives, signature, stride = ("images",), ("latent_moments",), "1", 4

    def encode(self, batch):
        return {"latent_moments": batch["images"][:, :2, ::4, ::4]}


class MomentsAndMap(Moments):
    """Its last grid is the same for all images."""

    gives = ("latent_moments", "map")

    def encode(self, batch):
        return super().encode(batch) | {"map": batch["images"][:, 0, ::4, ::4] > 5}


TYPES = ("bool", "int8", "uint8", "int16", "int32", "float16", "float64")


class EveryType(Encoder):
    takes, gives, signature = ("images",), TYPES, "1"

    def encode(self, batch):
        corner = batch["images"][:, 0, :2, :3].mul(100).round().clamp(min=0)
        return {name: corner.to(getattr(torch, name)) for name in TYPES}


def source(kind, **options):
    return {"class_path": f"datamodules.{kind}", "init_args": options}


WITH_GRIDS = ["lab.Both", f"{__name__}.Moments", f"{__name__}.MomentsAndMap"]
ENCODERS = [*WITH_GRIDS, f"{__name__}.Vectors", f"{__name__}.EveryType"]
DATA = {"buckets": [[16, 16], [16, 24]], "batch_size": 2, "hflip": 0.5, "num_workers": 0}


def pack(t2i, encoder, dtype="float32", pairs=False):
    """Twelve images, of which the sixth is a copy of the first."""
    manifest = make_images(Path("set"), 12)
    shutil.copy("set/0.png", "set/5.png")
    data = ("DPOPairDataModule", "set/pairs.jsonl") if pairs else ("ImageTextDataModule", manifest)
    flags = ("--out", "store", "--encoder", encoder, "--dtype", dtype)
    status, output = t2i("pack", "--data", config(data[0], train=data[1], **DATA), *flags)
    assert status == 0, output


def run_all(t2i, section):
    """Gives what `check` found."""
    Path("own.yaml").write_text(yaml.safe_dump(section))
    for command, *flags in (["plan"], ["preview"], ["check", "--report", "report.html"]):
        status, output = t2i(command, "--data", "own.yaml", *flags)
        assert status == 0, output
    assert Path("sheet.png").is_file() and Path("report.html").is_file()
    return json.loads(t2i("check", "--data", "own.yaml", "--json")[1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_store_in_its_own_type(t2i, encoder, dtype):
    pack(t2i, encoder, dtype)
    store = source("PackedDataModule", root="store", keep_dtype=True, batch_size=2, num_workers=0)
    found = run_all(t2i, store)
    groups = [[copy["record"] for copy in group] for group in found["duplicates"]]
    assert groups == ([[0, 5]] if encoder in WITH_GRIDS else [])


@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_mix_of_stores_of_pairs(t2i, encoder):
    pack(t2i, encoder, "bfloat16", pairs=True)
    store = source("PackedDataModule", root="store", keep_dtype=True, batch_size=2, max_crop=0.1)
    found = run_all(
        t2i, source("MixedDataModule", sources=[store] * 2, weights=[1, 2], num_workers=0)
    )
    assert [own["records"] for own in found["splits"].values()] == [12, 12]
    assert "identical pair" not in {problem["kind"] for problem in found["problems"]}


def test_an_encoders_outputs_of_any_type_are_stored(t2i):
    pack(t2i, f"{__name__}.EveryType")
    stored = records(PackedDataModule("store"))
    for index, row in records(ImageTextDataModule("set/train.jsonl", **DATA)).items():
        expected = EveryType().encode({"images": row["images"][None] / 127.5 - 1})
        for name in TYPES:
            assert stored[index][name].tolist() == expected[name][0].tolist(), name


def test_prompts_alone(t2i):
    Path("prompts.txt").write_text("".join(f"prompt {n}\n" for n in range(5)))
    found = run_all(
        t2i, source("PromptDataModule", prompts="prompts.txt", batch_size=2, num_workers=0)
    )
    assert [own["records"] for own in found["splits"].values()] == [5]
