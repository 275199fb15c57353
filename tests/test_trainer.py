"""The DataModules and callbacks everywhere that one Lightning process goes."""

import csv
import time

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from datamodules import (
    DataError,
    DPOPairDataModule,
    ImageTextDataModule,
    MSCOCOFeatureDataModule,
    ThroughputCallback,
    VQGANTokenizationCallback,
)
from helpers import BUCKETS, RANDOM, Recorder, fit, make_features, records, trainer
from t2i_tokenizers import VQGAN

cuda = pytest.mark.cuda


def images(manifest, **options):
    return ImageTextDataModule(
        manifest, manifest, **{"batch_size": 8, "num_workers": 0} | RANDOM | options
    )


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_each_record_is_evaluated_once(manifest, stage):
    getattr(trainer(), stage)(
        model := Recorder(), datamodule=images(manifest, test=manifest, num_workers=1)
    )
    assert sorted(model.evaluated) == list(range(50))


def test_debugging_options(manifest):
    assert len(fit(images(manifest), fast_dev_run=2).seen) == 2
    seen = fit(images(manifest), overfit_batches=2, max_epochs=3).seen
    assert seen == seen[:2] * 3
    assert (
        len(fit(images(manifest, num_workers=1), num_sanity_val_steps=2, max_epochs=2).evaluated)
        == 100
    )


def test_without_validation_data_fit_is_quiet_and_validate_says_why(manifest, recwarn):
    assert len(fit(ImageTextDataModule(manifest, buckets=8), max_epochs=1).seen) == 3
    assert not [w for w in recwarn if "across ranks" in str(w.message)]
    with pytest.raises(DataError, match="no validation data"):
        trainer().validate(Recorder(), datamodule=ImageTextDataModule(manifest))


PRECISIONS = {
    "32": torch.float32,
    "bf16-mixed": torch.float32,
    "bf16-true": torch.bfloat16,
    "64": torch.float64,
}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_pixels_follow_the_trainers_precision_and_tokens_do_not(manifest, demo, precision):
    callback = VQGANTokenizationCallback(demo / "vqgan/last.ckpt", chunk_size=3)
    batch = fit(images(manifest), precision=precision, max_epochs=1, callbacks=[callback]).last
    rows = records(images(manifest))
    pixels = torch.stack([rows[index]["images"] for index in batch["indices"].tolist()])
    assert batch["images"].dtype == PRECISIONS[precision]
    assert batch["images"].is_contiguous()
    assert torch.allclose(batch["images"].float(), pixels / 127.5 - 1, atol=2**-8)
    assert batch["original_sizes"].dtype == torch.int64
    assert torch.equal(batch["image_tokens"], VQGAN.load(demo / "vqgan").encode(pixels))


@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_pairs_are_tokenized_in_every_stage(manifest, demo, stage):
    pairs = manifest.parent / "pairs.jsonl"
    callback = VQGANTokenizationCallback(demo / "vqgan", keep_images=False)
    own = trainer(max_steps=1, limit_val_batches=int(stage != "fit"), callbacks=[callback])
    getattr(own, stage)(
        model := Recorder(), datamodule=DPOPairDataModule(pairs, pairs, test=pairs, buckets=16)
    )
    assert (
        model.last["image_tokens_win"].shape[1:]
        == model.last["image_tokens_lose"].shape[1:]
        == (4, 4)
    )
    assert "images_win" not in model.last
    own.save_checkpoint("a.ckpt")
    saved = torch.load("a.ckpt")
    assert list(saved["state_dict"]) == ["weight"]
    assert not saved["callbacks"]
    assert not any(weight.requires_grad for weight in callback.vqgan.parameters())


def test_what_the_vqgan_cannot_tokenize_is_refused_before_a_step(manifest, demo, tmp_path):
    model, options = (
        Recorder(),
        {"max_steps": 1, "callbacks": [VQGANTokenizationCallback(demo / "vqgan")]},
    )
    with pytest.raises(DataError, match=r"8x26 .* stride, 4"):
        fit(images(manifest, buckets=[*BUCKETS, (8, 26)]), model=model, **options)
    with pytest.raises(DataError, match='needs the batch key "images"'):
        fit(MSCOCOFeatureDataModule(make_features(tmp_path, 16)), model=model, **options)
    assert not model.seen


class SlowRows(list):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


@pytest.mark.parametrize("slow", ["data", "model"])
def test_throughput_is_logged_and_slow_data_earns_one_hint(manifest, demo, tmp_path, caplog, slow):
    class SlowStep(Callback):
        def on_train_batch_start(self, *_):
            time.sleep(0.1 * (slow == "model"))

    rows = [{"image": (manifest.parent / f"{n}.png").read_bytes(), "text": ""} for n in range(20)]
    rows[3]["image"] = b"bad"
    data = ImageTextDataModule(
        SlowRows(rows) if slow == "data" else rows, buckets=8, batch_size=4, num_workers=0
    )
    callbacks = [
        VQGANTokenizationCallback(demo / "vqgan"),
        SlowStep(),
        ThroughputCallback(every_n_steps=3),
    ]
    with pytest.warns(UserWarning):
        fit(data, max_epochs=2, callbacks=callbacks, logger=CSVLogger(tmp_path, "", "log"))
    with open(tmp_path / "log/metrics.csv") as file:
        logged = [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]
    assert [row["step"] for row in logged] == [3, 6, 9]
    assert logged[-1]["data/bad_records"] == 1
    assert all(0 < row["data/samples_per_second"] <= 100 for row in logged)
    assert all(0 < row["data/codebook_usage"] <= 48 / 128 for row in logged)
    assert caplog.text.count("Data is the bottleneck") == (slow == "data")


@cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_bytes_cross_the_bus_from_pinned_memory(manifest, workers):
    class Checking(Recorder):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert batch["images"].dtype == torch.uint8
            assert all(value.is_pinned() for value in batch.values() if torch.is_tensor(value))
            return batch

    model = fit(
        images(manifest, num_workers=workers),
        model=Checking(),
        accelerator="cuda",
        devices=1,
        max_steps=2,
    )
    assert model.last["images"].is_cuda


@cuda
def test_callbacks_do_not_wait_for_the_device(manifest, demo):
    def mode(name):
        class Mode(Callback):
            def on_train_batch_start(self, *_):
                torch.cuda.set_sync_debug_mode(name)

            on_train_batch_end = on_train_batch_start

        return Mode()

    callbacks = [VQGANTokenizationCallback(demo / "vqgan"), ThroughputCallback(every_n_steps=99)]
    callbacks = [mode("error"), *callbacks, mode("default")]
    model = fit(images(manifest), accelerator="cuda", devices=1, max_steps=4, callbacks=callbacks)
    assert model.last["image_tokens"].is_cuda
