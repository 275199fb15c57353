"""Every recipe runs, with tiny models and small buckets; and the table of options is the code's."""

import inspect
import json
import re
import shlex
import shutil
import uuid
from pathlib import Path

import pytest
import torch

import datamodules as dm
from helpers import REPO, make_edits

SECTIONS = (REPO / "docs/recipes.md").read_text().split("\n## ")[1:]
RECIPES = {re.search(r"# (\S+\.yaml)", section)[1]: section for section in SECTIONS}
FAMILIES = {
    "black-forest-labs/FLUX.1-dev": "Flux",
    "black-forest-labs/FLUX.1-Kontext-dev": "FluxKontext",
    "stable-diffusion-v1-5/stable-diffusion-v1-5": "StableDiffusion",
    "stabilityai/stable-diffusion-xl-base-1.0": "StableDiffusionXL",
}


def block(section, language):
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def lay_out_the_users_files():
    Path("examples").symlink_to(REPO / "examples")
    shutil.copytree("t2i-demo/sidecars", "photos")
    for folder, numbers in (("img/20_sks dog", range(3)), ("reg/1_dog", range(3, 12))):
        Path(folder).mkdir(parents=True)
        for n in numbers:
            shutil.copy(f"photos/{n}.jpg", folder)
    for folder, file in (("pickapic", "pick_a_pic.parquet"), ("bucket/shards", "webdataset.tar")):
        Path(folder).mkdir(parents=True)
        shutil.copy(f"t2i-demo/{file}", folder)
    make_edits(Path("set"), 8)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_and_resumes(name, with_demo, t2i, saved, request):
    lay_out_the_users_files()
    config, flags = block(RECIPES[name], "yaml"), ["--data.num_workers=0"]
    config = re.sub(r"mar_(256|512|1024)", "[[16, 16], [16, 32]]", config)
    config = config.replace("edits.jsonl", "set/edits.jsonl").replace("[200000]", "[1]")
    for model in (model for model in FAMILIES if model in config):
        config = config.replace(model, saved(FAMILIES[model])[1])
    if "s3://" in config:
        s3 = request.getfixturevalue("s3")
        config = config.replace("s3://bucket", s3.upload("bucket", uuid.uuid4().hex))
        flags.append(f"--data.storage_options={json.dumps(s3.options)}")
    Path(name).write_text(config)

    commands = [shlex.split(line)[1:] for line in block(RECIPES[name], "bash").splitlines()]
    resumed = next(command for command in commands if "last" in command)
    for command, steps in (*((command, 2) for command in commands), (resumed, 3)):
        short = [f"--trainer.max_steps={steps}", "--trainer.accelerator=cpu"] * (
            command[0] == "train"
        )
        status, output = t2i(*command, *flags, *short)
        assert status == 0, output
    (last,) = Path("runs").glob("*/version_1/checkpoints/last.ckpt")
    assert torch.load(last)["global_step"] == 3 and "starts from the beginning" not in output
    assert name != "lora.yaml" or list(Path("flux-tuned").glob("*lora*.safetensors"))


KINDS = {
    "I": [dm.ImageTextDataModule, dm.DPOPairDataModule],
    "P": [dm.PackedDataModule],
    "T": [dm.PromptDataModule],
    "C": [dm.MSCOCOFeatureDataModule],
    "J": [dm.JDBFeatureDataModule],
    "M": [dm.MixedDataModule],
    "S": [dm.StagedDataModule],
}


def test_the_table_of_options_agrees_with_the_code():
    assert {kind.__name__ for kinds in KINDS.values() for kind in kinds} == {
        name for name in dm.__all__ if name.endswith("DataModule")
    }
    rows = re.findall(
        r"(?m)^\| (`.*?) \| (.*?) \| ([^|]*?) ?\|", (REPO / "docs/options.md").read_text()
    )
    listed = {letter: [] for letter in KINDS}
    for names, letters, default in rows:
        letters = list(KINDS) if letters == "all" else letters.split()
        for name in re.findall(r"\w+", names):
            found = inspect.signature(KINDS[letters[0]][0]).parameters[name]
            assert default == ("" if found.default is found.empty else repr(found.default)), name
            for letter in letters:
                listed[letter].append(name)
    for letter, kinds in KINDS.items():
        for kind in kinds:
            assert sorted(listed[letter]) == sorted(inspect.signature(kind).parameters), kind
