"""LlamaGen, Janus and Emu3."""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as T
from safetensors.torch import save_file
from torch.nn import functional as F

from datamodules import DataError
from t2i_tokenizers import VQGAN

IMAGES = torch.randint(256, (2, 3, 16, 24), generator=torch.Generator().manual_seed(0)).byte()
LLM = {"vocab_size": 64, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
LLM |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}


@pytest.fixture
def llamagen(shared):
    folder = shared / "vqgan/llamagen"
    expected = {k: torch.from_numpy(v) for k, v in np.load(folder / "expected.npz").items()}

    def check(vqgan):
        for shape in ("square", "rect"):
            tokens = vqgan.encode(expected[f"images_{shape}"])
            assert torch.equal(tokens, expected[f"tokens_{shape}"])
            assert torch.allclose(vqgan.decode(tokens), expected[f"decoded_{shape}"], atol=1e-4)

    return folder, torch.load(folder / "vq.pt")["model"], check


def test_llamagen_gives_upstreams_tokens_and_pixels(llamagen):
    folder, weights, check = llamagen
    check(VQGAN.load(folder / "vq.pt"))
    check(VQGAN.load(folder))
    other = {key: value * 0 for key, value in weights.items()}
    torch.save({"model": other, "ema": weights, "args": argparse.Namespace(a=1)}, "training.pt")
    check(VQGAN.load("training.pt"))
    del weights["decoder.conv_out.bias"]
    torch.save({"state_dict": weights}, "cut.pt")
    with pytest.raises(DataError, match=r"decoder\.conv_out\.bias is missing"):
        VQGAN.load("cut.pt")


@pytest.mark.parametrize("file", ["pytorch_model.bin", "model.safetensors"])
def test_deepseeks_janus_is_read_without_its_language_model(llamagen, file):
    _, weights, check = llamagen
    weights = {f"gen_vision_model.{key}": value for key, value in weights.items()}
    Path("janus").mkdir()
    Path("janus/config.json").write_text('{"model_type": "multi_modality"}')
    (save_file if "safe" in file else torch.save)(weights, f"janus/2-{file}")
    index = dict.fromkeys(weights, f"2-{file}") | {"language_model.x": f"1-{file}"}
    Path(f"janus/{file}.index.json").write_text(json.dumps({"weight_map": index}))
    check(VQGAN.load("janus"))


def without_other_shards(model, folder):
    model.save_pretrained(folder, max_shard_size="1KB")
    index = json.loads(Path(folder, "model.safetensors.index.json").read_text())["weight_map"]
    others = set(index.values()) - {
        file for key, file in index.items() if re.search("vqmodel", key)
    }
    assert others
    for file in others:
        Path(folder, file).unlink()
    return folder


@torch.no_grad()
def test_transformers_janus_has_upstreams_cosine_search():
    torch.manual_seed(0)
    own = {"base_channels": 32, "channel_multiplier": [1, 2], "num_res_blocks": 1}
    vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
    config = T.JanusConfig(
        text_config=LLM | {"model_type": "llama"},
        vision_config=vision | {"patch_size": 2, "projection_dim": 8},
        vq_config=own
        | {
            "num_embeddings": 50,
            "latent_channels": 8,
            "projection_dim": 8,
            "image_token_embed_dim": 8,
        },
    )
    model = T.JanusForConditionalGeneration(config).eval()
    vq = model.model.vqmodel
    vq.quantize.embedding.weight.normal_()
    vqgan = VQGAN.load(without_other_shards(model, "janus"))
    features = vq.quant_conv(vq.encoder(IMAGES / 127.5 - 1)).permute(0, 2, 3, 1)
    tokens = (features @ F.normalize(vq.quantize.embedding.weight).T).argmax(-1)
    assert torch.equal(vqgan.encode(IMAGES), tokens)
    square = tokens[..., :8]
    expected = (vq.decode(square.flatten(1)) / 2 + 0.5).clamp(0, 1)
    assert torch.allclose(vqgan.decode(square), expected, atol=1e-4)


@torch.no_grad()
def test_emu3_gives_transformers_tokens_and_pixels():
    torch.manual_seed(0)
    own = {
        "base_channels": 32,
        "channel_multiplier": [1, 1],
        "hidden_size": 32,
        "num_res_blocks": 1,
    }
    names = ["<image>", "<|extra_200|>", "<|visual token 000000|>"]
    config = T.Emu3Config(
        vq_config=own | {"codebook_size": 50, "attn_resolutions": []},
        text_config=LLM,
        vocabulary_map={name: n for n, name in enumerate(names)},
    )
    model = T.Emu3ForConditionalGeneration(config).eval()
    vq = model.model.vqmodel
    vq.quantize.embedding.weight.normal_()
    vqgan = VQGAN.load(without_other_shards(model, "emu3"))
    found = vq.encode(IMAGES / 127.5 - 1, torch.tensor([[16, 24]] * 2))
    tokens = torch.stack(list(getattr(found, "image_tokens", found)))
    assert len(tokens.unique()) > 3
    assert (vqgan.downsample, vqgan.vocab_size) == (2, 50)
    assert torch.equal(vqgan.encode(IMAGES), tokens)
    assert torch.allclose(
        vqgan.decode(tokens), (vq.decode(tokens) / 2 + 0.5).clamp(0, 1), atol=1e-4
    )


def test_what_decode_gives_can_be_encoded_again(demo):
    vqgan = VQGAN.load(demo / "vqgan")
    assert torch.equal(vqgan.encode(IMAGES / 255, unit_range=True), vqgan.encode(IMAGES))
    assert not torch.equal(vqgan.encode(IMAGES / 255), vqgan.encode(IMAGES))
