"""What programs and stored files depend on."""

import ast
import hashlib
import inspect
import json
import re
from importlib import import_module

import numpy as np
import pytest
import torch

import datamodules
import t2i_tokenizers
from datamodules import ImageTextDataModule, MixedDataModule, PackedDataModule, reference
from datamodules.commands import COMMANDS, STAGES
from helpers import RANDOM, REPO, Recorder, epoch, fit, records, signatures, sizes_only
from second_release import with_released_keys

FIXTURES = REPO / "tests/fixtures"


def parameters(function):
    own = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in own if p.name != "self"]))


def interface():
    lines = [f"batch key {key}" for key in datamodules.Batch.__annotations__]
    for package in (datamodules, t2i_tokenizers, reference):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            plain = name in ("Batch", "DataError", "VQGAN")
            lines.append(path if plain else path + parameters(value))
            if (plain and name != "VQGAN") or package is reference or inspect.isfunction(value):
                continue
            ours = [c for c in value.__mro__ if c.__module__.startswith(("datamodules", "t2i_"))]
            options = inspect.signature(value).parameters
            for member in sorted({n for c in ours for n in vars(c) if n[0] != "_"} - set(options)):
                found = getattr(value, member)
                if not member.startswith("on_") or member == "on_after_batch_transfer":
                    lines.append(
                        f"{path}.{member}" + (parameters(found) if callable(found) else "")
                    )
    for command in COMMANDS.keys() - {"train", *STAGES}:
        options = import_module(f"datamodules.commands.{command}").parser()._option_string_actions
        lines += [f"t2i {command} {option}" for option in options]
    configs = REPO / "configs"
    return sorted(
        lines + [f"config {path.relative_to(configs)}" for path in configs.rglob("*.yaml")]
    )


def frozen_lines():
    return (FIXTURES / "interface.txt").read_text().splitlines()


def parsed(line):
    """(name, {parameter: default} by position, the same for keyword-only ones, starred ones)."""
    name, bracket, rest = line.partition("(")
    if not bracket:
        return name, None
    own = ast.parse(f"def f({rest}: ...").body[0].args
    defaults = [None] * (len(own.args) - len(own.defaults)) + own.defaults
    positional, named = (
        {each.arg: value and ast.unparse(value) for each, value in zip(*pairs, strict=True)}
        for pairs in ((own.args, defaults), (own.kwonlyargs, own.kw_defaults))
    )
    return name, (positional, named, {each.arg for each in (own.vararg, own.kwarg) if each})


def broken(frozen, present):
    """The frozen lines that a program can no longer rely on."""

    def kept(name, then):
        if name not in now or then is None or now[name] is None:
            return name in now and now[name] == then
        (positional, named, starred), (old_positional, old_named, old_starred) = now[name], then
        old, new = old_positional | old_named, positional | named
        return (
            list(positional)[: len(old_positional)] == list(old_positional)
            and all(key in new and default in (None, new[key]) for key, default in old.items())
            and all(default is not None for key, default in new.items() if key not in old)
            and starred >= old_starred
        )

    now = dict(map(parsed, present))
    return [line for line in frozen if not kept(*parsed(line))]


def test_public_names_signatures_keys_and_flags():
    frozen = [line for line in frozen_lines() if not line.startswith("t2i train")]
    assert broken(frozen, interface()) == []


@pytest.mark.parametrize(
    ("present", "accepted"),
    [
        (["f(a, b=1, *, c=2)", "g"], True),
        (["f(a, b=1, d=0, *, e=None, c=2)"], True),
        (["f(a=None, b=1, *, c=2)"], True),
        ([], False),
        (["f"], False),
        (["f(a, b=1)"], False),
        (["f(a, b=2, *, c=2)"], False),
        (["f(a, b, *, c=2)"], False),
        (["f(x, b=1, *, c=2)"], False),
        (["f(a, d=0, b=1, *, c=2)"], False),
        (["f(a, *, b=1, c=2)"], False),
        (["f(a, b=1, *, c=2, d)"], False),
    ],
)
def test_additions_pass_and_changes_do_not(present, accepted):
    assert (not broken(["f(a, b=1, *, c=2)"], present)) == accepted


def test_flags_of_train(t2i):
    usage = t2i("train", "--help")[1]
    # Where a flag is defined, and not where the help of another one mentions it.
    definitions = re.findall(r"(?m)^  (-\S.*?)(?:  |$)", usage)
    flags = {word for line in definitions for word in re.split(r"[ ,\[=]", line)}
    frozen = {line.split()[-1] for line in frozen_lines() if line.startswith("t2i train")}
    assert frozen
    assert frozen - flags == set()


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def streams(manifest, folder):
    """Each kind of plan, and the draws, for fixed seeds."""
    path = sizes_only(folder, [(100 + n * 37 % 700, 100 + n * 91 % 800) for n in range(1000)])
    single = ImageTextDataModule(path, batch_size=4, seed=7, max_crop=None)
    modules = {
        "buckets": single,
        "pixel budget": ImageTextDataModule(
            path, buckets=["mar_256", "mar_512"], pixels_per_batch=600_000, max_crop=None
        ),
        "mix": MixedDataModule(
            [single, ImageTextDataModule(manifest, batch_size=4, max_crop=None)], [0.7, 0.3]
        ),
    }
    found = {
        name: digest(
            [[step.indices.tolist(), step.size] for n in (0, 5) for step in data.plan(n, 3)]
        )
        for name, data in modules.items()
    }
    first, second = (
        ImageTextDataModule(manifest, batch_size=size, val_fraction=0.2, **RANDOM)
        for size in (6, 4)
    )
    start = {"format": "t2i-datamodules", "version": 1, "epoch": 0, "step": 0, "finished": False}
    fingerprint = json.loads((FIXTURES / "streams.json").read_text())["fingerprint"]
    first.load_state_dict(
        start | {"fingerprint": fingerprint, "batching": [6, 1, None], "history": []}
    )
    batches = [next(iter(first.train_dataloader()))]
    second.load_state_dict(first.state_dict())
    batches += epoch(second)
    keys = ("indices", "prompts", "crop_offsets")
    stored = epoch(version_1(batch_size=4, seed=7))[0]
    mean, log_variance = stored["latent_moments"].chunk(2, dim=1)
    noise = (stored["latents"] / version_1().latent_scale - mean) / (log_variance / 2).exp()
    return found | {
        "latent noise": [round(value, 2) for value in noise[:, 0, 0, :2].flatten().tolist()],
        "first step": single.plan(0, 2)[0].indices.tolist(),
        "held out": list(records(first)),
        "draws and elastic rest": digest(
            [[np.array(b[key]).tolist() for key in keys] for b in batches]
        ),
        "fingerprint": first.state_dict()["fingerprint"],
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_seed_gives_the_indices_that_checkpoints_rely_on(manifest, tmp_path):
    assert streams(manifest, tmp_path) == json.loads((FIXTURES / "streams.json").read_text())


def version_1(**options):
    return PackedDataModule(FIXTURES / "v1/store", null_text_ratio=0.2, num_workers=0, **options)


def test_a_store_of_version_1_opens_whole():
    expected, rows = torch.load(FIXTURES / "v1/expected.pt")["records"], records(version_1())
    assert rows.keys() == expected.keys()
    for index, row in expected.items():
        for key, value in row.items():
            found = rows[index][key]
            assert torch.equal(found, value) if torch.is_tensor(value) else found == value


def test_a_checkpoint_of_version_1_resumes_where_it_was():
    """It was saved in an epoch whose batch size had already changed once."""
    model = fit(version_1(batch_size=3), FIXTURES / "v1/step.ckpt", Recorder(), max_epochs=2)
    assert [[index for index, _ in batch] for batch in model.seen] == torch.load(
        FIXTURES / "v1/expected.pt"
    )["indices"]


def test_a_store_of_version_2_opens_whole():
    """With extra columns, weighted captions, a mask and a test split."""
    data = PackedDataModule(FIXTURES / "v2/extras", batch_size=3, max_crop=None, num_workers=0)
    batches = [*map(with_released_keys, epoch(data) + epoch(data)), *data.test_dataloader()]
    expected = json.loads((FIXTURES / "v2/extras.json").read_text())
    assert signatures(batches) == expected
