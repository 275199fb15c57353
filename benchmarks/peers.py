"""The other loaders. All get the same files, in the same buckets and batches as ours."""

import io
import math
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import transforms

from datamodules.imaging.decode import decode
from datamodules.imaging.geometry import View, cover
from datamodules.io.limits import Limits

BATCH = 8
Size = tuple[int, int]
Samples = list[tuple[Path, Size]]


def plain_recipe(image: Image.Image, size: Size) -> torch.Tensor:
    """What LongCat-Image does to each image."""
    image = image.convert("RGB")
    if image.height / image.width >= size[0] / size[1]:
        resized = (math.ceil(image.height * (size[1] / image.width)), size[1])
    else:
        resized = (size[0], math.ceil(image.width * (size[0] / image.height)))
    resize = transforms.Resize(resized, transforms.InterpolationMode.BICUBIC)
    steps = [
        resize,
        transforms.CenterCrop(size),
        transforms.ToTensor(),
        transforms.Normalize([0.5], [0.5]),
    ]
    return transforms.Compose(steps)(image)


class Mapped(Dataset):
    def __init__(self, function: Callable[[Any], Any], items: Any) -> None:
        self.function, self.items = function, items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.function(self.items[index])


def loader(dataset: Any, workers: int, batch_size: int = BATCH, **options: Any) -> DataLoader:
    return DataLoader(
        dataset, batch_size, num_workers=workers, persistent_workers=workers > 0, **options
    )


def plain(samples: Samples) -> Callable[[int], DataLoader]:
    def load(sample: tuple[Path, Size]) -> dict[str, Any]:
        return {"images": plain_recipe(Image.open(sample[0]), sample[1]), "prompts": "a photo"}

    return lambda workers: loader(Mapped(load, samples), workers)


def hugging_face(samples: Samples, folder: Path) -> Callable[[int], DataLoader]:
    import datasets

    def transform(rows: dict[str, list[Any]]) -> dict[str, Any]:
        pairs = zip(rows["image"], rows["size"], strict=True)
        return {"images": [plain_recipe(*pair) for pair in pairs], "prompts": rows["text"]}

    datasets.disable_progress_bars()
    rows = [{"image": path.read_bytes(), "size": size, "text": "a photo"} for path, size in samples]
    datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()).save_to_disk(folder)
    dataset = datasets.load_from_disk(str(folder)).with_transform(transform)
    return lambda workers: loader(dataset, workers)


def webdataset(samples: Samples, folder: Path) -> Callable[[int], DataLoader]:
    write_shards(samples, folder, BATCH)
    return read_shards(sorted(map(str, folder.iterdir())))


def write_shards(samples: Samples, folder: Path, in_each: int) -> None:
    import webdataset as wds

    folder.mkdir()
    with wds.ShardWriter(str(folder / "%03d.tar"), maxcount=in_each, verbose=0) as writer:
        for n, (path, size) in enumerate(samples):
            writer.write(
                {"__key__": str(n), "jpg": path.read_bytes(), "json": size, "txt": "a photo"}
            )


def read_shards(shards: list[str]) -> Callable[[int], DataLoader]:
    import webdataset as wds

    def transform(sample: dict[str, Any]) -> dict[str, Any]:
        return {"images": plain_recipe(sample["jpg"], sample["json"]), "prompts": sample["txt"]}

    dataset = wds.WebDataset(shards, shardshuffle=False).decode("pil").map(transform)
    return lambda workers: loader(dataset, workers)


def litdata(samples: Samples, folder: Path) -> Callable[[int], DataLoader]:
    write_litdata(litdata_rows(samples), folder)
    return read_litdata(str(folder))


def litdata_rows(samples: Samples) -> Iterator[dict[str, Any]]:
    for path, (h, w) in samples:
        yield {"jpg": path.read_bytes(), "h": h, "w": w, "text": "a photo"}


def read_litdata(place: str, is_plain: bool = False, **options: Any) -> Callable[[int], DataLoader]:
    """Unless it `is_plain`, with our decoder and resize, so that only the loaders differ.

    Its default decodes 256 rows at a time, which for rows this large is several times slower.
    """
    import litdata as ld

    def transform(sample: dict[str, Any]) -> dict[str, Any]:
        size = (sample["h"], sample["w"])
        if is_plain:
            images = plain_recipe(Image.open(io.BytesIO(sample["jpg"])), size)
            return {"images": images, "prompts": sample["text"]}
        pixels, _ = cover(decode(sample["jpg"], Limits()), size, View())
        return {"images": torch.from_numpy(pixels), "prompts": sample["text"]}

    def collate(rows: list[dict[str, Any]]) -> list[Any]:  # a worker may start within a batch
        return [default_collate(list(run)) for _, run in groupby(rows, lambda r: r["images"].shape)]

    dataset = ld.StreamingDataset(place, transform=transform, batch_decode=0, **options)
    return lambda n: ld.StreamingDataLoader(
        dataset, batch_size=BATCH, num_workers=n, persistent_workers=n > 0, collate_fn=collate
    )


def write_litdata(rows: Any, folder: Path, in_each: int | None = None) -> None:
    """The writer that `litdata.optimize` runs, by default at its advised chunk size."""
    from litdata.streaming import Cache

    folder.mkdir()
    cache = Cache(str(folder), chunk_size=in_each, chunk_bytes=None if in_each else "64MB")
    for n, row in enumerate(rows):
        cache[n] = row
    cache.done()
    cache.merge()
