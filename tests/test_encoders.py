"""Every family against diffusers itself, live and stored."""

import inspect
import json
import os
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import datamodules as dm
import lab
from datamodules import DataError, EncodeCallback, ImageTextDataModule
from helpers import (
    REFERENCE_KEYS,
    Recorder,
    config,
    epoch,
    fit,
    make_images,
    records,
    run_fresh,
    trainer,
    write_jsonl,
)
from released import Keeper
from t2i_tokenizers import Encoder, PipelineEncoder
from tiny_pipelines import FAMILIES, build

PROMPTS = ["A red circle", 'a sign that says "OPEN", by night', ""]
IMAGES = torch.randint(256, (3, 3, 16, 24), generator=torch.Generator().manual_seed(0)).byte()
DATA = {"buckets": [(16, 16)], "batch_size": 4, "hflip": 0.5}
TRAINING = {"batch_size": 4, "null_text_ratio": 0.3, "seed": 3, "num_workers": 0}


@torch.no_grad()
def expected_text(pipeline, family, prompts, null=False):
    """What `__call__` would hand to the denoiser."""
    sampling = inspect.signature(pipeline.__call__).parameters
    given = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": True}
    given |= {"prompt_2": None, "prompt_3": None}
    for name in ("max_sequence_length", "complex_human_instruction", "clean_caption"):
        given |= {name: sampling[name].default} if name in sampling else {}
    accepted = inspect.signature(pipeline.encode_prompt).parameters
    found = pipeline.encode_prompt(
        list(prompts), **{k: v for k, v in given.items() if k in accepted}
    )
    if family in ("StableDiffusionXL", "StableDiffusion3"):
        return {"text_embeds": found[0 + null], "pooled_embeds": found[2 + null]}
    if family.startswith(("PixArt", "Sana")):
        embeds, mask = found[2 * null : 2 * null + 2]
        return {"text_embeds": embeds * mask[..., None], "text_mask": mask}
    if family in ("QwenImage", "ZImage"):
        rows = list(found[0])
        if family == "QwenImage" and found[1] is not None:
            rows = [row[mask > 0] for row, mask in zip(*found, strict=True)]
        pad = torch.nn.utils.rnn.pad_sequence
        masks = [torch.ones(len(row), dtype=torch.int64) for row in rows]
        return {"text_embeds": pad(rows, True), "text_mask": pad(masks, True)}
    return {"text_embeds": found[0]} | ({"pooled_embeds": found[1]} if family == "Flux" else {})


@torch.no_grad()
def expected_latents(pipeline, family, pixels):
    """(the normalised mean, the normalised deviation or None)."""
    vae, own = pipeline.vae, pipeline.vae.config
    if family.startswith("Flux2"):
        return pipeline._encode_vae_image(pixels, None), None
    if family == "Sana":
        return vae.encode(pixels).latent * own.scaling_factor, None
    found = vae.encode(pixels[:, :, None] if family == "QwenImage" else pixels).latent_dist
    mean, std = (x[:, :, 0] if family == "QwenImage" else x for x in (found.mean, found.std))
    scale, shift = own.get("scaling_factor", 1), own.get("shift_factor") or 0
    if own.get("latents_mean"):
        shift, deviation = (
            torch.tensor(own[k]).view(-1, 1, 1) for k in ("latents_mean", "latents_std")
        )
        scale = scale / deviation
    return (mean - shift) * scale, None if family == "ZImage" else std * scale


def assert_close(found, expected):
    for key, value in expected.items():
        if torch.is_tensor(value) or key in REFERENCE_KEYS:
            torch.testing.assert_close(
                found[key], value, atol=2e-5, rtol=1e-4, msg=lambda m, key=key: f"{key}: {m}"
            )
        else:
            assert found[key] == value


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("given", ["folder", "loaded"])
def test_values_are_the_pipelines_own(saved, family, given):
    pipeline, folder = saved(family)
    encoder, prompts = PipelineEncoder(folder if given == "folder" else pipeline), list(PROMPTS)
    found = encoder.encode({"images": IMAGES, "prompts": prompts}, torch.Generator().manual_seed(1))
    text = expected_text(pipeline, family, PROMPTS)
    assert_close(found, text)
    assert prompts == PROMPTS
    assert found.keys() - {"latent_moments"} == {"latents", *text}
    assert found.keys() == set(encoder.gives)

    mean, std = expected_latents(pipeline, family, IMAGES / 127.5 - 1)
    noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(1))
    assert_close(found, {"latents": mean if std is None else mean + std * noise})
    with torch.no_grad():
        pixels = IMAGES / 127.5 - 1
        again = pipeline.vae(pixels[:, :, None] if family == "QwenImage" else pixels).sample
    assert_close({"": encoder.decode(mean)}, {"": (again.view(IMAGES.shape) / 2 + 0.5).clamp(0, 1)})


def batches(data, *callbacks, **options):
    return fit(
        data, model=Keeper(), callbacks=list(callbacks), **{"max_epochs": 2} | options
    ).batches


def pack(t2i, data, out, *flags):
    status, output = t2i("pack", "--data", data, "--out", out, *flags)
    assert status == 0, output
    return output


def three_ways(t2i, kind, options, folder):
    data = config(kind, **options)
    pack(t2i, data, "all", "--pipeline", folder)
    pack(t2i, data, "latents", "--pipeline", folder, "--only", "images")
    live = batches(getattr(dm, kind)(**options | TRAINING), EncodeCallback(folder))
    for store, callbacks in (("all", []), ("latents", [EncodeCallback(folder)])):
        stored = batches(dm.PackedDataModule(store, **TRAINING), *callbacks)
        for found, expected in zip(stored, live, strict=True):
            assert all(
                key.startswith(("images", "references")) for key in expected.keys() ^ found.keys()
            )
            assert_close(found, {key: expected[key] for key in found})
    return live


@pytest.mark.parametrize("family", FAMILIES)
def test_three_ways_give_one_result(saved, t2i, tmp_path, family):
    pipeline, folder = saved(family)
    path = make_images(tmp_path / "set", 12)
    path.write_text(path.read_text().replace("image 3 caption", "a rather longer caption"))
    live = three_ways(t2i, "ImageTextDataModule", DATA | {"train": path}, folder)
    noises = []
    for batch in live:
        for row, (prompt, dropped) in enumerate(
            zip(batch["prompts"], batch["text_dropped"], strict=True)
        ):
            for key, (value,) in expected_text(pipeline, family, [prompt], int(dropped)).items():
                assert_close({key: batch[key][row][: len(value)]}, {key: value})
        mean, std = expected_latents(pipeline, family, batch["images"])
        if std is None:
            assert_close(batch, {"latents": mean})
        else:
            noises.append((batch["latents"] - mean) / std)
    assert any(batch["text_dropped"].any() for batch in live)
    if noises:
        assert abs(torch.cat(noises).mean()) < 0.05 > abs(torch.cat(noises).std() - 1)

    data = dm.PackedDataModule("all")
    assert data.latent_shape == live[0]["latents"].shape[1:]
    assert_close(
        {"": data.empty_context}, {"": expected_text(pipeline, family, [""], 1)["text_embeds"][0]}
    )
    assert len(data.preview_contexts) == len(data.preview_prompts)
    assert "To encode: 0 of 24 images and 0 of" in pack(
        t2i, "data.yaml", "all", "--pipeline", folder
    )
    assert json.loads(t2i("check", "all", "--json")[1])["errors"] == 0
    assert t2i("preview", "--data", "all", "--data.batch_size=2", "--pipeline", folder)[0] == 0


def test_pairs_references_and_extra_images_agree_too(saved, t2i, tmp_path):
    pipeline, folder = saved("FluxKontext")
    path = make_images(tmp_path / "set", 8).with_name("pairs.jsonl")
    path.write_text(path.read_text().replace('"prompt"', '"ref_img_path": "0.png", "prompt"'))
    extra = {"hint": {"pattern": "{name}"}, "mask": {"pattern": "{name}", "kind": "mask"}}
    live = three_ways(
        t2i, "DPOPairDataModule", DATA | {"train": path, "extra_images": extra}, folder
    )
    for batch in live:
        assert {k for k in batch if k.startswith("latents")} == {
            f"latents_{n}" for n in ("win", "lose", "ref", "hint")
        }
        assert not torch.allclose(batch["latents_win"], batch["latents_hint"], atol=0.01)
        assert_close(
            batch, {"latents_ref": expected_latents(pipeline, "Flux", batch["images_ref"])[0]}
        )


def test_a_live_run_resumes_exactly_and_its_checkpoint_holds_no_encoder(saved, manifest):
    def run_to(steps, path=None):
        callback = EncodeCallback(saved("StableDiffusionXL")[1], keep_images=False, chunk_size=3)
        data = dm.MixedDataModule([ImageTextDataModule(manifest, **DATA)] * 2, [1, 2], **TRAINING)
        (own := trainer(max_steps=steps, callbacks=[callback])).fit(
            model := Recorder(), datamodule=data, ckpt_path=path
        )
        own.save_checkpoint(f"{steps}.ckpt")
        assert "images" not in model.last
        return model.seen

    run_to(3)
    assert run_to(7, "3.ckpt") == run_to(7)
    assert list(torch.load("7.ckpt")["state_dict"]) == ["weight"]


def test_encoding_leaves_the_models_generator_and_the_trainers_precision_alone(saved, manifest):
    def first(precision, *callbacks):
        torch.manual_seed(0)
        data = ImageTextDataModule(manifest, **DATA | TRAINING)
        return batches(data, *callbacks, max_steps=1, precision=precision)[0], torch.rand(())

    folder = saved("Flux")[1]
    exact, draw = first("32", EncodeCallback(folder))
    assert draw == first("32")[1]
    for precision, dtype in (("bf16-mixed", torch.float32), ("bf16-true", torch.bfloat16)):
        found, _ = first(precision, EncodeCallback(folder))
        assert all(torch.equal(found[k], exact[k].to(dtype)) for k in ("latents", "text_embeds"))


def test_only_the_parts_that_are_needed_are_read(saved, manifest, t2i):
    folder = shutil.copytree(saved("Flux")[1], "flux")
    shutil.rmtree("flux/transformer")
    for encoder in Path(folder).glob("text_encoder*"):
        encoder.rename(f"away_{encoder.name}")
    pack(t2i, config(train=manifest, **DATA), "store", "--pipeline", folder, "--only", "images")
    for encoder in Path().glob("away_*"):
        encoder.rename(f"flux/{encoder.name[5:]}")
    os.remove("flux/vae/diffusion_pytorch_model.safetensors")
    flags = ("--encode.pipeline", folder, "--encode.max_length", 9, "--trainer.max_steps", 2)
    status, output = t2i("train", "--data", "store", *flags, "--trainer.accelerator", "cpu")
    assert status == 0, output


def test_weights_load_in_the_precision_that_is_asked_for(saved):
    def types(family, precision):
        vae, text = PipelineEncoder(saved(family)[1], precision=precision).parts
        return vae.model.dtype, text.pipeline.text_encoder.dtype

    assert types("StableDiffusionXL", "16") == (torch.float32, torch.float16)  # force_upcast
    assert types("Sana", "bf16") == (torch.bfloat16, torch.bfloat16)


def test_precision_32_ignores_torchs_reduced_float32(saved):
    encoder, batch = PipelineEncoder(saved("Flux")[1]), {"prompts": PROMPTS}
    expected = encoder.encode(batch)["text_embeds"]
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert torch.equal(encoder.encode(batch)["text_embeds"], expected)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_folder_with_only_the_fp16_variant_is_found():
    pipeline = build("StableDiffusionXL").to(torch.float16)
    pipeline.save_pretrained("half", variant="fp16")
    found = PipelineEncoder("half").encode({"prompts": PROMPTS, "images": IMAGES})
    assert_close(found, expected_text(pipeline.to(torch.float32), "StableDiffusionXL", PROMPTS))


def test_sd3_without_t5():
    pipeline = build("StableDiffusion3")
    pipeline.register_modules(text_encoder_3=None, tokenizer_3=None)
    pipeline.save_pretrained("sd3")
    Path("sd3/transformer").mkdir()
    Path("sd3/transformer/config.json").write_text('{"joint_attention_dim": 32}')
    embeds = PipelineEncoder("sd3").encode({"prompts": PROMPTS})["text_embeds"]
    assert embeds.shape[2] == 32
    assert not embeds[:, 24:].any()


def test_hub_names_and_their_sub_folders(saved, manifest, tmp_path, monkeypatch):
    """In the hub's cache, offline."""
    model = tmp_path / "hub/models--lab--flux"
    shutil.copytree(saved("Flux")[1], model / "snapshots" / ("0" * 40))
    (model / "refs").mkdir()
    (model / "refs/main").write_text("0" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    common = ["pack", "--data", config(train=manifest, **DATA), "--out"]
    old = ["old", "--vae", "lab/flux/vae", "--text-encoder", "lab/flux/text_encoder_2"]
    new = ["new", "--pipeline", "lab/flux"]
    code = f"from datamodules.commands import main; main({common + old}); main({common + new})"
    assert "has 2 text encoders" in run_fresh("-c", code)
    old, new = (records(dm.PackedDataModule(name))[0] for name in ("old", "new"))
    assert torch.equal(old["latents"], new["latents"])
    assert old["text_embeds"].shape == (77, 32)


def test_masked_embeddings_are_stored_without_their_padding(saved, manifest, t2i):
    flags = ("--pipeline", saved("PixArtSigma")[1], "--only", "text", "--dtype", "bfloat16")
    pack(t2i, config(train=manifest, **DATA), "store", *flags)
    shards = [load_file(path) for path in Path("store/shards").iterdir()]
    (texts,) = [shard for shard in shards if "text_embeds" in shard]
    assert len(texts["text_embeds"]) < 151 * 22
    assert epoch(dm.PackedDataModule("store"))[0]["text_embeds"].shape == (16, 300, 32)


@pytest.mark.parametrize(
    "family", ["StableDiffusion", "StableDiffusionXL", "Flux2", "Sana", "QwenImage"]
)
def test_the_vae_flag_applies_each_classs_normalisation(saved, manifest, t2i, family):
    pipeline, folder = saved(family)
    pack(t2i, config(train=manifest, **DATA), "store", "--vae", folder)
    data = dm.PackedDataModule("store", batch_size=50)
    (live,), (batch,) = (
        epoch(own) for own in (ImageTextDataModule(manifest, **DATA | {"batch_size": 50}), data)
    )
    mean, std = expected_latents(pipeline, family, live["images"] / 127.5 - 1)
    if std is None:
        assert_close(batch, {"latents": mean})
    else:
        noise = (batch["latents"] - mean) / std
        assert abs(noise.mean()) < 0.05 > abs(noise.std() - 1)
    z = batch["latents"] / data.latent_scale + data.latent_shift
    assert torch.equal(
        data.latent_scaling.undo(batch["latents"]), torch.pixel_shuffle(z, data.latent_scaling.fold)
    )


def test_what_is_not_known_is_refused_and_what_is_doubtful_is_warned_of(saved, manifest, t2i):
    def output(*flags):
        return t2i("pack", "--data", config(train=manifest, **DATA), "--out", "store", *flags)[1]

    diffusers.AutoencoderTiny().save_pretrained("tiny")
    assert "AutoencoderTiny, whose normalisation is not known" in output("--vae", "tiny")
    Path("tiny/model_index.json").write_text('{"_class_name": "KandinskyPipeline"}')
    assert "t2i_tokenizers.Encoder" in output("--pipeline", "tiny")
    assert "no such folder" in output("--pipeline", "./nowhere")
    folder = saved("StableDiffusionXL")[1]
    assert "Two of the encoders give latents" in output("--pipeline", folder, "--vae", folder)
    assert "CLIP's 24" in output("--pipeline", folder, "--max-length", 99)
    twice = output("--text-encoder", f"{folder}/text_encoder_2", "--text-encoder", folder)
    assert "more than once" in twice
    assert "has 2 text encoders" in twice
    with pytest.raises(DataError, match=r"must be a t2i_tokenizers\.Encoder"):
        fit(ImageTextDataModule(manifest), callbacks=[EncodeCallback(object())])


def test_a_released_store_in_reduced_precision_is_not_encoded_again(saved, manifest, t2i):
    from datamodules.pack.encoders import Settings
    from datamodules.pack.packer import pack as pack_with

    folder, data = saved("StableDiffusion")[1], config(train=manifest, **DATA)
    flags = ("--vae", folder, "--text-encoder", folder, "--precision", "bf16")
    settings = Settings(vae=folder, text_encoder=folder, precision="bf16")
    pack(t2i, data, "store")
    content = json.loads(Path("store/store.json").read_text())
    del content["recipe"]["settings"]["float32_weights"]  # as the first release wrote it
    Path("store/store.json").write_text(json.dumps(content))
    dataset = ImageTextDataModule(manifest, **DATA).open_dataset()
    pack_with(dataset, Path("store").absolute(), settings, torch.device("cpu"))
    assert "To encode: 0 of 100 images and 0 of" in pack(t2i, data, "store", *flags)
    pack(t2i, data, "exact", *flags[:4])
    digests = [
        json.loads(Path(f"{n}/store.json").read_text())["encoders"] for n in ("store", "exact")
    ]
    assert digests[0] == digests[1]


def test_an_encoder_of_ones_own_gets_all_the_same(manifest, t2i):
    options = DATA | {"train": manifest}
    pack(t2i, config(**options), "store", "--encoder", "lab.Both")
    live = batches(ImageTextDataModule(**options | TRAINING), EncodeCallback(lab.Both()))
    for found, expected in zip(
        batches(dm.PackedDataModule("store", **TRAINING)), live, strict=True
    ):
        assert expected.keys() - found.keys() == {"images"}
        assert_close(found, {key: expected[key] for key in found})
    assert "To encode: 0 of 100" in pack(t2i, "data.yaml", "store", "--encoder", "lab.Both")
    other = "{class_path: lab.Both, init_args: {seed: 1}}"
    assert "100 of 100 images and 0 of" in pack(t2i, "data.yaml", "store", "--encoder", other)
    assert "packed with --encoder" in t2i("check", "store")[1]

    pack(
        t2i, config(train=manifest, buckets=[(16, 16), (8, 24)]), "pooled", "--encoder", "lab.Both"
    )
    pooled = epoch(dm.PackedDataModule("pooled", batch_size=50, max_crop=None))
    assert all(own["brightness"].shape[1:] == own["latents"].shape[2:] for own in pooled)
    # "colour" is of the whole image, so nothing is cropped.
    assert {own["latents"].shape[2:] for own in pooled} == {(4, 4), (2, 6)}


def test_encoding_reads_nothing_back_from_the_device():
    """The meta device has no values, so any such read would raise."""
    (callback := EncodeCallback(lab.Patches())).encoder.to(torch.device("meta"))
    batch = {"images": torch.empty(2, 3, 8, 8), "indices": torch.arange(2)}
    batch = {key: value.to("meta") for key, value in batch.items()}
    callback.encode_batch(batch)
    assert batch["latents"].shape == (2, 2, 2, 2)


def test_a_store_of_version_2_with_a_pipelines_encodings_opens_whole():
    """Without padding, and with latents that are scaled by channel."""
    fixture = Path(__file__).parent / "fixtures/v2"
    (batch,) = epoch(dm.PackedDataModule(fixture / "pipeline", **TRAINING))
    assert_close(
        batch, {k: torch.from_numpy(v) for k, v in np.load(fixture / "pipeline.npz").items()}
    )


@pytest.mark.parametrize(
    "value", [lambda n: [n], lambda n: {"a": torch.tensor(n)}, lambda n: Path(str(n))]
)
@pytest.mark.parametrize("is_module", [False, True])
def test_the_default_signature_follows_every_setting_and_weight(value, is_module):
    class Own(*[torch.nn.Module] * is_module, Encoder):
        def __init__(self, setting, weight):
            super().__init__()
            self.setting, self.codebook = value(setting), torch.nn.Parameter(torch.tensor([weight]))

    found = [repr(Own(*own).signature) for own in ((1, 1.0), (1, 1.0), (2, 1.0), (1, 2.0))]
    assert (found[0], len(set(found))) == (found[1], 3)


def test_a_store_of_another_family_is_refused(saved, manifest, t2i):
    flags = ("--pipeline", saved("StableDiffusion")[1], "--only", "images")
    pack(t2i, config(train=manifest, **DATA), "store", *flags)
    with pytest.raises(DataError, match="images encoded for a StableDiffusionPipeline"):
        batches(dm.PackedDataModule("store"), EncodeCallback(saved("Flux")[1]))
    meant = EncodeCallback(PipelineEncoder(saved("Flux")[1], images=False))
    assert "pooled_embeds" in batches(dm.PackedDataModule("store"), meant)[0]


def test_a_loaded_fp16_pipelines_vae_is_upcast_in_a_copy():
    pipeline = build("StableDiffusionXL").to(torch.float16)
    assert PipelineEncoder(pipeline).parts[0].model.dtype == torch.float32
    assert pipeline.vae.dtype == torch.float16


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_keep_dtype_with_prompts_of_unequal_length(saved, t2i, precision):
    captions = [["a", "a longer one", "the longest of them all"][n % 3] for n in range(8)]
    make_images(Path("set"), 8)
    rows = [{"image": f"{n}.png", "text": text} for n, text in enumerate(captions)]
    source = config(train=write_jsonl(Path("set/own.jsonl"), rows), **DATA)
    flags = ("--pipeline", saved("QwenImage")[1], "--dtype", "bfloat16")
    assert t2i("pack", "--data", source, "--out", "store", *flags)[0] == 0
    data = (dm.PackedDataModule("store", keep_dtype=keep, **TRAINING) for keep in (True, False))
    for kept, widened in zip(*map(epoch, data), strict=True):
        assert kept["text_embeds"].dtype == torch.bfloat16 and not kept["text_mask"].all()
        assert torch.equal(kept["text_embeds"].float(), widened["text_embeds"])
    flags = ("--data.keep_dtype=true", "--data.batch_size=4", "--trainer.max_steps=1")
    status, output = t2i("train", "--data", "store", *flags, "--trainer.precision", precision)
    assert status == 0, output


class Brightness(Encoder):
    takes, gives, signature = ("images",), ("brightness",), "1"

    def encode(self, batch):
        return {"brightness": batch["images"].mean((1, 2, 3))}


@pytest.mark.parametrize("keep", [True, False])
def test_one_number_for_each_image_in_bfloat16(manifest, t2i, keep):
    flags = ("--encoder", "test_encoders.Brightness", "--dtype", "bfloat16")
    assert t2i("pack", "--data", config(train=manifest, **DATA), "--out", "store", *flags)[0] == 0
    stored = records(dm.PackedDataModule("store", keep_dtype=keep))
    for index, row in records(ImageTextDataModule(manifest, **DATA)).items():
        expected = float(row["images"].float().mean() / 127.5 - 1)
        assert float(stored[index]["brightness"]) == pytest.approx(expected, abs=1e-3)
