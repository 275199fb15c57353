"""`store.json`: the one file that says what a store holds. Replacing it commits a pack."""

import json
import re
from dataclasses import dataclass, fields
from typing import Any

import pyarrow as pa

from datamodules.errors import DataError, gist
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath
from datamodules.io.text import read_text

FORMAT, VERSION = "t2i-store", 1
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
    latent_scale: float
    latent_shift: float
    encoders: dict[str, dict[str, Any]]
    preprocessing: dict[str, Any]
    recipe: dict[str, Any]  # how to open the source again, to see whether it has changed

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **vars(self)}, indent=1) + "\n"

    @classmethod
    def read(cls, root: DataPath) -> "StoreInfo":
        path = root / INFO
        if not path.is_file():
            if (root / MARKER).exists():
                raise DataError(
                    f"{root} is an unfinished store. Run the same `t2i pack` command again to "
                    "complete it; finished shards are kept."
                )
            raise DataError(f"{root} is not a packed store: it has no {INFO}. Check the path.")
        try:
            content = json.loads(read_text(path, Limits()))
            if content["format"] == FORMAT and content["version"] != VERSION:
                raise NewerStore(
                    f"{path} is of format version {content['version']}, and this release reads "
                    f"version {VERSION}. Upgrade t2i-datamodules."
                )
            info = cls(**{field.name: content[field.name] for field in fields(cls)})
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


def is_store(root: DataPath) -> bool:
    if (root / MARKER).exists():
        return True
    try:  # a copy may have lost the hidden marker
        return json.loads(read_text(root / INFO, Limits()))["format"] == FORMAT
    except (ValueError, KeyError, TypeError):
        return False
