import os
import warnings
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from datamodules import DataError, ImageTextDataModule, MixedDataModule
from helpers import (
    BUCKETS,
    SHAPES,
    epoch,
    finish,
    indices_of,
    make_images,
    records,
    signatures,
    solid,
    start,
    write_jsonl,
)


def damaged(folder, bad, count=60, **options):
    path = make_images(folder / "set", count)
    for number, index in enumerate(bad):
        file = path.parent / f"{index}.png"
        file.unlink() if number % 2 else file.write_bytes(b"broken")
    return lambda **more: ImageTextDataModule(
        path, buckets=BUCKETS, batch_size=4, **options, **more
    )


def test_stand_ins_fit_are_the_same_everywhere_and_are_reported_once(tmp_path):
    make = damaged(tmp_path, [6, 17], max_bad_fraction=0.05)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = epoch(data := make(num_workers=2)) + epoch(data)
    assert [sum(name in str(w.message) for w in caught) for name in ("/6.png", "/17.png")] == [1, 1]
    assert set(indices_of(batches)) == set(range(60)) - {6, 17}
    for batch, step in zip(batches, [*data.plan(0), *data.plan(1)], strict=True):
        for row, (index, planned) in enumerate(
            zip(batch["indices"].tolist(), step.indices[0], strict=True)
        ):
            assert batch["prompts"][row].startswith(f"image {index} ")
            assert tuple(batch["original_sizes"][row].tolist()) == SHAPES[index % 5]
            assert index == planned or index % 5 in {6: (1, 4), 17: (2,)}[planned]
        assert len(set(batch["indices"].tolist())) == 4
    with pytest.warns(UserWarning):
        assert signatures(epoch(make(num_workers=0))) == signatures(batches[:15])


def test_outside_training_a_bad_record_is_not_valid(tmp_path):
    with pytest.warns(UserWarning, match=r"line 8: .*7\.png"):
        rows = records(damaged(tmp_path, [7])())
    assert [index for index, row in rows.items() if not row["valid"]] == [7]
    assert len(rows) == 60


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize(("fraction", "allowed"), [(0, 0), (0.01, 1), (0.05, 3)])
def test_the_budget_is_the_fraction_rounded_up(tmp_path, fraction, allowed):
    data = damaged(tmp_path, range(allowed), max_bad_fraction=fraction)()
    assert len(epoch(data) + epoch(data)) == 30
    with pytest.raises(
        DataError, match=rf"(?s){allowed + 1} of the 60 .*allows {allowed}.*\.png.*exclude"
    ) as caught:
        epoch(damaged(tmp_path, range(allowed + 1), max_bad_fraction=fraction)())
    assert "Traceback" not in str(caught.value)


def test_sources_with_equal_manifests_have_an_allowance_each(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    sources = [damaged(tmp_path / "a", [1])(), damaged(tmp_path / "b", [2])()]
    with pytest.warns(UserWarning, match="Skipping") as caught:
        epoch(MixedDataModule(sources, [1, 1], num_workers=0))
    assert sum("Skipping" in str(warning.message) for warning in caught) == 2


@pytest.mark.parametrize("fault", ["unmounted", "all damaged"])
def test_a_run_of_failures_stops_whatever_the_budget(tmp_path, fault):
    (data := damaged(tmp_path, [], max_bad_fraction=1)(retry_seconds=0.1)).setup("fit")
    if fault == "unmounted":
        (tmp_path / "set").rename(tmp_path / "unmounted")
    for path in (tmp_path / "set").glob("*.png"):
        path.write_bytes(b"broken")
    with pytest.raises(DataError, match="unreachable") as caught:
        next(iter(data.train_dataloader()))
    assert "Traceback" not in str(caught.value)


class Faulty:
    """Sound while it is indexed; then it does `fault`."""

    fault = None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.fault:
            with open("calls", "a") as file:  # where the parent sees a worker's too
                print(index, file=file)
            self.fault()
        return {"image": Image.new("RGB", (8, 8)), "text": ""}


def faulty(fault, workers):
    data = ImageTextDataModule(
        rows := Faulty(), buckets=8, batch_size=2, max_bad_fraction=1, num_workers=workers
    )
    data.setup("fit")
    rows.fault = fault
    return data


@pytest.mark.parametrize("workers", [0, 1])
def test_a_programming_error_is_never_retried(workers):
    data = faulty(partial(int, "x"), workers)
    with pytest.raises(ValueError, match="invalid literal") as caught:
        epoch(data)
    assert not isinstance(caught.value, DataError)
    # A worker may have begun later steps, but each step ends at its first record.
    calls = list(map(int, Path("calls").read_text().split()))
    assert calls == [step.indices[0, 0] for step in data.plan()][: len(calls) if workers else 1]


def test_a_dead_worker_is_an_error_not_a_hang():
    with pytest.raises(RuntimeError, match="worker"):
        epoch(faulty(partial(os._exit, 9), 1))


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_workers_end_when_the_main_process_is_killed(tmp_path, method):
    """Their results are more than the pipe holds, and nobody is left to read them."""
    solid("red").save("x.png")
    write_jsonl(
        tmp_path / "m.jsonl", [{"img_path": "x.png", "prompt": f"{n:99999}"} for n in range(32)]
    )
    code = (
        f"import os, datamodules, multiprocessing; multiprocessing.set_start_method('{method}')\n"
        "data = datamodules.ImageTextDataModule('m.jsonl', batch_size=2, num_workers=2)\n"
        "next(batches := iter(data.train_dataloader()))\n"
        "os.kill(os.getpid(), 9)"
    )
    finish(process := start("-c", code), timeout=120)
    assert process.returncode == -9
