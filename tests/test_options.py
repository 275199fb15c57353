"""Options are one snapshot, which can be printed, logged and loaded from a checkpoint."""

import pytest
import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from datamodules import (
    DataError,
    DPOPairDataModule,
    ImageTextDataModule,
    MixedDataModule,
    MSCOCOFeatureDataModule,
    PackedDataModule,
)
from helpers import (
    BUCKETS,
    RANDOM,
    REPO,
    Recorder,
    epoch,
    fit,
    make_features,
    signatures,
    trainer,
)
from t2i_tokenizers import PromptTokenizer

PLAIN = {"buckets": BUCKETS, "batch_size": 4, "num_workers": 0}
CHANGES = [
    {"buckets": [(8, 8)]},
    {"hflip": 1.0},
    {"null_text_ratio": 0.5},
    {"seed": 3},
    {"crop": "random"},
    {"batch_size": 7},
    {"val_fraction": 0.2},
    {"exclude": ["3.png"]},
    {"tokenizer": "byt5"},
]


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: next(iter(change)))
@pytest.mark.parametrize("sets_up_again", [True, False])
def test_a_changed_option_applies_whole(manifest, change, sets_up_again):
    data = ImageTextDataModule(manifest, **PLAIN)
    data.setup("fit")
    earlier = data.train_dataloader()
    vars(data).update(change)
    if sets_up_again:
        data.setup("fit")
    expected = signatures(epoch(ImageTextDataModule(manifest, **PLAIN | change)))
    assert signatures(data.train_dataloader()) == expected
    unchanged = ImageTextDataModule(manifest, **PLAIN)
    epoch(unchanged)
    assert signatures(earlier) == signatures(epoch(unchanged))


def test_a_change_inside_a_list_or_a_mixs_source_is_seen(manifest):
    source = ImageTextDataModule(manifest, **PLAIN | {"buckets": [[16, 16]]})
    mix = MixedDataModule([source], [1], num_workers=0)
    assert epoch(mix)[0]["images"].shape[2:] == (16, 16)
    source.buckets[0][1] = 8
    assert epoch(mix)[0]["images"].shape[2:] == (16, 8)


def test_a_changed_option_is_checked(manifest):
    data = ImageTextDataModule(manifest, **PLAIN)
    data.setup("fit")
    data.hflip = 2
    with pytest.raises(DataError, match="hflip must be a probability"):
        data.train_dataloader()


def test_a_change_inside_an_epoch_is_a_resume(manifest):
    data = ImageTextDataModule(manifest, **PLAIN)
    loader = data.train_dataloader()
    next(iter(loader))
    state = loader.state_dict()
    data.seed = 1
    assert data.state_dict() == state
    data.load_state_dict({**state, "fingerprint": state["fingerprint"] | {"seed": 1}})
    data.seed = 0
    with pytest.raises(DataError, match="seed: 1 then, 0 now"):
        data.train_dataloader()


def test_a_checkpoint_describes_the_batches_that_were_trained_on(manifest, tmp_path):
    class Meddler(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.datamodule.seed = 9
            trainer.save_checkpoint(tmp_path / "step.ckpt")

    options = PLAIN | RANDOM
    fit(ImageTextDataModule(manifest, **options), max_steps=3, callbacks=[Meddler()])
    resumed = fit(ImageTextDataModule(manifest, **options), tmp_path / "step.ckpt", max_steps=6)
    assert resumed.seen == fit(ImageTextDataModule(manifest, **options), max_steps=6).seen


def test_a_curriculum_changes_the_buckets_between_epochs(manifest):
    class Grow(Callback):
        def on_train_epoch_end(self, trainer, model):
            sizes.append(tuple(model.last["images"].shape[2:]))
            trainer.datamodule.buckets *= 2

    sizes, data = [], ImageTextDataModule(manifest, **PLAIN | {"buckets": 8})
    fit(data, max_epochs=3, reload_dataloaders_every_n_epochs=1, callbacks=[Grow()])
    assert sizes == [(8, 8), (16, 16), (32, 32)]


def every_kind(manifest, folder):
    images = ImageTextDataModule(manifest, val_fraction=0.2, tokenizer="byt5", **PLAIN | RANDOM)
    return [
        images,
        DPOPairDataModule(manifest.with_name("pairs.jsonl"), **PLAIN),
        MSCOCOFeatureDataModule(make_features(folder / "set", 9), batch_size=4, num_workers=0),
        PackedDataModule(REPO / "tests/fixtures/v1/store", batch_size=2, num_workers=0),
        MixedDataModule([images, images], [3, 1], num_workers=0, seed=4),
    ]


def test_printing_describes_the_data(manifest, tmp_path):
    images, pairs, features, store, mix = map(str, every_kind(manifest, tmp_path))
    assert images.splitlines()[:4] == [
        "ImageTextDataModule",
        f"  train: 41 records (JSON Lines: images with text) in {manifest}",
        f"  val: 9 records (JSON Lines: images with text) in {manifest}",
        "  buckets: 3 (24x8, 16x16, 8x24)",
    ]
    assert "images_win" in pairs
    assert "9 records (MSCOCO features (U-ViT))" in features
    assert "packed store" in store
    assert "train 1: 41 records" in mix
    assert "no such file" in str(ImageTextDataModule(tmp_path / "absent"))


@pytest.mark.parametrize("number", range(5))
def test_a_datamodule_comes_back_from_its_checkpoint(manifest, tmp_path, number):
    data = every_kind(manifest, tmp_path / "first")[number]
    (short := trainer(max_steps=1)).fit(Recorder(), datamodule=data)
    short.save_checkpoint(path := tmp_path / "step.ckpt")
    torch.load(path, weights_only=True)
    again = type(data).load_from_checkpoint(path, weights_only=True)
    whole = epoch(every_kind(manifest, tmp_path / "second")[number])
    assert signatures(epoch(again)) == signatures(whole[1:])


def test_an_option_that_is_no_plain_value_must_be_given_again(manifest, tmp_path):
    tokenizer = PromptTokenizer("byt5", 9)
    data = ImageTextDataModule(manifest, tokenizer=tokenizer, **PLAIN)
    (short := trainer(max_steps=1)).fit(Recorder(), datamodule=data)
    short.save_checkpoint(path := tmp_path / "step.ckpt")
    with pytest.raises(DataError, match=r"load_from_checkpoint\(path, tokenizer=\.\.\.\)"):
        ImageTextDataModule.load_from_checkpoint(path, weights_only=True)
    again = ImageTextDataModule.load_from_checkpoint(path, weights_only=True, tokenizer=tokenizer)
    assert epoch(again)[0]["input_ids"].shape == (4, 9)


def test_options_reach_the_loggers_beside_the_models_own(manifest, tmp_path):
    class Model(Recorder):
        def __init__(self, seed):
            super().__init__()
            self.save_hyperparameters()

    data = ImageTextDataModule(manifest, seed=5, **PLAIN)
    fit(data, model=Model(seed=1), max_steps=1, logger=CSVLogger(tmp_path, "log", 0))
    logged = yaml.safe_load((tmp_path / "log/version_0/hparams.yaml").read_text())
    assert (logged["seed"], logged["data.seed"]) == (1, 5)
    assert (logged["train"], logged["buckets"]) == (str(manifest), list(map(list, BUCKETS)))


def test_a_subclass_with_arguments_of_its_own_comes_back_too(manifest, tmp_path):
    class Mine(ImageTextDataModule):
        def __init__(self, folder, side):
            super().__init__(f"{folder}/train.jsonl", buckets=side, num_workers=0)
            self.save_hyperparameters()

    (short := trainer(max_steps=1)).fit(Recorder(), datamodule=Mine(str(manifest.parent), 12))
    short.save_checkpoint(tmp_path / "step.ckpt")
    again = Mine.load_from_checkpoint(tmp_path / "step.ckpt", weights_only=True)
    assert epoch(again)[0]["images"].shape == (16, 3, 12, 12)
