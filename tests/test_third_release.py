"""A state of version 2 and a store of version 3 mean what they meant."""

import json
import shutil
from pathlib import Path

import pytest

from helpers import REPO
from third_release import END, every_kind, run_on


@pytest.fixture(autouse=True)
def copy(tmp_path):
    shutil.copytree(REPO / "tests/fixtures/third_release", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("kind", every_kind())
def test_a_checkpoint_goes_on_with_the_same_batches(kind):
    expected = json.loads(Path("batches.json").read_text())[kind]
    assert run_on(every_kind()[kind], f"{kind}.ckpt", END)[1] == expected


def test_its_roster_still_tells_what_was_seen():
    expected = json.loads(Path("batches.json").read_text())["changed"]
    assert run_on(every_kind()["changed"], "before the change.ckpt", END)[1] == expected


def test_its_store_is_not_stale(t2i):
    status, output = t2i("check", "parts/*")
    assert status == 0 and "not be compared" not in output, output
