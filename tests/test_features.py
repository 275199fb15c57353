import io
import os
import pickle
import shutil

import numpy as np
import pytest
import torch

from datamodules import DataError, JDBFeatureDataModule, MSCOCOFeatureDataModule
from helpers import epoch, make_features, records, solid, write_jsonl


def test_uvit_records_captions_and_empty_context(shared):
    data = MSCOCOFeatureDataModule(
        shared / "features/uvit", batch_size=4, null_text_ratio=0.25, num_workers=0
    )
    captions = set()
    for batch in (batch for _ in range(20) for batch in epoch(data)):
        assert torch.equal(batch["latent_moments"][:, 0, 0, 0].long(), batch["indices"])
        text, dropped = batch["text_embeds"][:, 0, 0], batch["text_dropped"]
        assert (text[dropped] == -1).all()
        captions |= set(text[~dropped].tolist())
        assert torch.equal(text[~dropped].long() // 10, batch["indices"][~dropped])
    assert captions == {10 * i + k for i in range(12) for k in range(2 + i % 2)}
    assert data.latent_shape == (4, 32, 32)
    assert data.empty_context.unique().tolist() == [-1]
    assert data.preview_prompts == ["preview 0", "preview 1", "preview 2", "preview 10"]
    assert data.preview_contexts[:, 0, 0].tolist() == [1000, 1001, 1002, 1010]


def test_crossflow_with_only_val_takes_the_last_caption(shared):
    data = MSCOCOFeatureDataModule(shared / "features/crossflow_coco")
    rows = records(data)
    assert [int(row["text_embeds"][0, 0]) for row in rows.values()] == [1, 12, 21, 32, 41]
    assert rows[1]["captions"] == [f"image 1 caption {k}" for k in range(3)]
    assert rows[1]["prompts"] == "image 1 caption 2"
    with pytest.raises(DataError, match="no training data"):
        data.setup("fit")


@pytest.mark.parametrize(
    ("resolution", "encoder", "width", "extra"), [(256, "clip", 16, 0), (512, "t5", 24, 5)]
)
def test_journeydb_features(shared, resolution, encoder, width, extra):
    root = shared / "features/crossflow_jdb"
    (batch,) = epoch(
        JDBFeatureDataModule(root, resolution=resolution, text_encoder=encoder, batch_size=8)
    )
    assert batch["images"].shape == (8, 3, resolution, resolution)
    assert batch["latents"].shape == (8, 4, resolution // 8, resolution // 8)
    assert batch["text_embeds"].shape == (8, 77, width)
    assert torch.equal(batch["text_embeds"][:, 0, 0].long(), 10 * batch["indices"] + extra)
    for row, index in enumerate(batch["indices"].tolist()):
        stored = np.load(root / f"features/img-{index}.npy", allow_pickle=True).item()
        assert batch["prompts"][row] == stored["batch_caption"]
        assert np.array_equal(batch["input_ids"][row], stored[f"token_{encoder}"])
        assert np.array_equal(batch["attention_mask"][row], stored[f"token_mask_{encoder}"])


def test_journeydb_takes_validation_and_empty_context_from_mscoco(shared):
    root, val_root = shared / "features/crossflow_jdb", shared / "features/crossflow_coco"
    data = JDBFeatureDataModule(
        root, val_root=val_root, batch_size=8, null_text_ratio=1, load_images=False
    )
    (batch,) = epoch(data)
    assert batch["prompts"] == [""] * 8
    assert (batch["text_embeds"] == -1).all()
    assert "images" not in batch
    assert len(records(data)) == 5
    with pytest.raises(DataError, match=r"empty_context\.npy"):
        epoch(JDBFeatureDataModule(root, val_root=val_root, text_encoder="t5", null_text_ratio=0.1))
    with pytest.raises(DataError, match='no "image_latent_128"'):
        epoch(JDBFeatureDataModule(root, resolution=128))


def test_latents_are_fresh_samples_of_the_moments(tmp_path):
    data = MSCOCOFeatureDataModule(make_features(tmp_path, 40), batch_size=40, latent_scale=0.5)
    draws = []
    for (batch,) in (epoch(data), epoch(data)):
        normal = (batch["latents"] / 0.5 - batch["indices"].view(-1, 1, 1, 1)) / np.exp(-1)
        draws.append(normal[batch["indices"].argsort()].flatten(1))
        assert abs(normal.mean()) < 0.1
        assert abs(normal.std() - 1) < 0.1
    assert (torch.corrcoef(torch.cat(draws)) - torch.eye(80)).abs().max() < 0.6


def test_latent_noise_is_normal_and_independent(tmp_path):
    make_features(tmp_path, 64)
    for n in range(64):  # of an odd size, which whole words of random bits do not fill
        np.save(tmp_path / f"train/{n}.npy", np.zeros((6, 33, 35), np.float32))
    (batch,) = epoch(MSCOCOFeatureDataModule(tmp_path, batch_size=64, latent_scale=1))
    noise = batch["latents"].flatten(1).double()
    ranks = torch.linspace(0, 1, noise.numel())
    assert (torch.special.ndtr(noise.flatten().sort().values) - ranks).abs().max() < 0.004
    assert (noise.abs() > 3).double().mean() == pytest.approx(0.0027, rel=0.15)
    assert (torch.corrcoef(noise) - torch.eye(64)).abs().max() < 0.08
    for lag in range(1, 9):
        assert (noise[:, lag:] * noise[:, :-lag]).mean().abs() < 0.008


def test_log_variance_is_clamped(tmp_path):
    make_features(tmp_path, 1)
    np.save(tmp_path / "train/0.npy", np.full((8, 4, 4), 500, np.float32))
    (batch,) = epoch(MSCOCOFeatureDataModule(tmp_path, batch_size=1, latent_scale=1))
    assert 0.5 < batch["latents"].std() / np.exp(10) < 1.5


def test_gaps_strays_and_leading_dimensions_are_accepted(tmp_path):
    folder = make_features(tmp_path, 12) / "train"
    for name in ("3.npy", "5_0.npy", "7_0.npy", "7_1.npy"):
        (folder / name).unlink()
    for name in (".DS_Store", "notes.txt", "2 (copy).npy", "._1.npy"):
        (folder / name).write_text("stray")
    np.save(folder / "11_1.npy", np.full((1, 5, 4), 111, np.float16))
    np.savez(tmp_path / "fid_stats_val.npz", mu=[0], sigma=[1])
    data = MSCOCOFeatureDataModule(tmp_path)
    found = [
        (int(r["latent_moments"][0, 0, 0]), int(r["text_embeds"][0, 0]))
        for r in records(data).values()
    ]
    assert found == [(n, 10 * n + 1) for n in range(12) if n not in (3, 7)]
    assert data.fid_stats == tmp_path / "fid_stats_val.npz"


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def pickled_npy(payload):
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": "|O", "fortran_order": False, "shape": ()}
    )
    return file.getvalue() + payload


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (pickle.dumps(Calls(os.mkdir, ("ran",))), "mkdir, which is refused"),
        (pickle.dumps(Calls(np.load, ("x",))), "load, which is refused"),
        (pickle.dumps(Calls(np.ndarray, ((10**6, 10**6),))), "array_bytes"),
        (pickle.dumps(Calls(np.ndarray, ((1,), np.dtype("O"), b"A" * 8))), "damaged"),
        (b"\x80\x04N" + b"r\xff\xff\xff\x7f" + b".", "must be floats"),  # a huge memo index
        (b"\x80\x05\x96" + (2**40).to_bytes(8, "little"), "damaged"),
    ],
    ids=range(6),
)
def test_pickles_can_neither_run_code_nor_take_memory(tmp_path, payload, message):
    (make_features(tmp_path / "set", 4, captions=1) / "train/2_0.npy").write_bytes(
        pickled_npy(payload)
    )
    with pytest.raises(DataError, match=rf"2_0\.npy: .*{message}"):
        epoch(
            MSCOCOFeatureDataModule(
                tmp_path / "set", batch_size=4, max_bad_fraction=0, num_workers=0
            )
        )
    assert not (tmp_path / "ran").exists()


def test_numpy_scalars_and_fortran_order_in_pickles(tmp_path):
    embedding = np.asfortranarray(np.arange(20, dtype=">f4").reshape(5, 4))
    content = {"promt": np.str_("héllo"), "token_embedding": embedding, "score": np.float32(1)}
    np.save(make_features(tmp_path, 1, captions=1) / "train/0_0.npy", content)
    (row,) = records(MSCOCOFeatureDataModule(tmp_path)).values()
    assert row["prompts"] == "héllo"
    assert np.array_equal(row["text_embeds"], embedding)


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.zeros((8, 2, 2)), "other records'"), (np.full((8, 4, 4), np.nan), "non-finite")],
)
def test_an_odd_first_record_is_the_bad_one(tmp_path, array, message):
    np.save(make_features(tmp_path, 6) / "train/0.npy", array)
    with pytest.warns(UserWarning, match=rf"0\.npy.*{message}"):
        rows = records(MSCOCOFeatureDataModule(tmp_path))
    assert [bool(row["valid"]) for row in rows.values()] == [False] + [True] * 5


def test_equal_stems_in_two_folders_never_share_features(tmp_path):
    paths = ["a/1.jpg", "b/1.jpg", "b/unreadable.jpg"]
    write_jsonl(tmp_path / "img_text_pair.jsonl", [{"img_path": p, "prompt": p} for p in paths])
    for n, folder in enumerate("ab"):
        for kind in ("imgs", "feature"):
            (tmp_path / kind / folder).mkdir(parents=True)
        solid("red").save(tmp_path / "imgs" / paths[n])
        arrays = {
            "image_latent_256": np.full((8, 2, 2), n, "f4"),
            "token_embedding_clip": np.ones((3, 2)),
        }
        np.save(tmp_path / f"feature/{folder}/1.npy", arrays)
    rows = records(JDBFeatureDataModule(tmp_path)).values()
    assert [(r["prompts"], int(r["latent_moments"].max())) for r in rows] == [
        ("a/1.jpg", 0),
        ("b/1.jpg", 1),
    ]

    shutil.move(tmp_path / "feature/a/1.npy", tmp_path / "feature/1.npy")
    shutil.rmtree(tmp_path / "feature/b")
    with pytest.raises(DataError, match=r"a/1\.jpg and b/1\.jpg would both use"):
        records(JDBFeatureDataModule(tmp_path))


def test_an_image_without_features_does_not_claim_those_of_its_namesake(tmp_path):
    names = ["1.jpg", "a/1.jpg", "a/2.jpg"]
    write_jsonl(tmp_path / "img_text_pair.jsonl", [{"img_path": n, "prompt": n} for n in names])
    (tmp_path / "features/a").mkdir(parents=True)
    arrays = {"image_latent_256": np.ones((8, 2, 2)), "token_embedding_clip": np.ones((3, 2))}
    for name in ("1", "a/2"):
        np.save(tmp_path / f"features/{name}.npy", arrays)
    assert list(records(JDBFeatureDataModule(tmp_path, load_images=False))) == [0, 2]


def test_val_fraction_says_when_it_replaces_the_sets_own_validation(tmp_path, caplog):
    make_features(make_features(tmp_path, 10), 3, split="val")
    assert len(records(MSCOCOFeatureDataModule(tmp_path, val_fraction=0.5))) == 7
    assert "val is not used, since val_fraction is set" in caplog.text


def test_a_split_that_val_fraction_replaces_is_not_opened(tmp_path):
    (make_features(tmp_path, 10) / "val").mkdir()
    assert len(records(MSCOCOFeatureDataModule(tmp_path, val_fraction=0.5))) == 7


def test_a_resume_notices_embeddings_from_another_encoder(tmp_path):
    state = MSCOCOFeatureDataModule(make_features(tmp_path, 16)).state_dict()
    for path in tmp_path.glob("train/*_*.npy"):
        np.save(path, np.load(path) + 0.5)
    with pytest.raises(DataError, match="changed since the checkpoint"):
        MSCOCOFeatureDataModule(tmp_path).load_state_dict(state)
