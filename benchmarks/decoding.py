"""How near the loader comes to the pace of its decoder, and what `decode="scaled"` gains."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import simplejpeg
import torch

from benchmarks import peers
from benchmarks.images import ours, psnrs, resized_copies
from benchmarks.measure import OURS, Contender, by_default, compare, with_workers
from datamodules.imaging.geometry import View, cover
from datamodules.runtime.cores import core_count


def bare(samples: peers.Samples, resize: bool) -> Contender:
    """A limit: bytes that are in memory already go to pixels on all cores, and into no batch."""
    contents = [(path.read_bytes(), size) for path, size in samples]
    threads = ThreadPoolExecutor(core_count())

    def one(content: tuple[bytes, peers.Size]) -> int:
        pixels = simplejpeg.decode_jpeg(content[0])
        if resize:
            cover(pixels, content[1], View())
        return 1

    return {"all cores": lambda: lambda: sum(threads.map(one, contents))}


def run(photos: list[Path], folder: Path) -> None:
    torch.set_num_threads(1)
    full, samples = ours(photos, 1504, folder, buckets="mar_256")
    scaled, _ = ours(photos, 1504, folder, buckets="mar_256", decode="scaled")
    contenders = {
        "decoding alone": bare(samples, resize=False),
        "decoding and resizing alone": bare(samples, resize=True),
        OURS: by_default(full),
        '  with decode="scaled"': by_default(scaled),
    }
    title = f"1024 px JPEG to mar_256: images (scaled: {psnrs(scaled, samples)})"
    compare(title, contenders, seconds=70, first_is_baseline=True)

    large = resized_copies(photos[:16], 4000, folder)
    full, samples = ours(large, 64, folder, buckets="mar_512")
    scaled, _ = ours(large, 64, folder, buckets="mar_512", decode="scaled")
    contenders = {
        OURS: by_default(full),
        '  with decode="scaled"': by_default(scaled),
        "the plain recipe": with_workers(peers.plain(samples[:32])),
    }
    title = f"4,000 px JPEG to mar_512: images (scaled: {psnrs(scaled, samples[:16])})"
    compare(title, contenders, first_is_baseline=True)

    data, samples = ours(
        resized_copies(photos[:8], 1024, folder, "png"), 96, folder, buckets="mar_512"
    )
    contenders = {OURS: by_default(data), "the plain recipe": with_workers(peers.plain(samples))}
    compare("1024 px PNG to mar_512: images", contenders)
