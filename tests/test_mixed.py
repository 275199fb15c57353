import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from datamodules import (
    DataError,
    ImageTextDataModule,
    MixedDataModule,
    MSCOCOFeatureDataModule,
    PackedDataModule,
    bucket_stream,
)
from helpers import (
    BUCKETS,
    SHAPES,
    encoded,
    epoch,
    fit,
    make_features,
    make_images,
    noise,
    records,
    sizes_only,
)


@given(
    st.lists(st.tuples(st.floats(1, 12), st.integers(1, 5)), min_size=1, max_size=3),
    st.integers(1, 3),
    st.sampled_from([1, 2, 5, 64]),
    st.integers(0, 99),
)
def test_guarantees_of_any_mix(parts, batch_size, world_size, seed):
    size, draw = batch_size * world_size, np.random.default_rng(seed)
    counts, weights = [int(size * batches) for batches, _ in parts], [weight for _, weight in parts]
    length = sum(count // size for count in counts)
    assume(min(weights) / sum(weights) * length >= 1)
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(tempfile.mkdtemp(dir=root)) for _ in parts]
        paths = [
            sizes_only(f, draw.integers(99, 400, (n, 2)))
            for f, n in zip(folders, counts, strict=True)
        ]
        data = MixedDataModule(
            [ImageTextDataModule(p, max_crop=None) for p in paths],
            weights,
            batch_size=batch_size,
            seed=seed,
        )
        data.setup("fit")
    uses = [np.zeros(count, int) for count in counts]
    for number in range(4):
        plan = data.plan(number, world_size)
        assert len(plan) == length
        shares = Counter(step.source for step in plan)
        assert all(abs(shares[n] - length * w / sum(weights)) < 1 for n, w in enumerate(weights))
        for step in plan:
            assert step.indices.shape == (world_size, batch_size)
            assert len(np.unique(step.indices)) == size
            np.add.at(uses[step.source], step.indices.ravel(), 1)
            assert np.ptp(uses[step.source]) <= 1  # all of a source, before any of it again


def test_batches_name_their_source_and_each_source_is_validated(manifest, tmp_path):
    small = make_images(tmp_path / "small", 8, seed=1)
    sources = [
        ImageTextDataModule(path, path, buckets=size, batch_size=4)
        for path, size in ((manifest, 8), (small, 16))
    ]
    data = MixedDataModule(sources, [0.5, 0.5], null_text_ratio=1)
    batches = epoch(data)
    assert Counter((tuple(b["source"].tolist()), b["images"].shape[2]) for b in batches) == {
        ((0,) * 4, 8): 7,
        ((1,) * 4, 16): 7,
    }
    assert all(batch["text_dropped"].all() for batch in batches)
    assert not any(batch["text_dropped"].any() for batch in epoch(sources[0]))
    assert [{int(b["source"][0]) for b in loader} for loader in data.val_dataloader()] == [{0}, {1}]
    assert fit(data, max_epochs=1).evaluated == [*range(50), *range(8)]


@pytest.mark.parametrize("small", [2, 3, 5])
def test_a_record_that_comes_again_within_an_epoch_gets_new_draws(tmp_path, small):
    counts = (small, 32 - small + small % 2)
    sources = [MSCOCOFeatureDataModule(make_features(tmp_path / str(n), n)) for n in counts]
    batches = epoch(MixedDataModule(sources, [1, 1], batch_size=2))
    values = [
        float(latent.sum())
        for batch in batches
        if not batch["source"][0]
        for latent in batch["latents"]
    ]
    assert len(set(values)) == len(values) == 16


def test_sources_that_do_not_agree_are_refused(manifest):
    plain, tokenized = (
        ImageTextDataModule(manifest),
        ImageTextDataModule(manifest, tokenizer="byt5"),
    )
    with pytest.raises(DataError, match="only source 1 has attention_mask, input_ids"):
        MixedDataModule([plain, tokenized], [1, 1]).setup("fit")
    for weights in ([1], [1, 0], [1, float("nan")]):
        with pytest.raises(DataError, match="weights"):
            MixedDataModule([plain, plain], weights)


def test_sources_whose_values_mean_different_things_are_refused(manifest, tmp_path):
    texts = [
        ImageTextDataModule(manifest, tokenizer=name) for name in ("byt5", "google-t5/t5-small")
    ]
    with pytest.raises(DataError, match="same tokenizer"):
        MixedDataModule(texts, [1, 1]).setup("fit")
    root = make_features(tmp_path, 16)
    with pytest.raises(DataError, match="scale"):
        MixedDataModule(
            [MSCOCOFeatureDataModule(root, latent_scale=s) for s in (1, 2)], [1, 1]
        ).setup("fit")


def test_labels_and_tokens_that_mean_different_things_are_refused(manifest, demo, t2i):
    for name in ("a/cat", "a/dog", "b/bus", "b/cat"):
        Path(name).mkdir(parents=True)
        noise(0, (8, 8)).save(f"{name}/0.png")
    with pytest.raises(DataError, match="same class folders"):
        MixedDataModule([ImageTextDataModule(root) for root in "ab"], [1, 1]).setup("fit")

    shutil.copytree(demo / "vqgan", "other")
    content = torch.load("other/last.ckpt")
    content["state_dict"]["quantize.embedding.weight"] *= -1
    torch.save(content, "other/last.ckpt")
    for out, vqgan in (("x", demo / "vqgan"), ("y", "other")):
        t2i("pack", "--data", manifest, "--data.buckets", 8, "--vqgan", vqgan, "--out", out)
    MixedDataModule([PackedDataModule("x")] * 2, [1, 1]).setup("fit")
    with pytest.raises(DataError, match="same vqgan"):
        MixedDataModule([PackedDataModule(root) for root in "xy"], [1, 1]).setup("fit")


def test_a_mix_overrides_only_what_it_sets_and_offers_what_its_sources_do(tmp_path):
    source = MSCOCOFeatureDataModule(make_features(tmp_path, 16), null_text_ratio=1)
    for options, dropped in (({}, True), ({"null_text_ratio": 0.0}, False)):
        (batch,) = epoch(mix := MixedDataModule([source], [1], **options))
        assert batch["text_dropped"].tolist() == [dropped] * 16
    assert torch.equal(mix.empty_context, source.empty_context)
    assert (mix.latent_shape, mix.latent_scale, mix.vocab_size) == ((4, 4, 4), 0.18215, None)


def test_other_weights_are_a_change_of_data(manifest):
    def mix(*weights):
        return MixedDataModule([ImageTextDataModule(manifest, buckets=8)] * 2, weights)

    state = mix(1, 1).state_dict()
    mix(5, 5).load_state_dict(state)
    with pytest.raises(DataError, match="weights"):
        mix(1, 2).load_state_dict(state)


def test_a_stream_is_batched_as_it_arrives_with_nothing_lost_or_repeated(manifest):
    taken, expected = [], records(ImageTextDataModule(manifest, buckets=BUCKETS))

    def items():
        for n in range(50):
            taken.append(n)
            image = noise([0, n], SHAPES[n % 5])
            yield (image, encoded(image), np.array(image))[n % 3], f"text {n}"

    given_out = []
    for batch in bucket_stream(items(), 6, buckets=BUCKETS):
        given_out += batch["indices"].tolist()
        assert len(taken) - len(given_out) <= 3 * 5
        assert len(batch["indices"]) == 6 or len(taken) == 50
        for row, index in enumerate(batch["indices"].tolist()):
            assert batch["prompts"][row] == f"text {index}"
            assert batch["images"][row].equal(expected[index]["images"])
    assert sorted(given_out) == list(range(50))
    (batch,) = bucket_stream([(noise(0, (9, 9)), np.int64(7))], 4, buckets=8)
    assert batch["labels"].tolist() == [7]
