"""CrossFlow's JourneyDB feature set: a manifest, `imgs/` and `features/`."""

import os
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.io.cache.indexes import cached_index, state_of
from datamodules.io.files.npy import read_npy
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath
from datamodules.io.witnesses import Witnesses, sampled
from datamodules.sources.account import EXAMPLES, Account
from datamodules.sources.features.base import FeatureSource, as_moments, as_text, pick
from datamodules.sources.fields import Text
from datamodules.sources.images import ImageSource
from datamodules.sources.index.building import index_file
from datamodules.sources.index.locating import locate_images
from datamodules.sources.reading import ReadOptions

# Where an image's features are: nowhere, under its own sub-folder, or directly in the folder.
_ABSENT, _NESTED, _FLAT = range(3)
_EXTENSION, _FOLDER = r"(\.[^./]*)?$", r"^.*/"


class JDBSource(FeatureSource):
    layout = "JourneyDB features (CrossFlow)"

    def __init__(
        self, root: DataPath, resolution: int, text_encoder: str, load_images: bool, limits: Limits
    ) -> None:
        manifest = root / "img_text_pair.jsonl"
        folders = [root / name for name in ("features", "feature") if (root / name).is_folder()]
        if not manifest.is_file() or not folders:
            raise DataError(f"{root} must hold img_text_pair.jsonl and features/. Check the path.")
        self.name, self.limits, self._folder = str(root), limits, folders[0]
        self.is_remote = root.threads > 0
        self.resolution, self.text_encoder = resolution, text_encoder
        options = ReadOptions(columns={"ref_img_path": ""}, limits=limits, storage=root.storage)
        indexed = index_file(manifest, options)
        indexed.root = root / "imgs"
        if load_images:
            if not (root / "imgs").is_folder():
                raise DataError(f"{root} has no imgs/. Add it, or pass load_images=False.")
            locate_images(indexed, root / "imgs")
        self._manifest = ImageSource([indexed])
        self.images = self._manifest if load_images else None
        self.digest, self.state = self._manifest.digest, self._manifest.state

        paths = indexed.images("path")
        watched = [self._folder, *(self._folder / own for own in indexed.files_or_folders())]
        # A remote folder has no version, but its listing is cheap.
        state = "\n".join(self._folder.walk()) if self.is_remote else state_of(watched)
        entry = cached_index(
            "features",
            self._folder,
            self.digest + state,
            None,
            lambda folder: np.save(folder / "places.npy", self._locate(paths)),
        )
        self._places = np.load(entry / "places.npy")
        if not self._places.any():
            raise DataError(
                f"{self._folder} has features for no image in {manifest}. The first should be "
                f"{self._feature_file(0)}. Check the paths."
            )
        usable = np.flatnonzero(self._places)
        self.witnesses = Witnesses(map(self._feature_file, usable[sampled(len(usable))].tolist()))
        self._declare_fields()

    def __len__(self) -> int:
        return len(self._manifest)

    @property
    def account(self) -> Account:
        account, lacking = Account(), np.flatnonzero(~self.usable()).tolist()
        examples = (self._feature_file(index).name for index in lacking[:EXAMPLES])
        account.leave_out("without features", *examples, count=len(lacking))
        return account

    def usable(self) -> np.ndarray:
        return self._places != _ABSENT  # the extraction script skips images that it cannot read

    def describe(self, index: int, slot: int = 0) -> str:
        return self._manifest.describe(index)

    def files(self) -> list[pa.ChunkedArray]:
        return self._manifest.files()

    def groups(self) -> np.ndarray:
        return self._manifest.groups()

    def target_files(self) -> np.ndarray:
        return self._manifest.target_files()

    def caption_counts(self, indices: np.ndarray) -> np.ndarray:
        return np.ones(len(indices), int)

    def _keys(self) -> list[np.ndarray]:
        return [self._manifest.keys()]

    def open(self, index: int) -> "_File":
        return _File(self, self._feature_file(index), self._manifest.captions(index)[0])

    def _feature_file(self, index: int) -> DataPath:
        name = re.sub(_EXTENSION, ".npy", self._manifest.indexes[0].short_name(index), count=1)
        return self._folder / (os.path.basename(name) if self._places[index] == _FLAT else name)

    def _locate(self, images: pa.ChunkedArray) -> np.ndarray:
        present = pa.array(self._folder.walk(), pa.string())
        nested = pc.replace_substring_regex(images, _EXTENSION, ".npy", max_replacements=1)
        flat = pc.replace_substring_regex(nested, _FOLDER, "", max_replacements=1)
        is_nested, is_flat = pc.is_in(nested, present), pc.is_in(flat, present)
        if pc.any(pc.and_(is_nested, pc.not_equal(nested, flat))).as_py():
            # The set keeps sub-folders, so 1.npy is the file of 1.jpg, and not of a/1.jpg.
            is_flat = pc.and_not(is_flat, pc.is_in(flat, nested.combine_chunks()))
        files = pa.table({"file": pc.if_else(is_nested, nested, flat), "image": images})
        users = files.filter(pc.or_(is_nested, is_flat)).group_by("file")
        users = users.aggregate([("image", "min"), ("image", "max")])
        for clash in users.filter(pc.field("image_min") != pc.field("image_max"))[:1].to_pylist():
            raise DataError(
                f"{clash['image_min']} and {clash['image_max']} would both use "
                f"{self._folder / clash['file']}. Keep the images' sub-folders under "
                f"{self._folder.name}/, or give the images different names."
            )
        return np.select([is_nested.to_numpy(), is_flat.to_numpy()], [_NESTED, _FLAT]).astype("i1")


@dataclass
class _File:
    """One file holds all of a record's features."""

    source: JDBSource
    path: DataPath
    prompt: str

    @cached_property
    def _content(self) -> object:
        return read_npy(self.path, self.source.limits, self.source.witnesses)

    def moments(self) -> np.ndarray:
        key = f"image_latent_{self.source.resolution}"
        return as_moments(pick(self._content, key, self.path), self.path)

    def text(self, number: int) -> Text:
        stored = as_text(self._content, self.path, f"_{self.source.text_encoder}")
        return Text(self.prompt, stored.arrays)
