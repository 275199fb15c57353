"""`t2i check` on many records: the search for duplicates, and the size of the report."""

import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from datamodules import ImageTextDataModule
from datamodules.tools.duplicates import find_duplicates
from datamodules.tools.inspection import SEEN
from datamodules.tools.likeness import miniature_of
from datamodules.tools.report import render
from datamodules.tools.survey import Problem, SplitSurvey, Survey

COPIES = 1000
draw = np.random.default_rng(0)


def miniatures(photos: list[Path], count: int) -> np.ndarray:
    """Blends of three crops of the photos. The last ones repeat the first, with a JPEG's noise."""
    images = [np.array(Image.open(path).convert("RGB").reduce(4)) for path in photos]
    corners = draw.integers(0, 48, (60, 2))
    crops = np.array([miniature_of(own[y:, x:]) for own in images for y, x in corners[:, :2]])
    made = crops[draw.integers(len(crops), size=count)]
    for start in range(0, count, 50_000):
        own = made[start : start + 50_000]
        parts = crops[draw.integers(len(crops), size=(3, len(own)))]
        for name in ("grey", "colour"):
            own[name] = (parts[name] * np.float32([0.5, 0.3, 0.2])[:, None, None]).sum(0)
        own["contrast"] = own["grey"].std(1)
    made[-COPIES:] = made[:COPIES]
    noisy = made["grey"][-COPIES:] + draw.normal(0, 1, (COPIES, 256))
    made["grey"][-COPIES:] = noisy.round().clip(0, 255)
    return made


def survey_of(photos: list[Path], count: int, folder: Path) -> tuple[Survey, ImageTextDataModule]:
    """As if all had been decoded, and each had a warning."""
    links = [folder / f"{n}.jpg" for n in range(1009)]
    for n, link in enumerate(links):
        link.exists() or link.symlink_to(photos[n % len(photos)])
    sizes = draw.integers(200, 4000, (count, 2))
    names = pa.array([link.name for link in links]).take(np.arange(count) % len(links))
    columns = {"image": names, "text": names, "height": sizes[:, 0], "width": sizes[:, 1]}
    pq.write_table(pa.table(columns), folder / f"{count}.parquet")
    data, images = ImageTextDataModule(folder / f"{count}.parquet"), np.zeros(count, SEEN)
    images["record"], images["hash"], images["size"] = np.arange(count), np.arange(count), sizes
    images["miniature"] = miniatures(photos, count)
    split = SplitSurvey(data.open_dataset().first_split, images, draw.integers(1, 200, count))
    problems = [Problem("warning", f"kind {n % 16}", "text", "train", n) for n in range(count)]
    return Survey({"train": split}, problems), data


def run(photos: list[Path], folder: Path) -> None:
    print(f"\nt2i check after decoding, with {COPIES:,} copies planted")
    first = 0.0
    for count in (100_000, 1_000_000):
        survey, data = survey_of(photos, count, folder)
        began = time.perf_counter()
        find_duplicates(survey)
        seconds = time.perf_counter() - began
        first = first or seconds
        groups = [{copy.record for copy in group} for group in survey.duplicates]
        found = sum({min(own), min(own) + count - COPIES} <= own for own in groups)
        size = len(render(survey, data.open_dataset()).encode()) / 1e6
        print(
            f"  {count:>9,} records: {seconds:.1f} s ({seconds / first:.1f}x), {found:,} found; "
            f"the report has {size:.1f} MB",
            flush=True,
        )
