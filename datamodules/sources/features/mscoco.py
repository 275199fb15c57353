"""One split of a MSCOCO feature set, in U-ViT's or CrossFlow's flavour."""

import hashlib
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError
from datamodules.io.files.npy import read_npy
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath
from datamodules.io.witnesses import Witnesses, sampled
from datamodules.sources.account import EXAMPLES, Account
from datamodules.sources.discovery.file_kinds import is_harmless
from datamodules.sources.features.base import FeatureSource, as_moments, as_text
from datamodules.sources.fields import Text
from datamodules.sources.keys import hashes_of

_NAME = re.compile(r"(0|[1-9][0-9]{0,17})(?:_(0|[1-9][0-9]{0,8}))?\.npy")


class MSCOCOSource(FeatureSource):
    """Image i is `i.npy`, and its caption k is `i_k.npy`. Both may have gaps."""

    def __init__(self, folder: DataPath, limits: Limits) -> None:
        self.folder, self.name, self.limits = folder, str(folder), limits
        self.is_remote = folder.threads > 0
        names = folder.listing().files
        matches = filter(None, map(_NAME.fullmatch, names))
        files = np.array(sorted((int(m[1]), int(m[2] or -1)) for m in matches)).reshape(-1, 2)
        images, captions = files[files[:, 1] < 0, 0], files[files[:, 1] >= 0]
        self._ids = np.intersect1d(images, captions[:, 0])
        if not len(self._ids):
            raise DataError(
                f"{folder} holds no features: it should have 0.npy with 0_0.npy, 0_1.npy and so "
                "on. Check the path."
            )
        self._account = Account()
        for reason, ids in (("without a caption", images), ("without an image", captions[:, 0])):
            lacking = np.setdiff1d(ids, self._ids)
            examples = (f"{number}.npy" for number in lacking[:EXAMPLES])
            self._account.leave_out(reason, *examples, count=len(lacking))
        for name in names:
            if not _NAME.fullmatch(name) and not is_harmless(name):
                self._account.leave_out("files of other names", name)
        captions = captions[np.isin(captions[:, 0], self._ids)]
        self._captions = captions[:, 1]
        self._starts = np.append(np.searchsorted(captions[:, 0], self._ids), len(captions))
        self._witnesses = Witnesses(folder / f"{self._ids[n]}.npy" for n in sampled(len(self)))
        self._declare_fields()
        moments, text = self.example
        self.layout = f"MSCOCO features ({'U-ViT' if text.prompt is None else 'CrossFlow'})"
        known = (captions, moments, text.arrays["text_embeds"])  # reading all would take an epoch
        self.digest = hashlib.sha256(b"".join(array.tobytes() for array in known)).hexdigest()

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def account(self) -> Account:
        return self._account

    def usable(self) -> np.ndarray:
        return np.ones(len(self), bool)

    def describe(self, index: int, slot: int = 0) -> str:
        return str(self.folder / f"{self._ids[index]}.npy")

    def files(self) -> list[pa.ChunkedArray]:
        return [pa.chunked_array([[self.describe(index) for index in range(len(self))]])]

    def groups(self) -> np.ndarray:
        return np.arange(len(self))

    def caption_counts(self, indices: np.ndarray) -> np.ndarray:
        return self._starts[indices + 1] - self._starts[indices]

    def _keys(self) -> list[np.ndarray]:
        return [hashes_of(pa.array([f"{number}.npy" for number in self._ids.tolist()]))]

    def open(self, index: int) -> "_Files":
        captions = self._captions[self._starts[index] : self._starts[index + 1]]
        return _Files(self.folder, int(self._ids[index]), captions, self.limits, self._witnesses)


class _Files(NamedTuple):
    folder: DataPath
    image: int
    captions: np.ndarray  # the numbers in their files' names
    limits: Limits
    witnesses: Witnesses

    def moments(self) -> np.ndarray:
        path = self.folder / f"{self.image}.npy"
        return as_moments(read_npy(path, self.limits, self.witnesses), path)

    def text(self, number: int) -> Text:
        path = self.folder / f"{self.image}_{self.captions[number]}.npy"
        return as_text(read_npy(path, self.limits, self.witnesses), path)
