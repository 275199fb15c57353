"""Opens a store: its indexes, and its shards, which are mapped as they are needed."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datamodules.errors import DataError
from datamodules.io.cache.arrays import MANY_RECORDS, KeptTable, kept
from datamodules.io.failures import MissingFile
from datamodules.io.storage import DataPath, list_folders_of
from datamodules.plan.buckets import Buckets
from datamodules.sources.fields import (
    IMAGE_ARRAYS,
    TEXT_ARRAYS,
    Text,
)
from datamodules.store.earlier import LATER_COLUMNS, NEEDED, later_column
from datamodules.store.info import INFO, StoreInfo
from datamodules.store.remote import remote_tensors
from datamodules.store.shards import KEYS, STARTS, RaggedRows, rows_in, tensors_in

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
    def __init__(self, root: DataPath, info: StoreInfo | None = None) -> None:
        self.root, self.info = root, info or StoreInfo.read(root)
        self._verified: set[str] = set()
        self._keep_shards()

    @property
    def members(self) -> Sequence["Store"]:
        return [self]

    @property
    def name(self) -> str:
        return str(self.root)

    def check_sizes(self) -> None:
        root = self.root
        if root.lists_versions:  # or each would be a request, so it is left till its use
            list_folders_of(root / name for name in self.info.bytes)
            for name, size in self.info.bytes.items():
                self._check_size(root / name, size)

    def starts_in(self, split: str) -> list[tuple[int, str]]:
        """`file_starts` of the source that was packed. Versions 1 and 2 do not hold them."""
        return list(map(tuple, self.info.splits[split].get("file_starts", [(0, str(self.root))])))

    @cached_property
    def _prompts(self) -> KeptTable:
        name = self.info.prompts
        return KeptTable("prompts", self.state_of(name), partial(self.pieces, name, ["prompt"]))

    @cached_property
    def _text_places(self) -> np.ndarray:
        table = partial(self.table, self.info.prompts, ["shard", "row"])
        state = self.state_of(self.info.prompts)
        return kept("places", state, None, lambda: stacked(table(), "shard", "row"))

    def prepare(self) -> None:
        """Unpacks now what each worker would otherwise unpack for itself."""
        _ = self._prompts, self._text_places

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_shard"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._keep_shards()

    @cached_property
    def buckets(self) -> Buckets | None:
        return buckets_of(self.info.preprocessing["buckets"])

    def item(self, shard: int, row: int) -> dict[str, np.ndarray]:
        """Views of one image's arrays, or one text's."""
        return {name: array[row] for name, array in self._shard(shard).items()}

    def items(self, places: np.ndarray) -> dict[str, list[np.ndarray]]:
        """Views of the items at many (shard, row), whose arrays have the same names."""
        found = [(self._shard(shard), row) for shard, row in places.tolist()]
        return {name: [arrays[name][row] for arrays, row in found] for name in found[0][0]}

    def texts(self, prompts: np.ndarray) -> tuple[list[str | None], dict[str, list[np.ndarray]]]:
        return self.prompts(prompts), self.items(self._text_places[prompts])

    def prompts(self, rows: np.ndarray) -> list[Any]:
        """Each is None where the store holds only its embedding."""
        column = self._prompts.columns["prompt"]
        return [column[row].as_py() for row in rows.tolist()]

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
        return index if records >= MANY_RECORDS or len(self.members) > 1 else None

    def table(self, name: str, columns: list[str]) -> pa.Table:
        return pa.concat_tables(self.pieces(name, columns))

    def pieces(self, name: str, columns: list[str]) -> Iterator[pa.Table]:
        """Some columns of an index, a row group at a time. There is always one piece or more."""
        if self.info.version < 3 and (lacking := set(columns) & set(LATER_COLUMNS)):
            index = self.table(name, list({*columns, *NEEDED} - lacking))
            made = {own: later_column(own, index, self.info) for own in lacking}
            yield pa.table({own: made[own] if own in made else index[own] for own in columns})
            return
        path = self.root / name
        content = path.expecting(path.map)
        if name not in self._verified and hashlib.sha256(content).hexdigest() != path.stem:
            raise DamagedStore.at(path)
        self._verified.add(name)
        with pq.ParquetFile(content) as file:
            if not file.num_row_groups:
                yield file.schema_arrow.empty_table().select(columns)
            for group in range(file.num_row_groups):
                yield file.read_row_group(group, columns, use_threads=False).select(columns)

    def path_of(self, shard: int) -> DataPath:
        return self.root / self.info.shards[shard]

    def _keep_shards(self) -> None:
        mapped = lru_cache(_MAPPED_AT_ONCE)(lambda shard: rows_in(self._map(shard)))

        def one_at_a_time(shard: int) -> dict[str, np.ndarray | RaggedRows]:
            """Many threads want a remote shard's header at once, and one request will do."""
            with _LOCKS.setdefault((os.getpid(), shard % 256), Lock()):
                return mapped(shard)

        self._shard = one_at_a_time if self.root.threads else mapped

    def _map(self, shard: int) -> dict[str, np.ndarray]:
        path = self.path_of(shard)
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


def buckets_of(sets: Any) -> Buckets | None:
    return Buckets(tuple(tuple(map(tuple, sizes)) for sizes in sets)) if sets else None


def stacked(table: pa.Table, *columns: str) -> np.ndarray:
    return np.stack([table[name].to_numpy() for name in columns], axis=1)
