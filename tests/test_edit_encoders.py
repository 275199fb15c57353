"""The editing families against diffusers itself, live and stored."""

import shutil

import pytest
import torch
from PIL import Image

from datamodules import DataError, EncodeCallback, ImageTextDataModule, PackedDataModule
from helpers import REPO, config, fit, logged, make_edits
from t2i_tokenizers import Encoder, PipelineEncoder
from test_encoders import assert_close, batches, pack, three_ways

COUNTS = {
    "FluxKontext": (1, 2, 0),
    "Flux2": (1, 2, 0),
    "Flux2Klein": (1, 2),
    "QwenImageEdit": (1,),
    "QwenImageEditPlus": (1, 2, 0),
    "LongCatImageEdit": (1,),
}
DATA = {"references": "sources", "buckets": [(16, 16), (8, 24), (24, 8)], "hflip": 0.5}


class Stop(Exception):
    pass


@torch.no_grad()
def text_in_sampling(pipeline, family, prompt, images):
    if family == "QwenImageEdit":  # these two first bring an image to a megapixel, as buckets do
        return pipeline.encode_prompt(prompt, image=images[0], device="cpu")[0][0]
    if family == "LongCatImageEdit":
        half = pipeline.image_processor.resize(images[0], *(n // 2 for n in images[0].size[::-1]))
        return pipeline.encode_prompt([prompt], image=half)[0][0]

    def stop_after(**arguments):
        raise Stop(type(pipeline).encode_prompt(pipeline, **arguments)[0][0])

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stop) as stop:
        patch.setattr(pipeline, "encode_prompt", stop_after)
        pipeline(image=images, prompt=prompt)
    return stop.value.args[0]


@pytest.mark.parametrize("family", COUNTS)
def test_references_and_text_are_the_pipelines_own(saved, family):
    pipeline, folder = saved(family)
    random, prompts = torch.Generator().manual_seed(0), ['Write "OPEN" on it', ""]
    sizes = [(64, 96), (128, 64)][: max(COUNTS[family])]
    references = [torch.randint(256, (2, 3, *size), generator=random).byte() for size in sizes]
    found = PipelineEncoder(folder).encode({"references": references, "prompts": prompts})
    for pixels, latents in zip(references, found["reference_latents"], strict=True):
        pixels = (pixels[:, :, None] if "Qwen" in family else pixels) / 127.5 - 1
        with torch.no_grad():
            expected = pipeline._encode_vae_image(pixels, None).view(latents.shape)
        assert_close({"": latents}, {"": expected})
    for row, prompt in enumerate(prompts * ("Edit" in family)):
        images = [Image.fromarray(own[row].permute(1, 2, 0).numpy()) for own in references]
        expected = text_in_sampling(pipeline, family, prompt, images)
        assert_close({"": found["text_embeds"][row][: len(expected)]}, {"": expected})
        assert not found["text_embeds"][row][len(expected) :].any()


@pytest.mark.parametrize("family", [name for name in COUNTS if name != "Flux2"])
def test_three_ways_give_one_result(saved, t2i, tmp_path, family):
    (_, folder), path = saved(family), make_edits(tmp_path / "set", 6, COUNTS[family])
    options = DATA | {"train": path, "max_crop": 0.0}
    live = three_ways(t2i, "ImageTextDataModule", options, folder)
    assert {len(batch["reference_latents"]) for batch in live} == set(COUNTS[family])
    assert any(batch["text_dropped"].any() for batch in live)
    encoder = PipelineEncoder(folder)
    for batch in live[:4]:
        alone = encoder.encode({key: batch[key] for key in ("references", "prompts")})
        assert_close(batch, alone)
    assert t2i("check", "all")[0] == 0


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("Flux", "has no use for them. Use a FluxKontextPipeline"),
        ("QwenImageEdit", "takes exactly one. Use a QwenImageEditPlusPipeline"),
    ],
)
def test_a_family_refuses_references_that_it_cannot_use(saved, t2i, tmp_path, family, message):
    (_, folder), path = saved(family), make_edits(tmp_path / "set", 6, (1, 2))
    with pytest.raises(DataError, match=message):
        fit(ImageTextDataModule(path, **DATA), callbacks=[EncodeCallback(folder)], max_steps=1)
    assert (
        message
        in t2i(
            "pack", "--data", config(train=path, **DATA), "--out", "store", "--pipeline", folder
        )[1]
    )


class Brightness(Encoder):
    takes, gives = ("prompts", "references"), ("brightness",)

    def encode(self, batch):
        lengths = torch.tensor([float(len(prompt)) for prompt in batch["prompts"]])
        return {"brightness": lengths + sum(own.mean((1, 2, 3)) for own in batch["references"])}


def test_a_users_encoder_takes_prompts_and_references(t2i, tmp_path):
    path, options = make_edits(tmp_path / "set", 8), {"batch_size": 2, "num_workers": 0}
    options |= {"null_text_ratio": 0.3, "max_crop": 0.0}
    pack(t2i, config(train=path, **DATA), "store", "--encoder", "test_edit_encoders.Brightness")
    live = batches(ImageTextDataModule(path, **DATA, **options), EncodeCallback(Brightness()))
    for batch, stored in zip(live, batches(PackedDataModule("store", **options)), strict=True):
        assert_close(batch, Brightness().encode(batch))
        assert_close(stored, {"brightness": batch["brightness"]})


def test_the_example_trains_on_one_and_two_references(saved, t2i, tmp_path):
    shutil.copy(REPO / "examples/flux_edit.py", ".")
    (_, folder), path = saved("FluxKontext"), make_edits(tmp_path / "set", 12, (1, 2))
    status, output = t2i(
        *("train", "--model", "flux_edit.FluxEdit", "--model.pipeline", folder, "--model.lr=0.01"),
        *("--encode.pipeline", folder, "--data", config(train=path, **DATA, num_workers=0)),
        *("--trainer.max_steps=30", "--trainer.log_every_n_steps=1"),
    )
    assert status == 0, output
    losses = logged("loss")
    assert losses[-10:].mean() < losses[:10].mean()
