"""One split of a store, as a source."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.io.cache.arrays import KeptTable, kept, shared
from datamodules.plan.forms import Forms
from datamodules.sources.account import Account
from datamodules.sources.columns import Column
from datamodules.sources.fields import (
    GEOMETRY,
    IMAGE_ARRAYS,
    PIXELS,
    TEXT_ARRAYS,
    TEXT_MASK,
    ArrayField,
    Fields,
    ImageField,
    reference_name,
)
from datamodules.sources.tables.names import listed
from datamodules.sources.tables.records import CELLS, WEIGHTS
from datamodules.sources.wanted import SOURCE_KEY
from datamodules.sources.with_columns import Captions, SourceWithColumns
from datamodules.store.columns import StoredColumn
from datamodules.store.reader import Store, buckets_of
from datamodules.store.shards import BFLOAT16, RAGGED


class StoredSplit(SourceWithColumns):
    """A split's records, at the positions that they had in the source.

    Draws are keyed by position, so they come out as they do from the live source.
    """

    layout = "packed store"

    def __init__(self, store: Store, split: str, keep_dtype: bool = False) -> None:
        self._keep_dtype = keep_dtype
        self.store, self.name = store, f"{store.name} ({split})"
        self._starts = store.starts_in(split)
        self.is_remote, self.has_weights = store.root.threads > 0, store.info.has_weights
        entry = store.info.splits[split]
        self.digest, self.fixed_caption = entry["digest"], entry["fixed_caption"]
        self._file, self._length = entry["index"], entry["records"]
        self.state, info = store.state_of(self._file), store.info
        self._keep_arrays()
        own = [*(CELLS + key for key in info.columns), *[WEIGHTS] * info.has_weights]
        cells = partial(store.pieces, self._file, own)
        self._cells = KeptTable("cells", self.state, cells) if own else None
        self.fields = self._declared_fields()

    def __len__(self) -> int:
        return self._length

    @property
    def account(self) -> Account:
        return self.selection

    def caption_counts(self, indices: np.ndarray) -> np.ndarray:
        if self.joined_captions:
            return super().caption_counts(indices)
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
        by_record = pc.list_flatten(self._column("form")).to_numpy()
        forms = Forms.of(
            buckets_of(info.reference_buckets) or self.store.buckets,
            by_record.reshape(-1, info.references)[:, :count],
        )
        return replace(forms, form_of=shared(self._spread(forms.form_of)))

    def label(self, index: int) -> int:
        return int(self.labels[index])

    def _keys(self) -> list[np.ndarray]:
        return [self._stored_keys("key")]

    def group_keys(self) -> np.ndarray:
        return kept("group keys", self.state, len(self), partial(self._stored_keys, "group_key"))

    def _stored_keys(self, column: str) -> np.ndarray:
        return self._spread(self._column(column).to_numpy())

    def file_starts(self) -> list[tuple[int, str]]:
        return self._starts

    def _column(self, name: str) -> pa.ChunkedArray:
        """Of the index, which has a row for each stored record."""
        return self.store.table(self._file, [name])[name]

    def usable(self) -> np.ndarray:
        return super().usable() & self._spread(np.ones(len(self.records), bool))

    def describe(self, index: int, slot: int = 0) -> str:
        return self.files()[slot][index].as_py()

    def files(self) -> list[pa.ChunkedArray]:
        return list(self._files.columns.values())

    def groups(self) -> np.ndarray:
        stored = self._column("group").to_numpy()
        groups = np.full(len(self), stored[0])
        groups[self.records] = stored
        return groups

    def sizes(self) -> np.ndarray | None:
        return self._sizes if self._sizes.any() else None

    def repeats(self) -> np.ndarray | None:
        if not self.store.info.has_repeats:
            return None
        return self._spread(self._column("repeats").to_numpy())

    @property
    def extra_digests(self) -> dict[str, str]:
        """The store's own columns are part of its digest."""
        stored = {f"column {key}" for key in self.store.info.columns}
        return {name: own for name, own in super().extra_digests.items() if name not in stored}

    def _own_column(self, name: str) -> Column:
        stored = {field.key: field for field in self.store.info.column_fields}
        if name not in stored or self._cells is None:
            raise DataError(
                f'{self.name} has no column "{name}" (found {listed([*stored, SOURCE_KEY])}). '
                "Join a table that has it, or pack it as one of extra_columns."
            )
        return StoredColumn(stored[name], self._cells, self.records, len(self), self._file + name)

    def _own_captions(self, index: int) -> Captions:
        prompts = self.prompt_ids[self.prompt_starts[index] : self.prompt_starts[index + 1]]
        return self.store.prompts(prompts), self._stored_weights(index)

    def caption_weights(self, index: int) -> list[float] | None:
        return (
            super().caption_weights(index) if self.joined_captions else self._stored_weights(index)
        )

    def _stored_weights(self, index: int) -> list[float] | None:
        if not self.store.info.has_weights or self._cells is None:
            return None
        return self._cells.columns[WEIGHTS][int(self.records.searchsorted(np.int32(index)))].as_py()

    def _source_keys(self) -> Iterator[pa.Array]:
        keys = self._column(SOURCE_KEY)
        return iter(keys.take(self._spread(np.arange(len(self.records)))).chunks)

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

    def _declared_fields(self) -> Fields:
        """All records have what the first one has, but for references."""
        first, images, count = self.records[0], [], self.store.info.references
        references = list(map(reference_name, range(count)))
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
        sets = (self.store.buckets, buckets_of(self.store.info.reference_buckets))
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
        """A column at a time, so that a large store's first opening takes little memory."""

        def keep(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
            array = kept(f"stored {name}", self.state, len(self), compute)
            pa.default_memory_pool().release_unused()
            return array

        def spread(*columns: str) -> np.ndarray:
            """[position, column], or for lists [position, item, column]."""
            found, start = None, 0
            for piece in filter(len, self.store.pieces(self._file, list(columns))):
                values = np.stack([_as_rows(piece[name]) for name in columns], -1)
                if found is None:
                    found = np.zeros((len(self), *values.shape[1:]), values.dtype)
                found[self.records[start : start + len(piece)]] = values
                start += len(piece)
            assert found is not None
            return found

        def prompt_starts() -> np.ndarray:
            starts = np.zeros(len(self) + 1, np.int64)
            starts[1:][self.records] = pc.list_value_length(self._column("prompts")).to_numpy()
            return starts.cumsum(out=starts)

        by_flip = (len(self), len(self.store.info.roles), -1, 2)
        self.records = keep("records", lambda: self._column("index").to_numpy())
        self.bucket_of = keep("buckets", lambda: spread("bucket")[:, 0])
        self.labels = keep("labels", lambda: spread("label")[:, 0])
        self._sizes = keep("sizes", lambda: spread("height", "width"))
        # [record, slot, flipped] gives (shard, row)
        self.places = keep("places", lambda: spread("shards", "rows").reshape(by_flip))
        self.prompt_ids = keep(
            "prompts", lambda: pc.list_flatten(self._column("prompts")).to_numpy()
        )
        self.prompt_starts = keep("prompt starts", prompt_starts)

    @cached_property
    def _files(self) -> KeptTable:
        def by_position() -> Iterator[pa.Table]:
            """A position that has no record gets the next one's files."""
            slots, first, position = range(len(self.store.info.roles)), 0, 0
            for piece in filter(len, self.store.pieces(self._file, ["files"])):
                records, first = self.records[first : first + len(piece)], first + len(piece)
                stop = len(self) if first == len(self.records) else int(records[-1]) + 1
                rows = records.searchsorted(np.arange(position, stop)).clip(max=len(piece) - 1)
                files, position = piece["files"].take(rows), stop
                yield pa.table({str(slot): pc.list_element(files, slot) for slot in slots})

        return KeptTable("files", self.state, by_position)

    def _spread(self, values: np.ndarray) -> np.ndarray:
        """From a value for each stored record to one for each position."""
        spread = np.zeros((len(self), *values.shape[1:]), values.dtype)
        spread[self.records] = values
        return spread


def _in_order(names: Iterable[str]) -> list[str]:
    """The usual ones first."""
    usual = [array.name for array in (*IMAGE_ARRAYS, *TEXT_ARRAYS)]
    return [name for name in usual if name in names] + sorted(set(names) - set(usual))


def _as_rows(column: pa.ChunkedArray) -> np.ndarray:
    """Lists, which are all of one length, become rows."""
    if pa.types.is_list(column.type):
        return pc.list_flatten(column).to_numpy().reshape(len(column), -1)
    return column.to_numpy()
