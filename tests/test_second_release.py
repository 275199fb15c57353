"""What commit 3252769 stored opens whole, and means what it meant."""

import json
import shutil
from pathlib import Path

import pytest

from helpers import REPO
from second_release import every_kind, on_its_ranks, run_on


@pytest.fixture(autouse=True)
def copy(tmp_path):
    shutil.copytree(REPO / "tests/fixtures/second_release", tmp_path, dirs_exist_ok=True)


def expected(kind):
    return json.loads(Path("batches.json").read_text())[kind]


@pytest.mark.parametrize("kind", list(every_kind()))
def test_a_checkpoint_goes_on_with_the_same_batches(kind):
    assert on_its_ranks(run_on, kind, f"checkpoints/{kind}.ckpt") == expected(kind)
