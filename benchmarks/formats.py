"""Sources where decoding is nearly all of the work: PNG, and photos of 4,000 px."""

from pathlib import Path

from PIL import Image

from benchmarks import peers
from benchmarks.images import ours
from benchmarks.measure import OURS, by_default, compare, with_workers


def run(photos: list[Path], folder: Path) -> None:
    for title, suffix, side, count in (
        ("1024 px PNG", "png", 1024, 96),
        ("4,000 px JPEG", "jpg", 4000, 32),
    ):
        paths = [folder / f"{n}.{suffix}" for n in range(min(8, len(photos)))]
        for path, photo in zip(paths, photos, strict=False):
            image = Image.open(photo).convert("RGB")
            size = tuple(length * side // max(image.size) for length in image.size)
            image.resize(size).save(path, quality=92)  # type: ignore[arg-type]
        data, samples = ours(paths, count, folder, buckets="mar_512")
        contenders = {
            OURS: by_default(data),
            "the plain recipe": with_workers(peers.plain(samples)),
        }
        compare(f"{title} to mar_512: images", contenders)
