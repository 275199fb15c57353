"""Opens a store: its indexes, and its shards, which are mapped as they are needed."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from datamodules.errors import DataError
from datamodules.io.cache.arrays import MANY_RECORDS, KeptTable, kept, shared
from datamodules.io.failures import MissingFile
from datamodules.io.storage import DataPath, list_folders_of
from datamodules.plan.buckets import Buckets
from datamodules.plan.forms import LIKE_TARGET, Forms
from datamodules.sources.account import Account
from datamodules.sources.fields import (
    GEOMETRY,
    IMAGE_ARRAYS,
    PIXELS,
    TEXT_ARRAYS,
    TEXT_MASK,
    ArrayField,
    Fields,
    ImageField,
    Text,
    reference_name,
)
from datamodules.sources.source import Source
from datamodules.sources.tables.records import CELLS, WEIGHTS
from datamodules.store.earlier import keys_of_earlier_store
from datamodules.store.info import INFO, StoreInfo
from datamodules.store.remote import remote_tensors
from datamodules.store.shards import BFLOAT16, KEYS, RAGGED, STARTS, RaggedRows, rows_in, tensors_in

_MAPPED_AT_ONCE = 30_000  # Linux allows a process 65,530 mappings
_LOCKS: dict[tuple[int, int], Lock] = {}


class DamagedStore(DataError):
    @classmethod
    def at(cls, path: DataPath) -> "DamagedStore":
        return cls(
            f"{path} is missing, cut or altered: it does not match its checksum. Copy the store "
            "again, or run the same `t2i pack` command, which redoes only what is damaged."
        )


class Store:
    def __init__(self, root: DataPath) -> None:
        self.root, self.info = root, StoreInfo.read(root)
        if root.lists_versions:  # or each would be a request, so it is left till its use
            list_folders_of(root / name for name in self.info.bytes)
            for name, size in self.info.bytes.items():
                self._check_size(root / name, size)
        table = cache(partial(self.table, self.info.prompts))
        state = self.state_of(self.info.prompts)
        self._prompts = KeptTable("prompts", state, lambda: table().select(["prompt"]))
        self._text_places = kept("places", state, None, lambda: _stacked(table(), "shard", "row"))
        self._keep_shards()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_shard"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._keep_shards()

    @cached_property
    def buckets(self) -> Buckets | None:
        return _buckets_of(self.info.preprocessing["buckets"])

    def item(self, shard: int, row: int) -> dict[str, np.ndarray]:
        """Views of one image's arrays, or one text's."""
        return {name: array[row] for name, array in self._shard(shard).items()}

    def items(self, places: np.ndarray) -> dict[str, list[np.ndarray]]:
        """The same for many (shard, row), whose arrays have the same names."""
        found = [(self._shard(shard), row) for shard, row in places.tolist()]
        return {name: [arrays[name][row] for arrays, row in found] for name in found[0][0]}

    def texts(self, prompts: np.ndarray) -> tuple[list[str | None], dict[str, list[np.ndarray]]]:
        column = self._prompts.columns["prompt"]
        words = [column[own].as_py() for own in prompts.tolist()]
        return words, self.items(self._text_places[prompts])

    def text(self, prompt: int) -> Text:
        """By its row in the store's prompts."""
        arrays = self.item(*self._text_places[prompt].tolist())
        return Text(self._prompts.columns["prompt"][prompt].as_py(), arrays)

    def text_key(self, prompt: int) -> str:
        shard, row = self._text_places[prompt].tolist()
        return self._map(shard)[KEYS][row].tobytes().hex()

    def state_of(self, index: str) -> str | None:
        """An index is named by its content. In a large store, it is unpacked into the cache."""
        records = sum(split["records"] for split in self.info.splits.values())
        return index if records >= MANY_RECORDS else None

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        path = self.root / name
        content = path.expecting(path.map)
        if hashlib.sha256(content).hexdigest() != path.stem:
            raise DamagedStore.at(path)
        with pq.ParquetFile(content) as file:
            return file.read(columns, use_threads=False)

    def _keep_shards(self) -> None:
        mapped = lru_cache(_MAPPED_AT_ONCE)(lambda shard: rows_in(self._map(shard)))

        def one_at_a_time(shard: int) -> dict[str, np.ndarray | RaggedRows]:
            """Many threads want a remote shard's header at once, and one request will do."""
            with _LOCKS.setdefault((os.getpid(), shard % 256), Lock()):
                return mapped(shard)

        self._shard = one_at_a_time if self.root.threads else mapped

    def _map(self, shard: int) -> dict[str, np.ndarray]:
        path = self.root / self.info.shards[shard]
        try:
            if path.is_read_by_range:
                tensors = remote_tensors(path, self.info.bytes[self.info.shards[shard]])
            else:
                tensors = tensors_in(path.expecting(path.map))
        except MissingFile:
            raise DamagedStore.at(path) from None
        except DataError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedStore.at(path) from error
        usual = (array.name for array in (*IMAGE_ARRAYS, *TEXT_ARRAYS))
        if tensors.keys() - {KEYS, STARTS, *usual, *self.info.arrays}:
            raise DamagedStore.at(path)
        return tensors

    def _check_size(self, path: DataPath, size: int) -> None:
        if (version := path.version()) is None:  # the whole store may be away
            self.root.expecting(partial((self.root / INFO).read, 0, 1))
            version = path.version()
        if version is None or version.size != size:
            raise DamagedStore.at(path)


class StoredSplit(Source):
    """A split's records, at the positions that they had in the source.

    Draws are keyed by position, so they come out as they do from the live source.
    """

    layout = "packed store"

    def __init__(self, store: Store, split: str, keep_dtype: bool = False) -> None:
        self._keep_dtype = keep_dtype
        self.store, self.name = store, f"{store.root} ({split})"
        self.is_remote, self.has_weights = store.root.threads > 0, store.info.has_weights
        entry = store.info.splits[split]
        self.digest, self.fixed_caption = entry["digest"], entry["fixed_caption"]
        self._file, self._length = entry["index"], entry["records"]
        self.state, info = store.state_of(self._file), store.info
        self._keep_arrays()
        own = [*(CELLS + key for key in info.columns), *[WEIGHTS] * info.has_weights]
        cells = partial(store.table, self._file, own)
        self._cells = KeptTable("cells", self.state, cells) if own else None
        self.fields = self._declared_fields()

    def __len__(self) -> int:
        return self._length

    @property
    def account(self) -> Account:
        return Account()

    def caption_counts(self, indices: np.ndarray) -> np.ndarray:
        counts = self.prompt_starts[indices + 1] - self.prompt_starts[indices]
        return (
            counts // self.places.shape[2] - 1 if self.store.info.text_sees_references else counts
        )

    def prompts_of(
        self, indices: np.ndarray, numbers: np.ndarray, flips: Sequence[bool]
    ) -> np.ndarray:
        """The rows of the store's prompts that hold these captions."""
        if self.store.info.text_sees_references and any(flips):
            numbers = numbers + np.array(flips) * (self.caption_counts(indices) + 1)
        return self.prompt_ids[self.prompt_starts[indices] + numbers]

    @cached_property
    def forms(self) -> Forms | None:
        info, count = self.store.info, len(self.fields.reference_slots)
        if not count or self.store.buckets is None:
            return None
        by_record = np.full((len(self.records), count), LIKE_TARGET, np.int16)
        if info.references:
            by_record = pc.list_flatten(self.store.table(self._file, ["form"])["form"]).to_numpy()
        forms = Forms.of(
            _buckets_of(info.reference_buckets) or self.store.buckets,
            by_record.reshape(-1, info.references or 1)[:, :count],
        )
        return replace(forms, form_of=shared(self._spread(forms.form_of)))

    def label(self, index: int) -> int:
        return int(self.labels[index])

    def _keys(self) -> list[np.ndarray]:
        return [self._stored_keys("key")]

    def group_keys(self) -> np.ndarray:
        return kept("group keys", self.state, len(self), partial(self._stored_keys, "group_key"))

    def _stored_keys(self, column: str) -> np.ndarray:
        if self.store.info.version >= 3:
            return self._spread(self.store.table(self._file, [column])[column].to_numpy())
        return keys_of_earlier_store(self.files(), self.fields, self.records, self.groups(), column)

    def usable(self) -> np.ndarray:
        return self._spread(np.ones(len(self.records), bool))

    def describe(self, index: int, slot: int = 0) -> str:
        return self.files()[slot][index].as_py()

    def files(self) -> list[pa.ChunkedArray]:
        return list(self._files.columns.values())

    def groups(self) -> np.ndarray:
        stored = self.store.table(self._file, ["group"])["group"].to_numpy()
        groups = np.full(len(self), stored[0])
        groups[self.records] = stored
        return groups

    def sizes(self) -> np.ndarray | None:
        return self._sizes if self._sizes.any() else None

    def columns(self, index: int) -> dict[str, Any]:
        values = {field.key: self._cell(CELLS + field.key, index) for field in self.fields.columns}
        for field in self.fields.columns:
            if field.kind == "json":
                values[field.key] = json.loads(values[field.key])
            elif field.shape:
                values[field.key] = np.array(values[field.key], field.dtype).reshape(field.shape)
        return values

    def caption_weights(self, index: int) -> list[float] | None:
        return self._cell(WEIGHTS, index) if self.store.info.has_weights else None

    @property
    def can_be_cropped(self) -> bool:
        """Not if an image has an array that is no grid, such as an encoder's tokens."""
        info, arrays = (
            self.store.info,
            (array for image in self.fields.images for array in image.arrays),
        )
        return not (info.text_sees_references or info.reference_buckets) and all(
            array.is_grid or array in GEOMETRY for array in arrays
        )

    @cached_property
    def crop_step(self) -> int:
        """What a crop's offsets must be multiples of, for all of a record's grids to agree."""
        assert self.store.buckets is not None
        first = self.records[0]
        _, width = self.store.buckets.sizes[self.bucket_of[first]]
        strides = (
            width // self.store.item(*self.places[first, slot, 0])[array.name].shape[-1]
            for slot, image in enumerate(self.fields.images)
            for array in image.arrays
            if array.is_grid and not image.is_reference
        )
        return math.lcm(*strides)

    def _cell(self, name: str, index: int) -> Any:
        assert self._cells is not None
        return self._cells.columns[name][int(self.records.searchsorted(np.int32(index)))].as_py()

    def content_hashes(self) -> dict[int, str]:
        hashes = self.store.table(self._file, ["hash"])["hash"].to_pylist()
        return dict(zip(self.records.tolist(), hashes, strict=True))

    def _declared_fields(self) -> Fields:
        """All records have what the first one has, but for references."""
        first, images, count = self.records[0], [], self.store.info.references
        references = list(map(reference_name, range(1 if count is None else count)))
        for slot, suffix in enumerate(self.store.info.roles):
            is_reference = suffix[1:] in references
            having = (
                self.records[self.places[self.records, slot, 0, 0] >= 0]
                if is_reference
                else [first]
            )
            stored = self.store.item(*self.places[having[0], slot, 0]) if len(having) else {}
            arrays = tuple(self._declared(name, stored[name]) for name in _in_order(stored))
            is_mask = PIXELS.name in stored and len(stored[PIXELS.name]) == 1
            images.append(
                ImageField(suffix.removeprefix("_"), arrays, is_mask, is_reference=is_reference)
            )
        text = self.store.text(self.prompt_ids[0])
        return Fields(
            tuple(images),
            tuple(self._declared_text(name, text.arrays) for name in _in_order(text.arrays)),
            has_prompts=text.prompt is not None,
            has_labels=bool(self.labels[first] >= 0),
            columns=self.store.info.column_fields,
        )

    def _declared(self, name: str, array: np.ndarray) -> ArrayField:
        """An array of a user's encoder is a grid if it is the image's size over its stride."""
        if known := [own for own in IMAGE_ARRAYS if own.name == name]:
            is_float = known[0].dtype == "float32"
            return known[0]._replace(dtype=self._batch_type(array)) if is_float else known[0]
        stride = self.store.info.encoders.get("image_encoder", {}).get("downsample", 1)
        sets = (self.store.buckets, _buckets_of(self.store.info.reference_buckets))
        sizes = [size for buckets in sets if buckets for size in buckets.sizes]
        is_grid = array.ndim > 1 and tuple(side * stride for side in array.shape[-2:]) in sizes
        return ArrayField(name, self._batch_type(array), is_grid)

    def _declared_text(self, name: str, arrays: Mapping[str, np.ndarray]) -> ArrayField:
        field = ArrayField(name, self._batch_type(arrays[name]))
        if name in RAGGED and TEXT_MASK.name in arrays:
            return field._replace(is_ragged=True, length=self.store.info.text_length)
        return field

    def _batch_type(self, array: np.ndarray) -> str:
        if array.dtype.kind != "f" and array.dtype != BFLOAT16:
            return "int64"
        if not self._keep_dtype:
            return "float32"
        return "bfloat16" if array.dtype == BFLOAT16 else array.dtype.name

    def _keep_arrays(self) -> None:
        numbers = ["index", "bucket", "label", "height", "width", "shards", "rows", "prompts"]
        index = cache(partial(self.store.table, self._file, numbers))

        def keep(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
            return kept(f"stored {name}", self.state, len(self), compute)

        def column(name: str) -> np.ndarray:
            return index()[name].to_numpy()

        def places() -> np.ndarray:
            flat = np.stack([pc.list_flatten(index()[c]).to_numpy() for c in ("shards", "rows")], 1)
            return self._spread(flat.reshape(len(index()), len(self.store.info.roles), -1, 2))

        def prompt_starts() -> np.ndarray:
            counts = self._spread(pc.list_value_length(index()["prompts"]).to_numpy())
            return np.concatenate([[0], np.cumsum(counts)])

        self.records = keep("records", lambda: column("index"))
        self.bucket_of = keep("buckets", lambda: self._spread(column("bucket")))
        self.labels = keep("labels", lambda: self._spread(column("label")))
        self._sizes = keep("sizes", lambda: self._spread(_stacked(index(), "height", "width")))
        self.places = keep("places", places)  # [record, slot, flipped] gives (shard, row)
        self.prompt_ids = keep("prompts", lambda: pc.list_flatten(index()["prompts"]).to_numpy())
        self.prompt_starts = keep("prompt starts", prompt_starts)

    @cached_property
    def _files(self) -> KeptTable:
        def by_position() -> pa.Table:
            files = self.store.table(self._file, ["files"])["files"]
            files = files.take(self._spread(np.arange(len(self.records))))
            slots = range(len(self.store.info.roles))
            return pa.table({str(slot): pc.list_element(files, slot) for slot in slots})

        return KeptTable("files", self.state, by_position)

    def _spread(self, values: np.ndarray) -> np.ndarray:
        """From a value for each stored record to one for each position."""
        spread = np.zeros((len(self), *values.shape[1:]), values.dtype)
        spread[self.records] = values
        return spread


def _buckets_of(sets: Any) -> Buckets | None:
    return Buckets(tuple(tuple(map(tuple, sizes)) for sizes in sets)) if sets else None


def _stacked(table: pa.Table, *columns: str) -> np.ndarray:
    return np.stack([table[name].to_numpy() for name in columns], axis=1)


def _in_order(names: Iterable[str]) -> list[str]:
    """The usual ones first."""
    usual = [array.name for array in (*IMAGE_ARRAYS, *TEXT_ARRAYS)]
    return [name for name in usual if name in names] + sorted(set(names) - set(usual))
