"""The cache keeps what can be asked for, and one copy of embedded images."""

import os
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq

from datamodules import DPOPairDataModule, ImageTextDataModule
from helpers import encoded, make_images, noise, records, signature


def entries(cache):
    return {path for path in cache.glob("*/*") if path.is_dir()}


def leave_unused(cache, days):
    for entry in entries(cache):
        os.utime(entry, (time.time() - days * 86400,) * 2)


def use(path, **options):
    ImageTextDataModule(path, buckets=8, batch_size=1, **options).setup("fit")


def new_entries(cache, path, **options):
    before = entries(cache)
    use(path, **options)
    return entries(cache) - before


def as_of_the_first_release(entry):
    """Other folder names, with no hash of the options in the entry's, and no origin.json."""
    subject = entry.parent.rename(entry.parent.with_name("0" * 24))
    (subject / "origin.json").unlink()
    return (subject / entry.name).rename(subject / entry.name.partition("-")[0])


def test_what_cannot_be_reached_goes_after_a_week(cache, tmp_path):
    kept, moved, edited, old, other = (make_images(tmp_path / name, 3) for name in "abcde")
    (of_old_release,) = new_entries(cache, old)
    gone = {as_of_the_first_release(of_old_release)}
    staying = new_entries(cache, kept) | new_entries(cache, kept, limits={"nesting": 9})
    gone |= new_entries(cache, moved) | new_entries(cache, edited)
    shutil.rmtree(moved.parent)
    edited.write_text(edited.read_text().replace("caption", "text"))
    (cache / "mine/notes").mkdir(parents=True)
    staying.add(cache / "mine/notes")

    leave_unused(cache, days=6)
    staying |= new_entries(cache, other)
    assert entries(cache) == staying | gone
    leave_unused(cache, days=8)
    staying |= new_entries(cache, edited)
    assert entries(cache) == staying
    assert {path.parent for path in staying} == set(cache.iterdir())


def embedded_pairs(path):
    rows = [
        {
            "jpg_0": encoded(noise([n, 0], (40, 40))),
            "jpg_1": encoded(noise([n, 1], (40, 40))),
            "label_0": [1.0, 0.0, 0.5][n % 3],
            "caption": f"caption {n}",
            "alt": f"alt {n}",
        }
        for n in range(12)
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return rows


def bytes_of_copies(cache):
    return sum({p.stat().st_ino: p.stat().st_size for p in cache.glob("*/*/images")}.values())


def pairs(path, **options):
    rows = records(DPOPairDataModule(path, buckets=40, **options)).values()
    return [
        signature({key: [row[key]] for key in row} | {"indices": row["indices"][None]})
        for row in rows
    ]


def test_an_upgrade_keeps_the_one_copy_of_embedded_images(cache, tmp_path):
    embedded_pairs(path := tmp_path / "pairs.parquet")
    expected, size = pairs(path), bytes_of_copies(cache)
    (entry,) = entries(cache)
    old = as_of_the_first_release(entry)
    assert pairs(path) == expected
    assert (len(entries(cache)), bytes_of_copies(cache)) == (2, size)
    leave_unused(cache, days=8)
    assert pairs(path) == expected
    assert (old.exists(), bytes_of_copies(cache)) == (False, size)


def test_other_options_add_only_the_images_that_the_copy_lacks(cache, tmp_path):
    rows = embedded_pairs(path := tmp_path / "pairs.parquet")
    expected, size = pairs(path), bytes_of_copies(cache)
    pairs(path, columns={"prompt": "alt"})
    assert bytes_of_copies(cache) == size

    singles = records(ImageTextDataModule(path, columns={"img_path": "jpg_1"}, buckets=40))
    for n, row in singles.items():
        assert row["images"].permute(1, 2, 0).numpy().tobytes() == noise([n, 1], (40, 40)).tobytes()
    assert bytes_of_copies(cache) == size + sum(len(row["jpg_1"]) for row in rows[2::3])
    assert pairs(path) == expected
