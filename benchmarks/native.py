"""The loaders that are written in C++ or Rust, on the CPU. Each gives batches of uint8 tensors."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.measure import Contender, Work
from benchmarks.peers import BATCH, Samples, Size
from datamodules.imaging.geometry import covering_size
from datamodules.runtime.cores import core_count


def with_threads(set_up) -> Contender:
    return {f"{n} threads": partial(set_up, n) for n in (core_count(), 2 * core_count())}


def spdl(samples: Samples) -> Contender:
    """A pipeline of threads, in which FFmpeg decodes, and its bicubic filter scales and crops."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    def decode(sample: tuple[Path, Size]) -> object:
        path, (height, width) = sample
        steps = spdl.io.get_video_filter_desc(
            scale_width=width, scale_height=height, scale_mode="crop"
        )
        return spdl.io.decode_packets(spdl.io.demux_image(str(path)), filter_desc=steps)

    def collate(frames: list[object]) -> torch.Tensor:
        return spdl.io.to_torch(spdl.io.convert_frames(frames))

    def one_pass(threads: int) -> int:
        builder = PipelineBuilder().add_source(samples)
        builder = builder.pipe(decode, concurrency=threads, output_order="input").aggregate(BATCH)
        pipeline = builder.pipe(collate).add_sink(4).build(num_threads=threads)
        with pipeline.auto_stop():
            return sum(map(len, pipeline))

    try:
        decode(samples[0])
    except RuntimeError as error:
        raise ModuleNotFoundError(name="FFmpeg") from error
    return with_threads(lambda threads: partial(one_pass, threads))


def dali(samples: Samples) -> Contender:
    """Its file reader and CPU decoder, then its antialiased cubic resize and crop in one."""
    from nvidia.dali import fn, pipeline_def, types

    own = {path: Image.open(path).size[::-1] for path in {path for path, _ in samples}}
    sizes = np.float32([(*covering_size(own[path], size), *size) for path, size in samples])
    batches = sizes.reshape(-1, BATCH, 4).transpose(0, 2, 1).copy()

    @pipeline_def(batch_size=BATCH, device_id=None)
    def recipe() -> object:
        contents, _ = fn.readers.file(files=[str(path) for path, _ in samples])
        height, width, crop_height, crop_width = fn.external_source(
            [list(batch) for batch in batches], num_outputs=4, cycle=True
        )
        return fn.resize_crop_mirror(
            fn.decoders.image(contents, device="cpu"),
            resize_y=height,
            resize_x=width,
            crop_h=crop_height,
            crop_w=crop_width,
            interp_type=types.INTERP_CUBIC,
        )

    def set_up(threads: int) -> Work:
        (pipeline := recipe(num_threads=threads)).build()
        return lambda: sum(len(torch.from_numpy(pipeline.run()[0].as_array())) for _ in batches)

    return with_threads(set_up)


def datago(samples: Samples, folder: Path, side: int) -> Contender:
    """It has buckets of its own, of the same area, and resizes with Lanczos."""
    from datago import DatagoClient

    folder.mkdir()
    for number, (path, _) in enumerate(samples):
        shutil.copy(path, folder / f"{number}.jpg")
    buckets = {"default_image_size": side, "downsampling_ratio": 16}
    buckets |= {"min_aspect_ratio": 0.5, "max_aspect_ratio": 2.0}
    config = {
        "source_type": "file",
        "source_config": {"root_path": str(folder), "random_sampling": True},
        "image_config": {"crop_and_resize": True, "image_to_rgb8": True, **buckets},
        "limit": len(samples),
        "samples_buffer_size": 32,
    }

    def batches() -> Iterator[torch.Tensor]:
        client, waiting = DatagoClient(json.dumps(config)), defaultdict(list)
        client.start()
        while sample := client.get_sample():
            pixels = sample.image.to_numpy_array()
            waiting[pixels.shape].append(pixels)
            if len(waiting[pixels.shape]) == BATCH:
                yield torch.from_numpy(np.stack(waiting.pop(pixels.shape)))
        yield from (torch.from_numpy(np.stack(rest)) for rest in waiting.values())
        client.stop()

    return {"defaults": lambda: lambda: sum(map(len, batches()))}
