"""Schedulers, full disks and containers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from datamodules.runtime.cores import core_count, own_cores
from helpers import REPO, finish, make_images, start

pytestmark = pytest.mark.usefixtures("with_demo")
QUIET = ("--trainer.accelerator", "cpu", "--trainer.enable_progress_bar", "false")
EVERY_STEP = (
    "--trainer.callbacks+=ModelCheckpoint",
    "--trainer.callbacks.dirpath=saved",
    "--trainer.callbacks.every_n_train_steps=2",
    "--trainer.callbacks.save_top_k=-1",
    "--trainer.callbacks.filename={step}",
)
TRAIN = ("train", *QUIET, *EVERY_STEP, "--ckpt_path", "last")


def cut(path):
    os.truncate(path, os.path.getsize(path) // 2)


def test_last_passes_over_cut_checkpoints(t2i, caplog):
    assert t2i(*TRAIN, "--trainer.max_steps", 4)[0] == 0
    cut("saved/last.ckpt")
    Path("saved/step=4.ckpt").write_bytes(b"")
    assert "cut short or damaged" in t2i("train", "--ckpt_path", "saved/last.ckpt")[1]
    status, output = t2i(*TRAIN, "--trainer.max_steps", 3)
    assert (status, output.count("passing over")) == (0, 2)
    assert torch.load("saved/last.ckpt")["global_step"] == 3


def test_a_cut_checkpoint_of_slurms_is_not_picked_up_by_lightning(t2i, monkeypatch):
    Path("runs/flow").mkdir(parents=True)
    Path("runs/flow/hpc_ckpt_1.ckpt").write_bytes(b"PK\3\4")
    for name, value in SLURM.items():
        monkeypatch.setenv(name, value)
    status, output = t2i(*TRAIN, "--trainer.max_steps", 1)
    assert (status, output.count("passing over")) == (0, 1)


def in_small_tmpfs(folder, size, *args):
    """Runs Python with a file system of its own there, and lists what is left in it."""
    mount = f"mount -t tmpfs -o size={size} none {folder}"
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-rm", "sh", "-c", mount]).returncode
    ):
        pytest.skip("needs mount namespaces")
    script = f'{mount} && "$@"; echo "status $?"; cp -r {folder} left'
    command = ["unshare", "-rm", "sh", "-c", script, "sh", sys.executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    return done.stdout + done.stderr, sorted(Path("left").iterdir())


def test_a_full_disk_leaves_only_whole_checkpoints():
    Path("saved").mkdir()
    output, left = in_small_tmpfs("saved", "10m", "-m", "datamodules", *TRAIN)
    assert "status 1" in output
    assert "No space left on device" in output
    assert "Traceback" not in output
    assert [torch.load(path)["global_step"] for path in left] == [2, 4][: len(left)] != []


def test_a_kill_during_a_save_leaves_no_cut_checkpoint(t2i):
    code = (
        "import os, sys; from datamodules.commands import main\n"
        "os.fsync = lambda _: os.path.exists('saved/step=2.ckpt') and os.kill(os.getpid(), 9)\n"
        "main(sys.argv[1:])"
    )
    finish(start("-c", code, *TRAIN))
    assert [path.name for path in Path("saved").glob("*.ckpt")] == ["step=2.ckpt"]
    (partial,) = Path("saved").glob(".*.partial")
    os.utime(partial, (0, 0))
    assert t2i(*TRAIN, "--trainer.max_steps", 3)[0] == 0
    assert not partial.exists()


def once_there(path, process):
    while not os.path.exists(path):
        assert process.poll() is None, finish(process)
        time.sleep(0.05)


@pytest.mark.parametrize("overlay", [(), ("--config", "flow", "--config", "ddp")])
def test_sigterm_is_no_success(overlay):
    process = start("-m", "datamodules", "train", *overlay, *TRAIN[1:], "--trainer.max_steps=9999")
    once_there("saved/step=2.ckpt", process)
    os.killpg(process.pid, signal.SIGTERM)  # as torchrun and schedulers do, to the workers too
    output = finish(process)
    assert (process.returncode, "Traceback" in output) == (143, False), output


def test_sigterm_is_no_success_under_a_trainer_of_ones_own(manifest):
    code = (
        "import os, datamodules, helpers\n"
        "class Model(helpers.Recorder):\n"
        "    def on_train_batch_end(self, *_): os.killpg(0, 15)\n"
        f"helpers.fit(datamodules.ImageTextDataModule('{manifest}', num_workers=2), model=Model())"
    )
    output = finish(process := start("-c", code))
    assert process.returncode == 143, output


SLURM = {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "job"}
SLURM |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGHUP])
def test_slurms_signal_saves_a_checkpoint_that_last_finds_and_resumes(
    t2i, tmp_path, monkeypatch, number
):
    plugin = {"class_path": "SLURMEnvironment", "init_args": {"requeue_signal": number.name}}
    chosen = [f"--trainer.plugins={json.dumps(plugin)}"] * (number != signal.SIGUSR1)
    (scontrol := tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    scontrol.chmod(0o755)
    with monkeypatch.context() as job:
        for name, value in (SLURM | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).items():
            job.setenv(name, value)
        process = start("-m", "datamodules", *TRAIN, *chosen, "--trainer.max_steps=9999")
    once_there("saved/step=2.ckpt", process)
    os.killpg(process.pid, number)  # as SLURM does, to the workers too
    once_there("requeued", process)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process)
    assert Path("requeued").read_text() == "requeue 7\n"

    step = torch.load(saved := "runs/flow/hpc_ckpt_1.ckpt")["global_step"]
    for path in Path("saved").iterdir():
        cut(path)
    Path("saved/step=2.ckpt").write_bytes(b"")
    os.utime(saved, (time.time() + 1,) * 2)  # the newest, even by a coarse clock
    assert "passing over" not in t2i(*TRAIN, "--trainer.max_steps", step + 3)[1]
    t2i("train", *QUIET, "--trainer.max_steps", step + 3, "--trainer.default_root_dir", "whole")
    resumed, whole = (
        torch.load(f"{folder}/last.ckpt")["state_dict"]
        for folder in ("saved", "whole/version_0/checkpoints")
    )
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)


@pytest.mark.parametrize("size", ["64m", "16k"])
def test_a_small_shm_costs_one_warning_and_leaves_nothing(tmp_path, size):
    make_images(tmp_path / "set", 64)
    Path("train.py").write_text(
        f"import sys; sys.path.append('{REPO / 'tests'}')\n"
        "import datamodules, helpers\n"
        "if __name__ == '__main__':\n"
        "    data = datamodules.ImageTextDataModule(*['set/train.jsonl'] * 2, buckets='mar_1024')\n"
        "    print('steps', len(helpers.fit(data, max_epochs=1).seen))\n"
    )
    output, left = in_small_tmpfs("/dev/shm", size, "train.py")
    assert "steps 4\nstatus 0" in output, output
    assert (output.count("--shm-size=8g"), left) == (1, [])


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/job/step", {"job/step/cpu.max": "max 1000", "job/cpu.max": "1000 1000"}, 1),
        ("4:cpu,cpuacct:/docker/f", {"cpu/cpu.cfs_quota_us": "9", "cpu/cpu.cfs_period_us": "9"}, 1),
        ("4:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9"}, None),
    ],
)
def test_the_cpu_quota_of_either_kind_of_cgroup_counts(tmp_path, groups, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert core_count(tmp_path) == (quota or len(own_cores()))
