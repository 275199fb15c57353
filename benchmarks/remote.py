"""Photos from an S3 server on loopback, with 100 ms added to each request."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import torch
from litdata.streaming.downloader import _OBSTORE_CLIENT_OPTIONS

from benchmarks import peers
from benchmarks.images import ours
from benchmarks.measure import OURS, Contender, Work, by_default, compare, one_pass, with_workers
from datamodules import ImageTextDataModule

IMAGES, IN_A_SHARD, DELAY, ROUNDS = 1536, 192, 0.1, 4
KEY, SECRET, REGION = "made-up-key", "made-up-secret", "us-east-1"


def run(photos: list[Path], folder: Path) -> None:
    torch.set_num_threads(1)
    _, samples = ours(photos, IMAGES, folder, buckets="mar_512")
    peers.write_shards(samples, folder / "shards", IN_A_SHARD)
    peers.write_litdata(peers.litdata_rows(samples), folder / "lit", IN_A_SHARD)
    command = [sys.executable, "-m", "benchmarks.s3_server", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            measure(f"http://127.0.0.1:{int(server.stdout.readline())}", samples, folder)
        finally:
            server.kill()


def measure(url: str, samples: peers.Samples, folder: Path) -> None:
    os.environ.update(
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION=REGION,
        AWS_ENDPOINT_URL=url,
        AWS_EC2_METADATA_DISABLED="true",
    )
    # litdata's fastest downloader has no option for this.
    _OBSTORE_CLIENT_OPTIONS["allow_http"] = True

    def set_delay(seconds: float) -> list[int]:
        return json.load(urlopen(f"{url}/delay/{seconds}"))

    def with_delay(seconds: float, work: Work) -> int:
        set_delay(seconds)
        return work()

    def delayed(contender: Contender, seconds: float = DELAY) -> Contender:
        def set_up(make: Callable[[], Work]) -> Work:
            return partial(with_delay, seconds, make())

        return {label: partial(set_up, make) for label, make in contender.items()}

    def module(start: str) -> Any:
        storage = {
            "endpoint_url": url,
            "key": KEY,
            "secret": SECRET,
            "client_kwargs": {"region_name": REGION},
        }
        options = {"buckets": "mar_512", "batch_size": peers.BATCH, "storage_options": storage}
        return ImageTextDataModule(
            f"{start}/shards/{{000..{IMAGES // IN_A_SHARD - 1:03}}}.tar", **options
        )

    s3, http = by_default(module("s3://data")), by_default(module(f"{url}/data"))
    shards = [f"{url}/data/shards/{own.name}" for own in sorted((folder / "shards").iterdir())]

    def litdata(is_plain: bool) -> Contender:
        """Each epoch starts with an empty cache, as for a set that is larger than the disk."""
        options = {"is_plain": is_plain, "storage_options": {"endpoint_url": url}}

        def set_up(workers: int) -> Work:
            caches = (tempfile.mkdtemp(dir=folder) for _ in range(ROUNDS))
            opened = [peers.read_litdata("s3://data/lit", cache_dir=c, **options) for c in caches]
            return lambda: one_pass(opened.pop()(workers))()

        # Counts that divide the chunks, since two workers that share a download can fail.
        return {f"{n} workers": partial(set_up, n) for n in (2, 4)}

    contenders = {
        f"{OURS}, s3://": delayed(s3),
        "  with no delay": delayed(s3, 0),
        "  http://": delayed(http),
        "  from the disk": by_default(module(str(folder))),
        "webdataset": delayed(with_workers(peers.read_shards(shards))),
        "litdata": delayed(litdata(is_plain=True)),
        "litdata, our decoder": delayed(litdata(is_plain=False)),
    }
    compare(f"JPEG in shards to mar_512, {DELAY:g} s a request: images", contenders)

    work = s3["defaults"]()
    set_delay(0)
    work()
    requests, sent = set_delay(0)
    used = sum(path.stat().st_size for path, _ in samples)
    print(f"  An epoch of {IMAGES:,} images: {requests:,} requests, {sent / used:.3f}x their bytes")
