"""`on_data_change="continue"`: the rest of the epoch is the records not yet seen."""

import json
import random
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from datamodules import DataError, ImageTextDataModule, MixedDataModule, PackedDataModule
from datamodules.plan.position import Position
from helpers import BUCKETS, SHAPES, Recorder, config, fit, noise, trainer, write_jsonl
from processes import on_ranks

GO_ON = {"num_workers": 0, "on_data_change": "continue", "buckets": BUCKETS}


def write_set(folder, numbers, note="", name="m.jsonl"):
    """A record's prompt begins with its folder and number, which is how the tests know it."""
    (folder := Path(folder)).mkdir(exist_ok=True)
    for n in (n for n in numbers if not (folder / f"{n}.png").exists()):
        noise(n, SHAPES[n % 5]).save(folder / f"{n}.png")
    rows = [
        {"img_path": f"{n}.png", "prompt": f"{folder.name}/{n} {note}", "n": n} for n in numbers
    ]
    return write_jsonl(folder / name, rows)


def names(batches):
    rows = (row for own in batches for row in zip(own["prompts"], own["valid"], strict=True))
    return [prompt.split()[0] for prompt, is_valid in rows if is_valid]


def run(data, state=None, steps=None):
    """(the names of the records in the rest of the epoch or in so many steps, the state then)."""
    data.setup("fit")
    if state:
        data.load_state_dict(state)
    seen = names(islice(data.train_dataloader(), steps))
    return seen, json.loads(json.dumps(data.state_dict()))


def every(folder, numbers):
    return sorted(f"{folder}/{n}" for n in numbers)


@pytest.mark.parametrize("seed", range(12))
def test_random_edits_and_stops_against_a_plain_set_of_seen_records(seed):
    chance, seen, state = random.Random(seed), Counter(), None
    files = {folder: list(range(40)) for folder in "ab"}  # both have a 0.png of their own
    for turn in range(6):
        for numbers in files.values():
            numbers[:] = [n for n in numbers if chance.random() > 0.05]
            numbers += set(chance.sample(range(50), 3)) - set(numbers)  # some come back
            if chance.random() < 0.5:
                chance.shuffle(numbers)
        folders = chance.sample("ab", 2 if turn in (0, 5) else chance.choice((1, 2, 2)))
        lowest, repeats = chance.choice((0, 0, 4)), 1 + (seed % 3 == 0 and turn > 1)
        options = GO_ON | {
            "train": [write_set(own, files[own], chance.choice(("", "new"))) for own in folders],
            "filters": [["n", ">=", lowest]],
            "repeats": repeats,
            "buckets": chance.choice((BUCKETS, 8)),
            "max_crop": chance.choice((None, 0.25)),
            "batch_size": (size := chance.randint(1, 4)),
        }
        steps = None if turn == 5 else chance.randint(0, 2) + 4 * (turn == 0)
        now, after = run(ImageTextDataModule(**options), state, steps)
        if steps:  # and a stop in between changes nothing
            first, between = run(ImageTextDataModule(**options), state, 1)
            assert first + run(ImageTextDataModule(**options), between, steps - 1)[0] == now
        seen, state = seen + Counter(now), after
        assert max(seen.values(), default=0) <= repeats
    wanted = [f"{own}/{n}" for own in folders for n in files[own] if n >= lowest]
    assert sum(repeats - seen[name] for name in wanted) < size


def rest_on_a_rank(options, state, steps):
    return run(ImageTextDataModule(**options), state, steps)


def test_ranks_and_data_change_together():
    options = GO_ON | {"train": write_set("a", range(60)), "batch_size": 3}
    (one, state), (other, same) = on_ranks(2, rest_on_a_rank, options, None, 4)
    assert state == same
    write_set("a", range(69, 4, -1))
    rests = on_ranks(3, rest_on_a_rank, options | {"batch_size": 2}, state, None)
    seen = one + other + [name for rest, _ in rests for name in rest]
    assert len(set(seen)) == len(seen) and len(set(every("a", range(5, 70))) - set(seen)) < 6


def test_random_edits_with_new_processes_and_other_ranks_at_every_turn():
    chance, numbers, seen, state = random.Random(0), list(range(60)), [], None
    for ranks, steps in zip(chance.sample((1, 2, 3), 3), (3, 3, None), strict=True):
        numbers = [n for n in numbers if chance.random() > 0.1] + [max(numbers) + 1]
        chance.shuffle(numbers)
        options = GO_ON | {"train": write_set("a", numbers), "batch_size": chance.randint(1, 3)}
        results = on_ranks(ranks, rest_on_a_rank, options, state, steps)
        seen, state = seen + [name for own, _ in results for name in own], results[0][1]
    assert len(set(seen)) == len(seen)
    assert len(set(every("a", numbers)) - set(seen)) < ranks * options["batch_size"]


def test_the_default_refuses_with_counts_and_continuing_says_them_once(caplog):
    options = {"buckets": 8, "batch_size": 1, "num_workers": 0}
    seen, state = run(ImageTextDataModule(write_set("a", range(20)), **options), steps=5)
    path, exclude = write_set("a", range(2, 23)), ["7.png"]
    with pytest.raises(
        DataError, match=r'(?s)3 records added and 3 removed.*"continue".*"restart"'
    ):
        run(ImageTextDataModule(path, exclude=exclude, **options), state)
    rest, _ = run(ImageTextDataModule(path, exclude=exclude, **GO_ON | options), state)
    assert sorted(rest) == sorted(set(every("a", range(2, 23))) - {"a/7", *seen})
    assert caplog.text.count(f"3 records added and 3 removed. Epoch 0 has {len(rest)} left") == 1


def test_data_that_has_moved_is_known_again_with_no_cache(cache):
    options = GO_ON | {"batch_size": 1}
    seen, state = run(ImageTextDataModule(write_set("a", range(20)), **options), steps=9)
    write_set("a", range(22))
    shutil.move("a", "moved")
    shutil.rmtree(cache)
    assert sorted(seen + run(ImageTextDataModule("moved/m.jsonl", **options), state)[0]) == every(
        "a", range(22)
    )


def mix(weights):
    """`weights` are by folder."""
    sources = [ImageTextDataModule(f"{folder}/m.jsonl", buckets=8) for folder in weights]
    return MixedDataModule(
        sources, [*weights.values()], batch_size=1, num_workers=0, on_data_change="continue"
    )


def test_sources_join_and_leave_a_mix():
    for folder in "abc":
        write_set(folder, range(20))
    first, state = run(mix({"a": 1, "b": 1}), steps=12)
    second, state = run(mix({"c": 1, "b": 1}), state, steps=10)
    third, _ = run(mix({"b": 1, "a": 1, "c": 1}), state)
    assert sorted(first + second + third) == [
        name for own in "abc" for name in every(own, range(20))
    ]


def test_new_weights_set_the_shares_and_a_record_comes_again_only_after_all_others():
    for folder in "ab":
        write_set(folder, range(20))
    first, state = run(mix({"a": 1, "b": 1}), steps=10)
    counts = Counter(first + run(mix({"a": 3, "b": 1}), state)[0])
    assert sorted(counts[f"a/{n}"] for n in range(20)) == [1] * 10 + [2] * 10
    assert sorted(counts[f"b/{n}"] for n in range(20)) == [0] * 10 + [1] * 10


def test_a_store_that_has_grown(t2i):
    def packed(numbers):
        assert (
            t2i("pack", "--data", config(train=write_set("a", numbers), buckets=8), "--out", "s")[0]
            == 0
        )
        return PackedDataModule("s", batch_size=1, on_data_change="continue")

    seen, state = run(packed(range(10)), steps=6)
    assert sorted(seen + run(packed(range(14, -1, -1)), state)[0]) == every("a", range(15))


def test_a_trainer_goes_on_and_resumes_exactly_afterwards():
    def data():
        return ImageTextDataModule("a/m.jsonl", batch_size=2, **GO_ON | {"buckets": 8})

    class Named(Recorder):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.seen[-1] = [*names([batch]), self.seen[-1]]
            return loss

    write_set("a", range(20))
    (own := trainer(max_steps=4)).fit(Named(), datamodule=data())
    own.save_checkpoint("a.ckpt")
    write_set("a", range(24), "mended")
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(
        data(), "a.ckpt", Named(), max_epochs=2, enable_checkpointing=True, callbacks=[saver]
    )
    assert sorted(name for step in whole.seen[:12] for name in step[:2]) == every("a", range(24))
    assert torch.load("step=7.ckpt", weights_only=True)["ImageTextDataModule"]["version"] == 2
    for step in (5, 7, 12):
        assert fit(data(), f"step={step}.ckpt", Named(), max_epochs=2).seen == whole.seen


def test_above_the_exact_size_whole_files_are_followed_and_an_inserted_row_costs_a_block():
    def stream(files):
        for name, numbers in files.items():
            table = {"img_path": [f"{n}.png" for n in numbers], "prompt": ["x"] * len(numbers)}
            noise(0, (8, 8)).save(f"{numbers[0]}.png")
            pq.write_table(pa.table(table), name + ".parquet")
        paths = [name + ".parquet" for name in files]
        data = ImageTextDataModule(paths, buckets=8, batch_size=1, on_data_change="continue")
        return data.open_dataset().stream(1), np.concatenate(list(files.values()))

    a, b, c = (np.arange(n * 150_000, (n + 1) * 150_000) for n in range(3))
    first, numbers = stream({"a": a, "b": b})
    state = first.save(Position(0, 200_000))
    assert len(json.dumps(state)) < 2_000_000
    seen = numbers[first.rest(Position())[:200_000].delivered()]
    for files, most in (({"c": c, "b": b, "a": a}, 0), ({"a": np.insert(a, 999, -1), "b": b}, 40)):
        later, numbers = stream(files)
        rest = numbers[later.rest(later.restore(state)).delivered()]
        assert np.isin(numbers, np.append(seen, rest)).all() and np.isin(rest, seen).sum() <= most


class Grow(Callback):
    def on_train_epoch_end(self, trainer, model):
        trainer.datamodule.buckets = 16


def test_options_that_a_callback_changes_resume_rightly_or_are_refused():
    def grown(path=None, buckets=8, **saving):
        data = ImageTextDataModule("a/m.jsonl", batch_size=4, **GO_ON | {"buckets": buckets})
        callbacks = [Grow(), ModelCheckpoint(".", "{step}", save_top_k=-1, **saving)]
        options = {"enable_checkpointing": True, "reload_dataloaders_every_n_epochs": 1}
        return fit(data, path, max_epochs=2, callbacks=callbacks, **options)

    write_set("a", range(12))
    whole = grown(save_on_train_epoch_end=True)
    with pytest.raises(DataError, match=r"changed its options to buckets=16.*StagedDataModule"):
        grown("step=3.ckpt")
    assert grown("step=3.ckpt", buckets=16).seen == whole.seen
    with pytest.raises(DataError, match="buckets was changed after the checkpoint of step 3"):
        grown(every_n_train_steps=3)


def test_a_store_tells_the_folders_of_its_source_apart(t2i):
    def packed(folders):
        data = config(train=[write_set(own, range(10)) for own in folders], buckets=8)
        assert t2i("pack", "--data", data, "--out", "s")[0] == 0
        return PackedDataModule("s", batch_size=1, on_data_change="continue")

    seen, state = run(packed("a"), steps=5)
    assert sorted(seen + run(packed("ba"), state)[0]) == every("a", range(10)) + every(
        "b", range(10)
    )


def test_a_trainer_knows_its_folder_beside_a_new_one_and_keeps_accumulation_whole():
    def data(paths):
        return ImageTextDataModule(paths, batch_size=2, **GO_ON | {"buckets": 8})

    (own := trainer(max_steps=1, accumulate_grad_batches=4)).fit(
        Recorder(), datamodule=data(write_set("a", range(20)))
    )
    own.save_checkpoint("a.ckpt")
    paths = [write_set("b", range(6)), write_set("a", range(20), "redone")]
    model = fit(data(paths), "a.ckpt", max_epochs=1, accumulate_grad_batches=4)
    indices = [index for step in model.seen for index, _ in step]
    assert sorted([index + 6 for index in indices[:8]] + indices[8:]) == list(range(26))
    assert [batch for _, batch, _ in model.epochs] == list(range(13))


def test_a_source_that_has_not_changed_keeps_its_place_in_its_shuffle():
    for folder in "ab":
        write_set(folder, range(20))
    data = mix({"a": 3, "b": 1})
    seen = run(data)[0]
    more, state = run(data, steps=10)
    write_set("a", range(20), "mended")
    seen += more + run(mix({"a": 3, "b": 1}), state)[0]
    assert sorted(name for name in seen if name[0] == "b") == every("b", range(20))
