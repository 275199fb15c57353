"""The README's code and the examples run as they are written."""

import re
import runpy
import shlex
import shutil
import sys

import pytest
import torch

from helpers import REPO

pytestmark = pytest.mark.usefixtures("with_demo")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPO / name).read_text(), re.DOTALL)


def test_the_readmes_python():
    (code,) = blocks("README.md", "python")
    exec(code, found := {"__name__": "__main__"})
    assert found["data"].trainer.global_step == 20


def test_the_readmes_commands(t2i, tmp_path):
    lines = (
        shlex.split(line, comments=True)
        for line in "".join(blocks("README.md", "bash")).replace("\\\n", "").splitlines()
    )
    for program, *args in filter(None, lines):
        if program == "make":
            assert f"\n{args[0]}:" in (REPO / "Makefile").read_text()
        else:
            status, output = t2i(*args)
            assert (program, status) == ("t2i", 0), output
    assert len(list(tmp_path.glob("runs/*/version_0/checkpoints/last.ckpt"))) == 3


def test_the_tokenizer_pages_python():
    found = {"images": torch.zeros(1, 3, 8, 12)}
    for code in blocks("docs/tokenizers.md", "python"):
        exec(code, found)
    assert found["body"].shape == (1, 512)
    assert found["pixels"].shape == (1, 3, 8, 12)


def test_links_between_pages_lead_somewhere():
    for page in (REPO / "README.md", *REPO.glob("docs/*.md")):
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if heading:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
                words = (re.findall(r"[\w-]+", title.lower()) for title in titles)
                assert heading in map("-".join, words), (page, heading)


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *args])
        runpy.run_path(str(REPO / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_a_diffusers_unet_learns(example):
    torch.manual_seed(0)
    last = example("diffusers_unet.py", "t2i-demo/mscoco_features")[-1]
    assert float(last.split()[-1]) < 0.8  # guessing zero gives 1


def test_a_fabric_loop_resumes_exactly(example, tmp_path):
    whole = example("fabric_loop.py", "t2i-demo/classes", "14")
    (tmp_path / "loop.ckpt").unlink()
    parts = [
        line for n in ("4", "6", "14") for line in example("fabric_loop.py", "t2i-demo/classes", n)
    ]
    assert len(whole) == 14
    assert parts == whole


def test_a_new_source_format(example):
    lines = example("new_source.py", shutil.make_archive("set", "zip", "t2i-demo/sidecars"))
    assert len(lines) == 12
    assert all(re.fullmatch(r"\(8, 3, \d+, \d+\) a \w+ \w+ on \w+", line) for line in lines)


def test_an_accelerate_loop_resumes_exactly(example, tmp_path):
    whole = example("accelerate_loop.py", "t2i-demo/classes", "14")
    shutil.rmtree(tmp_path / "state")
    parts = [line for n in "428" for line in example("accelerate_loop.py", "t2i-demo/classes", n)]
    assert len(whole) == 14
    assert parts == whole


def test_a_controlnet_learns_from_edges(example):
    torch.manual_seed(0)
    losses = [
        float(line[5:])
        for line in example("controlnet_edges.py", "t2i-demo/train.jsonl")
        if line.startswith("loss")
    ]
    assert losses[-1] < 0.7 * losses[0]  # under heavy noise, edges cannot tell the colours


def test_dpo_weighted_by_a_margin_prefers_the_winners(example):
    torch.manual_seed(0)
    assert float(example("dpo_margin.py", "t2i-demo/pairs.jsonl")[-1].split()[-1]) > 0.7


def test_the_customising_pages_config(t2i, tmp_path):
    (tmp_path / "own.yaml").write_text(blocks("docs/customising.md", "yaml")[0])
    status, output = t2i("train", "--data", "own.yaml", "--data.buckets=8", "--trainer.max_steps=2")
    assert status == 0, output


def test_the_encoder_pages_own_encoder(t2i, tmp_path):
    (tmp_path / "my_encoder.py").write_text(blocks("docs/encoders.md", "python")[0])
    flags = ("--encode.encoder=my_encoder.Patches", "--model.channels=4", "--trainer.max_steps=2")
    status, output = t2i("train", *flags)
    assert status == 0, output
