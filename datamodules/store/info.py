"""`store.json`: the one file that says what a store holds. Replacing it commits a pack."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any

import pyarrow as pa

from datamodules.errors import DataError, gist
from datamodules.io.failures import StorageError, UnusableFile
from datamodules.io.files.text import read_text
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath
from datamodules.sources.fields import REFERENCE, ColumnField
from datamodules.sources.tables.records import CELLS, WEIGHTS
from t2i_tokenizers.latents import LatentScaling

FORMAT, VERSION = "t2i-store", 3
INFO = "store.json"
MARKER = ".t2i-store"  # the folder is ours, finished or not
# Every other file is named by its own checksum, so it is never changed, only added or removed.
CONTENT = re.compile(r"(?:shards|index)/([0-9a-f]{64})\.(?:safetensors|parquet)")
RECORDS = pa.schema(
    {
        **dict.fromkeys(("index", "height", "width", "label"), pa.int32()),
        "hash": pa.string(),
        "bucket": pa.uint16(),
        "group": pa.int32(),
        **dict.fromkeys(("key", "group_key"), pa.uint64()),  # from version 3 on
        "form": pa.list_(pa.int16()),  # from version 3 on
        "source_key": pa.string(),  # from version 3 on
        "repeats": pa.int32(),  # from version 3 on
        **dict.fromkeys(("shards", "rows", "prompts"), pa.list_(pa.int32())),
        "files": pa.list_(pa.large_string()),
    }
)
PROMPTS = pa.schema({"prompt": pa.large_string(), "shard": pa.int32(), "row": pa.int32()})


class NewerStore(DataError):
    """A later release wrote it, so this one must neither read nor repack it."""


@dataclass(frozen=True)
class StoreInfo:
    splits: dict[str, dict[str, Any]]  # each with "index", "records", "digest", "fixed_caption"
    prompts: str
    shards: list[str]
    bytes: dict[str, int]  # of every file
    roles: list[str]  # for each of a record's images, what its batch keys end in
    empty_prompt: int | None
    preview_prompts: list[int]
    latent_scale: float | list[float]  # from version 2 on, it may be by channel
    latent_shift: float | list[float]
    encoders: dict[str, dict[str, Any]]
    preprocessing: dict[str, Any]
    recipe: dict[str, Any]  # how to open the source again, to see whether it has changed
    # From version 2 on:
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)  # "kind" and "shape", by key
    has_weights: bool = False  # of the captions
    arrays: list[str] = field(default_factory=list)  # what encoders gave, beyond version 1's
    latent_form: dict[str, Any] = field(default_factory=dict)  # any more of LatentScaling
    version: int = VERSION
    # From version 3 on:
    references: int = 0  # how many of `roles` are references
    has_repeats: bool = False  # by kohya's folders
    reference_buckets: list[list[list[int]]] | None = None  # if they are not the targets'
    # Then a record's prompts are its captions and its own empty one, and again for a flipped copy.
    text_sees_references: bool = False
    classes: list[str] | None = None  # what labels count
    part: list[int] | None = None  # [I, N] of `--part`
    whole: str = ""  # a digest of the source that it is a part of

    @property
    def latent_scaling(self) -> LatentScaling:
        scale, shift = (
            tuple(x) if isinstance(x, list) else x for x in (self.latent_scale, self.latent_shift)
        )
        return LatentScaling(scale, shift, **self.latent_form)

    @property
    def text_length(self) -> int | None:
        """What embeddings that are stored without padding are padded to, if not to the longest."""
        return next(filter(None, (own.get("length") for own in self.encoders.values())), None)

    @property
    def column_fields(self) -> tuple[ColumnField, ...]:
        own = self.columns.items()
        return tuple(ColumnField(key, key, c["kind"], tuple(c["shape"])) for key, c in own)

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, **vars(self)}, indent=1) + "\n"

    @classmethod
    def read(cls, root: DataPath) -> "StoreInfo":
        path = root / INFO
        if not path.is_file():
            if (root / MARKER).exists():
                raise DataError(
                    f"{root} is an unfinished store. Run the same `t2i pack` command again to "
                    "complete it; finished shards are kept."
                )
            if holds_stores(root):
                raise DataError(
                    f'{root} is a folder of stores. To read them as one, name "{root}/*", in '
                    f"quotes."
                )
            raise DataError(f"{root} is not a packed store: it has no {INFO}. Check the path.")
        try:
            content = json.loads(read_text(path, Limits()))
            if content["format"] == FORMAT and content["version"] not in range(1, VERSION + 1):
                raise NewerStore(
                    f"{path} is of format version {content['version']}, and this release reads "
                    f"up to version {VERSION}. Upgrade t2i-datamodules."
                )
            names = (
                own.name for own in fields(cls) if own.name in content or not _has_default(own)
            )
            earlier: dict[str, Any] = {"references": int(f"_{REFERENCE}" in content["roles"])}
            info = cls(**earlier | {name: content[name] for name in names})
            info.validate()
        except DataError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = f"no {error}" if isinstance(error, KeyError) else gist(error)
            raise DataError(f"{path} is damaged ({cause}). Run `t2i pack` again.") from error
        return info

    def validate(self) -> None:
        indexes = [split["index"] for split in self.splits.values()]
        for name in {self.prompts, *self.shards, *indexes, *self.bytes}:
            if not CONTENT.fullmatch(name) or name not in self.bytes:
                raise ValueError(f"{name!r} is not a file of the store")


def _has_default(own: Field) -> bool:
    return own.default is not MISSING or own.default_factory is not MISSING


def records_schema(columns: Sequence[ColumnField], has_weights: bool) -> pa.Schema:
    own = [(CELLS + column.key, _arrow_type(column)) for column in columns]
    return pa.schema([*RECORDS, *own, *[(WEIGHTS, pa.list_(pa.float64()))] * has_weights])


def _arrow_type(column: ColumnField) -> pa.DataType:
    """A list of numbers is flat, whatever its shape."""
    if column.dtype is None:
        return pa.list_(pa.string()) if column.kind == "texts" else pa.string()
    element = {"bool": pa.bool_(), "int": pa.int64()}.get(column.kind, pa.float64())
    return pa.list_(element) if column.shape else element


def holds_stores(folder: DataPath) -> bool:
    """Whether it has nothing else, as far as its first few sub-folders show."""
    with suppress(StorageError, UnusableFile):
        files, folders = folder.listing()
        return bool(folders) and not files and all(is_store(folder / own) for own in folders[:4])
    return False


def is_store(root: DataPath) -> bool:
    if (root / MARKER).exists():
        return True
    try:  # a copy may have lost the hidden marker
        return json.loads(read_text(root / INFO, Limits()))["format"] == FORMAT
    except (ValueError, KeyError, TypeError):
        return False
