import collections
import os
import sys
import types

import numpy as np
import pytest
import torch
import yaml
from diffusers import VQModel
from omegaconf import OmegaConf

from datamodules import DataError
from t2i_tokenizers import VQGAN

IMAGES = torch.randint(
    256, (2, 3, 16, 24), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)


@pytest.mark.parametrize("shape", ["square", "rect"])
@pytest.mark.parametrize(
    ("kind", "codes", "stride"), [("vq", 128, 4), ("gumbel", 192, 2), ("net2net", 96, 2)]
)
def test_tokens_and_pixels_match_upstream(shared, kind, codes, stride, shape):
    vqgan = VQGAN.load(shared / "vqgan" / kind / "last.ckpt").train()
    expected = np.load(shared / "vqgan" / kind / "expected.npz")
    images, tokens, pixels = (
        torch.tensor(expected[f"{k}_{shape}"]) for k in ("images", "tokens", "decoded")
    )
    assert (vqgan.vocab_size, vqgan.downsample) == (codes, stride)
    assert torch.equal(vqgan.encode(images), tokens)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(vqgan.encode(2 * (images / 255) - 1), tokens)
    assert (vqgan.decode(tokens) - pixels).abs().max() < 5e-5
    assert torch.equal(vqgan.decode(tokens.flatten(1), grid=tokens.shape[1:]), vqgan.decode(tokens))
    assert (vqgan.encode(images, precision="bf16") == tokens).float().mean() > 0.8


@pytest.fixture
def parts(demo):
    weights = torch.load(demo / "vqgan/last.ckpt")["state_dict"]
    return weights, yaml.safe_load((demo / "vqgan/model.yaml").read_text())


def load(weights, config, extras=(), **options):
    torch.save({"state_dict": weights, **dict(extras)}, "x.ckpt", **options)
    return VQGAN.load("x.ckpt", config)


@pytest.mark.parametrize("zipped", [True, False])
def test_old_checkpoints_load_without_running_what_they_name(parts, demo, zipped, monkeypatch):
    monkeypatch.setitem(sys.modules, "gone", gone := types.ModuleType("gone"))
    exec(
        "class Saver: pass\nclass AttributeDict(dict): pass\ndef run(path): open(path, 'w')",
        vars(gone),
    )

    class Trap:
        def __reduce__(self):
            return gone.run, ("ran",)

    extras = {
        "callbacks": {gone.Saver: {"best": np.float64(1), "self": gone.Saver(), "trap": Trap()}},
        "hyper_parameters": gone.AttributeDict(a=collections.defaultdict(list, b=[1])),
        "config": OmegaConf.create({"a": [1]}),
    }
    if zipped or torch.__version__ < "2.16":
        vqgan = load(*parts, extras, _use_new_zipfile_serialization=zipped)
        assert torch.equal(vqgan.encode(IMAGES), VQGAN.load(demo / "vqgan").encode(IMAGES))
    else:  # torch no longer has a safe way to read that format
        with pytest.raises(DataError, match="not in the zipfile format"):
            load(*parts, extras, _use_new_zipfile_serialization=False)
    assert not os.path.exists("ran")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tokens_ignore_torchs_reduced_float32(demo, device):
    images = torch.nn.functional.interpolate(IMAGES, scale_factor=8, mode="bilinear")
    expected = (vqgan := VQGAN.load(demo / "vqgan")).encode(images)
    torch.set_float32_matmul_precision("medium")
    try:
        assert (vqgan.to(device).encode(images).cpu() == expected).float().mean() > 0.999
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_checkpoint_that_names_the_os_is_refused(parts):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    with pytest.raises(DataError, match="safely"):
        load(*parts, {"trap": Trap()})
    assert not os.path.exists("ran")


def test_no_weight_is_left_random(parts):
    weights, config = parts
    name = "decoder.conv_out.bias"
    with pytest.raises(DataError, match=f"{name} is missing"):
        load({key: value for key, value in weights.items() if key != name}, config)
    with pytest.raises(DataError, match=rf"{name} is \(5,\), not \(3,\)"):
        load(weights | {name: torch.zeros(5)}, config)
    with pytest.raises(DataError, match="no place"):
        load(weights | {"encoder.extra": torch.zeros(5)}, config)


def test_ldm_without_attention_equals_attention_that_adds_nothing(parts):
    weights, config = parts
    muted = load({k: v * 0 if "proj_out" in k else v for k, v in weights.items()}, config)
    config["model"]["target"] = "ldm.models.autoencoder.VQModel"
    config["model"]["params"]["ddconfig"]["attn_type"] = "none"
    plain = load({key: value for key, value in weights.items() if "attn" not in key}, config)
    assert torch.equal(tokens := plain.encode(IMAGES), muted.encode(IMAGES))
    assert torch.allclose(plain.decode(tokens), muted.decode(tokens), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.update(target="os.system"), "os.system"),
        (lambda model: model["params"].update(remap="used.npy"), "remap"),
        (lambda model: model["params"]["ddconfig"].update(attn_type="linear"), "attn_type: linear"),
        (lambda model: model["params"]["ddconfig"].update(novel=1), "novel"),
        (lambda model: model["params"].pop("n_embed"), "n_embed"),
    ],
)
def test_unsupported_configs_are_refused_by_name(parts, change, message):
    change(parts[1]["model"])
    with pytest.raises(DataError, match=message):
        load(*parts)


def test_wrong_input_is_explained(parts):
    vqgan = load(*parts)
    for call, message in [
        (lambda: vqgan.encode(IMAGES[..., :23]), "multiples of 4"),
        (lambda: vqgan.decode(torch.zeros(1, 16)), "grid"),
        (lambda: vqgan.decode(torch.full((1, 2, 2), -1)), "codes 0 to 127"),
        (lambda: VQGAN.load("x.ckpt"), "config=PATH"),
        (lambda: VQGAN.load("nowhere.ckpt"), "no VQGAN checkpoint"),
    ]:
        with pytest.raises(DataError, match=message):
            call()


@pytest.mark.parametrize("options", [{}, {"norm_type": "spatial"}, {"lookup_from_codebook": True}])
@torch.no_grad()
def test_diffusers_folders_match_diffusers(options):
    torch.manual_seed(0)
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    model = VQModel(block_out_channels=[32, 32], num_vq_embeddings=50, **blocks, **options).eval()
    model.quantize.embedding.weight.normal_(0, 0.3)
    model.save_pretrained("model")
    amused = "lookup_from_codebook" in options
    latents = model.encode(IMAGES / 255 if amused else IMAGES / 127.5 - 1).latents
    tokens = model.quantize(latents)[2][2].view(2, 8, 12)
    pixels = model.decode(latents).sample
    vqgan = VQGAN.load("model")
    assert (vqgan.vocab_size, vqgan.downsample) == (50, 2)
    assert torch.equal(vqgan.encode(IMAGES), tokens)
    assert torch.allclose(
        vqgan.decode(tokens), (pixels if amused else pixels / 2 + 0.5).clamp(0, 1), atol=1e-4
    )
    other = VQGAN.load("model", {"pixel_range": [-1, 1] if amused else [0, 1]})
    assert not torch.equal(other.encode(IMAGES), tokens)


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(DataError, match="pip install diffusers"):
        VQGAN.load(tmp_path)
