"""What release 0.1.0 stored opens whole, and means what it meant."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from helpers import REPO, Recorder, trainer
from released import PACKS, STOP, batches_after, every_kind, pack_arguments

FIXTURE = REPO / "tests/fixtures/v1_every_kind"
KINDS = list(every_kind())


@pytest.fixture(autouse=True)
def copy(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)


def test_pairs_whose_references_now_keep_their_shape_go_on_with_the_unseen_records():
    model, data = Recorder(), every_kind()["pairs"]
    own = trainer(max_epochs=torch.load("checkpoints/pairs.ckpt")["epoch"] + 1, limit_val_batches=0)
    own.fit(model, datamodule=data, ckpt_path="checkpoints/pairs.ckpt")
    epoch = [
        step
        for step, (n, *_) in zip(model.seen, model.epochs, strict=True)
        if n == own.max_epochs - 1
    ]
    seen = sorted(index for step in epoch for index in {index for index, _ in step})
    assert (
        len(model.seen) > STOP
        and seen == data.open_dataset().splits.train[0].records.indices.tolist()
    )


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "pairs"])
def test_a_checkpoint_goes_on_with_the_same_batches(kind):
    found = batches_after(f"checkpoints/{kind}.ckpt", every_kind()[kind])
    for batch, expected in zip(found, torch.load("batches.pt")[kind], strict=True):
        assert batch.keys() - {"valid", "references"} == expected.keys() - {"valid"}
        for key, value in expected.items():
            if torch.is_tensor(value):
                slack = 1e-6 * key.startswith("latents")  # exp() rounds by the processor
                torch.testing.assert_close(batch[key], value, rtol=slack, atol=slack)
                assert batch[key].is_contiguous() == value.is_contiguous(), key
            else:
                assert batch[key] == value


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_state_is_saved(kind):
    """That pins the fingerprint's keys and digests, and the order of the batching's fields."""
    data = every_kind()[kind]
    name, own = type(data).__name__, trainer(max_steps=STOP, limit_val_batches=0)
    own.fit(Recorder(), datamodule=data, ckpt_path=f"checkpoints/{kind}.ckpt")
    own.save_checkpoint("now.ckpt")
    now, then = (torch.load(path)[name] for path in ("now.ckpt", f"checkpoints/{kind}.ckpt"))
    assert now["fingerprint"].items() >= then["fingerprint"].items()
    assert (now["version"], now["batching"][:3]) == (2, then["batching"])


def skip_unless_its_encoders_load(name):
    if name == "encoded":
        pytest.importorskip("transformers", "5", "the fixture's CLIP has that version's key names")


@pytest.mark.parametrize("name", PACKS)
def test_packing_a_store_again_encodes_nothing(t2i, name):
    skip_unless_its_encoders_load(name)

    def shards():
        return {path.name: path.stat().st_mtime_ns for path in Path(name, "shards").iterdir()}

    before = shards()
    status, output = t2i(*pack_arguments(name))
    assert status == 0, output
    assert "To encode: 0 of " in output
    assert " images and 0 of " in output
    assert shards() == before

    then, now = (json.loads((root / name / "store.json").read_text()) for root in (FIXTURE, Path()))
    assert set(now["shards"]) == set(then["shards"])
    for key in ("roles", "encoders", "preprocessing", "latent_scale"):
        assert now[key] == then[key]
    for split, entry in then["splits"].items():  # unless the hold-out now goes by key
        assert now["splits"][split]["digest"] == entry["digest"] or "val_fraction" in PACKS[name][1]
    assert now["recipe"]["settings"].items() >= then["recipe"]["settings"].items()
    sources = [each["recipe"]["source"] for each in (now, then)]
    assert sources[0]["name"] == sources[1]["name"]
    assert sources[0]["arguments"].items() >= sources[1]["arguments"].items()


@pytest.mark.parametrize("name", PACKS)
def test_a_stores_recipe_still_finds_its_source(t2i, name):
    skip_unless_its_encoders_load(name)
    Path(f"{name}.yaml").unlink()
    report = json.loads(t2i("check", name, "--json")[1])
    assert report["errors"] == 0
    assert "source not compared" not in [problem["kind"] for problem in report["problems"]]


@pytest.mark.parametrize("name", ["pixels", "copied"])
def test_a_new_store_has_the_same_shards(t2i, name):
    shutil.rmtree(name)
    assert t2i(*pack_arguments(name))[0] == 0
    now, then = ({p.name for p in (root / name / "shards").iterdir()} for root in (Path(), FIXTURE))
    assert now == then
