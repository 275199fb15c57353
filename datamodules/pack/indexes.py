"""From the survey and the places of all items to the store's indexes and manifest."""

import hashlib
import logging
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.modules.budget import allowance, over_budget
from datamodules.pack.contents import EXTRAS, Contents
from datamodules.pack.survey import distinct_items
from datamodules.store.manifest import Manifest
from datamodules.store.writer import StoreWriter

log = logging.getLogger(__name__)


def write_indexes(
    contents: Contents, records: pa.Table, places: pa.Table, writer: StoreWriter, recipe: Any
) -> Manifest:
    records, places = _without_failures(contents, records, places), places.combine_chunks()

    def find(keys: Any) -> pa.Table:
        return places.take(pc.index_in(keys, places["key"].chunk(0)))

    texts = distinct_items(records, "texts")
    text_places = find(texts["key"])
    files = [
        *find(pc.list_flatten(records["images"]))["file"].unique(),
        *text_places["file"].unique(),
    ]
    shards = pa.array(sorted({file.as_py() for file in files}), pa.large_string())
    prompts = pa.table(
        {
            "prompt": texts["prompt"],
            "shard": pc.index_in(text_places["file"], shards),
            "row": text_places["row"],
        }
    )

    def prompt_ids(table: pa.Table) -> pa.ListArray:
        lists = table["texts"].combine_chunks()
        return _like(lists, pc.index_in(lists.flatten(), texts["key"].combine_chunks()))

    splits = {}
    for name, split in contents.splits.items():
        own = records.filter(pc.field("split") == name)
        indices, images = own["index"].to_numpy(), own["images"].combine_chunks()
        found = find(images.flatten())
        index = {
            **{column: own[column] for column in ("index", "height", "width", "label", "hash")},
            "bucket": split.pool.bucket_of[indices],
            "group": split.source.groups()[indices].astype(np.int32),
            "shards": _like(images, pc.index_in(found["file"], shards).combine_chunks()),
            "rows": _like(images, found["row"].combine_chunks()),
            "prompts": prompt_ids(own),
            "files": _file_lists(split.source.files(), indices),
        }
        splits[name] = {
            "index": writer.add_table(pa.table(index)),
            "records": len(split.source),
            "digest": hashlib.sha256("".join(own["hash"].to_pylist()).encode()).hexdigest(),
            "fixed_caption": split.build.fixed_caption,
        }
    (extras,) = prompt_ids(records.filter(pc.field("split") == EXTRAS)).to_pylist()
    prompts_file = writer.add_table(prompts)
    names = [prompts_file, *(split["index"] for split in splits.values()), *shards.to_pylist()]
    vae = contents.encoders.vae
    return Manifest(
        splits=splits,
        prompts=prompts_file,
        shards=shards.to_pylist(),
        bytes={name: (writer.root / name).stat().st_size for name in names},
        roles=list(contents.roles),
        empty_prompt=extras[0] if contents.empty else None,
        preview_prompts=extras[bool(contents.empty) :],
        latent_scale=vae.config.scaling_factor if vae else contents.latent_scale,
        latent_shift=(vae.config.shift_factor if vae else None) or 0.0,
        encoders=contents.encoders.record,
        preprocessing=contents.preprocessing,
        recipe=recipe,
    )


def _without_failures(contents: Contents, records: pa.Table, places: pa.Table) -> pa.Table:
    """Leaves out each record that has an item which is not stored, within the data's budget."""
    failed = places.filter(pc.field("problem").is_valid())
    reasons = dict(zip(failed["key"].to_pylist(), failed["problem"].to_pylist(), strict=True))
    unread = pc.indices_nonzero(records["problem"].is_valid()).to_pylist()
    problems = {row: records["problem"][row].as_py() for row in unread}
    for column in ("images", "texts"):
        lists = records[column].combine_chunks()
        hits = pc.is_in(lists.flatten(), pa.array(list(reasons), pa.large_string()))
        rows, keys = pc.list_parent_indices(lists).filter(hits), lists.flatten().filter(hits)
        problems |= {row.as_py(): reasons[key.as_py()] for row, key in zip(rows, keys, strict=True)}
    for name in (EXTRAS, *contents.splits):
        own = [
            problem for row, problem in problems.items() if records["split"][row].as_py() == name
        ]
        if own and (name == EXTRAS or len(own) == len(contents.splits[name].pool.records)):
            raise DataError(own[0])
        if own and len(own) > allowance(contents.splits[name]):
            raise over_budget(contents.splits[name], len(own), own)
        for problem in own:
            log.warning(f"Left out of the store. {problem}")
    return records.filter(~np.isin(np.arange(len(records)), list(problems)))


def _like(lists: pa.ListArray, values: pa.Array) -> pa.ListArray:
    return pa.ListArray.from_arrays(lists.offsets, values)


def _file_lists(files: list[pa.ChunkedArray], indices: np.ndarray) -> pa.ListArray:
    names = pa.concat_arrays(
        [c.cast(pa.large_string()).take(indices).combine_chunks() for c in files]
    )
    order = np.arange(len(names)).reshape(len(files), -1).T.ravel()
    offsets = np.arange(len(indices) + 1, dtype=np.int32) * len(files)
    return pa.ListArray.from_arrays(offsets, names.take(order))
