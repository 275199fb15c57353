"""Floats on their way to a device: their type, their pinning, and `make gpu-check`."""

import os
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from datamodules import MSCOCOFeatureDataModule, PackedDataModule
from datamodules.load.device_noise import normal_noise
from helpers import REPO, Recorder, config, epoch, finish, fit, make_features, start
from t2i_tokenizers import VQGAN

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
FLOATS = ("latent_moments", "latents", "text_embeds")


def make_store(t2i, tmp_path, dtype, width):
    root = make_features(tmp_path / "set", 12, captions=1)
    draw = np.random.default_rng(0)
    for path in [root / "empty_context.npy", *root.glob("train/*")]:
        shape = (77, width) if "_" in path.name else (8, width // 8, 16)
        np.save(path, draw.standard_normal(shape, np.float32))
    source = config("MSCOCOFeatureDataModule", root=root)
    assert t2i("pack", "--data", source, "--out", "store", "--dtype", dtype)[0] == 0


@pytest.mark.parametrize(("workers", "width"), [(None, 8), (None, 512), (1, 8), (1, 512)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_keep_dtype_gives_the_stored_floats(t2i, tmp_path, dtype, workers, width):
    make_store(t2i, tmp_path, dtype, width)
    shards = map(load_file, (tmp_path / "store/shards").iterdir())
    stored = [row for shard in shards for row in shard.get("text_embeds", ())]
    options = {"batch_size": 4, "num_workers": workers, "null_text_ratio": 0.3}
    data = (PackedDataModule("store", keep_dtype=keep, **options) for keep in (True, False))
    for kept, widened in zip(*map(epoch, data), strict=True):
        assert all(any(torch.equal(row, own) for own in stored) for row in kept["text_embeds"])
        for key in FLOATS:
            assert (kept[key].dtype, widened[key].dtype) == (getattr(torch, dtype), torch.float32)
            assert torch.equal(kept[key], widened[key].to(kept[key].dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("workers", [0, 1, None])
def test_under_true_half_precision_lightning_has_nothing_to_cast(t2i, tmp_path, device, workers):
    make_store(t2i, tmp_path, "float32", 512)
    data, seen = PackedDataModule("store", batch_size=4, num_workers=workers), []

    class Checking(Recorder):
        def on_train_start(self):
            plugin = self.trainer.precision_plugin
            plugin.convert_input = lambda batch, cast=plugin.convert_input: (
                seen.append(batch) or cast(batch)
            )

        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert all(batch[key] is seen[-1][key] for key in FLOATS)
            assert all(batch[key].is_pinned() for key in FLOATS if device == "cuda")
            return batch

    fit(data, model=Checking(), precision="bf16-true", accelerator=device, devices=1, max_epochs=1)
    batches = [batch for batch in seen if isinstance(batch, dict)]
    for batch, plain in zip(batches, epoch(PackedDataModule("store", batch_size=4)), strict=True):
        assert all(torch.equal(batch[key], plain[key].bfloat16()) for key in FLOATS)
    assert epoch(data)[0]["latents"].dtype == torch.float32


def test_loading_threads_take_one_core_each_and_leave_other_threads_theirs(tmp_path, monkeypatch):
    data = MSCOCOFeatureDataModule(make_features(tmp_path / "set", 8), batch_size=2)
    data.setup("fit")
    workers, counts = (loader := data.train_dataloader()).fetcher.workers, []
    load, workers.processes, workers.count = workers.function, False, 2
    workers.function = lambda *task: counts.append(torch.get_num_threads()) or load(*task)
    torch.set_num_threads(3)
    try:
        assert len(list(loader)) == 4
        (later := threading.Thread(target=lambda: counts.append(torch.get_num_threads()))).start()
        later.join()
        assert [*counts, torch.get_num_threads()] == [1, 1, 1, 1, 3, 3]
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("device", DEVICES)
def test_a_vqgans_layout_goes_by_the_device_and_changes_next_to_no_token(demo, device):
    vqgan = VQGAN.load(demo / "vqgan").to(device)
    images = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0)) * 2 - 1
    with torch.inference_mode():
        tokens = vqgan.encode(images)
    weight = vqgan.codec.encoder.conv_in.weight
    assert weight.is_contiguous() == (device == "cuda")
    vqgan.channels_last = device == "cuda"
    assert (vqgan.encode(images) == tokens).float().mean() > 0.99
    assert weight.is_contiguous() == (device == "cpu")


@pytest.mark.cuda
def test_latent_noise_is_the_same_on_a_gpu():
    records = torch.arange(5) * 10**8
    on_gpu = normal_noise(2**63 + 5, records.cuda(), 999)
    assert torch.equal(on_gpu.cpu(), normal_noise(2**63 + 5, records, 999))


def test_the_gpu_benchmark_runs_small_without_one():
    os.environ.update(CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
    output = finish(process := start("-m", "benchmarks.gpu", cwd=REPO))
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| ")][2:]
    assert process.returncode == 0 and "No GPU" in output, output
    kinds = [row[0].split()[1].strip(":,") for row in rows]
    assert "Loading" in kinds and "a change of stage" in output
    kinds = [kind for kind in kinds if kind != "Loading"]  # a row for each count of workers
    assert kinds == ["Waiting"] * 7 + ["Transfer"] * 4 + ["VQGAN"] * 6 + ["VAE"] * 3
    assert "100.0% equal" in rows[-9][1] and "0.00% off" in rows[-3][1]
