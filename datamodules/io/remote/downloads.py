"""Whole remote files in the cache. A download that is stopped goes on where it was."""

import shutil
from pathlib import Path

from tqdm import tqdm

from datamodules.io.cache.entries import cached, entry_of
from datamodules.io.failures import Changed
from datamodules.io.remote.client import Client
from datamodules.io.urls import Url
from datamodules.io.versions import Version

_PURPOSE, _FILE = "download", "file"
_PIECE_BYTES = 1 << 25


def download(client: Client, url: Url, version: Version) -> Path:
    def build(entry: Path) -> None:
        (begun := _begun(url, version)).mkdir(exist_ok=True)
        bar = tqdm(
            desc=url.path[-40:], total=version.size, unit="B", unit_scale=True, delay=2, leave=False
        )
        with bar, (begun / _FILE).open("ab", buffering=0) as file:
            bar.update(file.tell())
            if version.size < 0 or (version.size <= _PIECE_BYTES and not file.tell()):
                file.truncate(0)
                file.write(client.get(url).content)
            while file.tell() < version.size:
                piece = client.get(url, file.tell(), min(_PIECE_BYTES, version.size - file.tell()))
                if piece.version != version or not piece.content:
                    raise Changed.at(url.text)
                bar.update(file.write(piece.content))
        (begun / _FILE).rename(entry / _FILE)
        begun.rmdir()

    return cached(_PURPOSE, url.text, repr(version), None, build) / _FILE


def discard(url: Url, version: Version) -> None:
    shutil.rmtree(_entry(url, version), ignore_errors=True)


def _entry(url: Url, version: Version) -> Path:
    return entry_of(_PURPOSE, url.text, repr(version), None)


def _begun(url: Url, version: Version) -> Path:
    return _entry(url, version).with_suffix(".begun")
