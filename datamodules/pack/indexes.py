"""From the pack's database to the store's indexes and store.json, a record at a time."""

import hashlib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from datamodules.datasets.selection import holdout_keys
from datamodules.errors import DataError
from datamodules.pack.database import PackDatabase, Place
from datamodules.pack.items import EXTRAS, DatasetItems
from datamodules.runtime.bad_records import allowance, too_many_bad
from datamodules.sources.fields import ColumnField
from datamodules.sources.tables.records import CELLS
from datamodules.store.info import PROMPTS, StoreInfo, records_schema
from datamodules.store.writer import StoreWriter

log = logging.getLogger(__name__)

_OF_VERSION_1 = {"latent_moments", "image_tokens", "text_embeds"}


@dataclass
class Indexer:
    items: DatasetItems
    database: PackDatabase
    writer: StoreWriter
    shards: dict[str, int] = field(default_factory=dict)  # numbered as they are first used
    left_out: dict[str, str] = field(default_factory=dict)  # the cause, by the record's hash

    def write(self, recipe: dict[str, Any]) -> StoreInfo:
        items = self.items
        (extras,) = self.database.records(EXTRAS)
        if problem := self._problem(extras):
            raise DataError(problem)
        extra_ids = self._prompt_ids(extras)
        splits = {name: self._write_split(name) for name in items.splits}
        rows = (
            {"prompt": prompt, "shard": self._number(place), "row": place.row}
            for prompt, place in self.database.prompts()
        )
        prompts = self.writer.add_table(PROMPTS, rows)
        names = [prompts, *(split["index"] for split in splits.values()), *self.shards]
        return StoreInfo(
            splits=splits,
            prompts=prompts,
            shards=list(self.shards),
            bytes=self.writer.sizes(names),
            roles=[image.suffix for image in items.images],
            empty_prompt=extra_ids[0] if items.empty else None,
            preview_prompts=extra_ids[bool(items.empty) :],
            latent_scale=_plain(items.latent_scaling.scale),
            latent_shift=_plain(items.latent_scaling.shift),
            encoders=items.described,
            preprocessing=items.preprocessing,
            recipe=recipe | ({"left_out": self.left_out} if self.left_out else {}),
            columns={own.key: {"kind": own.kind, "shape": own.shape} for own in self._columns},
            references=items.references,
            reference_buckets=items.reference_buckets,
            text_sees_references=items.text_sees_references,
            has_repeats=any(own.source.repeats() is not None for own in items.splits.values()),
            classes=getattr(items.first.source, "classes", None),
            part=list(items.dataset.part or ()) or None,
            whole=self._digest_of_whole(),
            has_weights=items.first.source.has_weights,
            arrays=sorted({key for own in items.encoders for key in own.gives} - _OF_VERSION_1),
            latent_form={
                name: getattr(items.latent_scaling, name) for name in ("fold", "mean_of_reference")
            },
        )

    def _digest_of_whole(self) -> str:
        """Of what decides which records the parts of a pack share out."""
        if not self.items.dataset.part:
            return ""
        options = self.items.dataset.options.option_values()
        sources = {name: split.source.digest for name, split in self.items.splits.items()}
        excluded = sorted(map(str, self.items.dataset.excluded))
        choice = [sources, options["val_fraction"], options.get("filters"), excluded]
        return hashlib.sha256(json.dumps(choice, default=str).encode()).hexdigest()

    @property
    def _columns(self) -> tuple[ColumnField, ...]:
        return self.items.first.source.fields.columns

    def _write_split(self, name: str) -> dict[str, Any]:
        split, digest = self.items.splits[name], hashlib.sha256()
        groups, files = split.source.groups(), split.source.files()
        keys, (group_keys,) = split.source.keys(), holdout_keys([split.source])
        names, repeats = split.source.source_keys(), split.source.repeats()
        by_name = dict(
            zip((image.name for image in split.source.fields.images), files, strict=False)
        )
        files = [
            by_name.get(image.name, files[0]) for image in self.items.images
        ]  # or a transform's

        def rows() -> Iterator[dict[str, Any]]:
            for record in self._stored(name):
                for key in (CELLS + own.key for own in self._columns if own.kind == "json"):
                    record[key] = json.dumps(record[key])
                index, places = record["index"], list(map(self.database.place, record["images"]))
                digest.update(record["hash"].encode())
                yield record | {
                    "bucket": split.alone(index).bucket,
                    "group": groups[index],
                    "key": keys[index],
                    "source_key": names[index].as_py(),
                    "repeats": 1 if repeats is None else repeats[index],
                    "group_key": group_keys[index],
                    "shards": list(map(self._number, places)),
                    "rows": [place.row for place in places],
                    "prompts": self._prompt_ids(record),
                    "files": [column[index].as_py() for column in files],
                }

        return {
            "index": self.writer.add_table(
                records_schema(self._columns, split.source.has_weights), rows()
            ),
            "records": len(split.source),
            "digest": digest.hexdigest(),
            "sum": sum(int(own["hash"], 16) for own in self.database.records(name) if "hash" in own)
            % 2**63,
            "file_starts": split.source.file_starts(),
            "fixed_caption": split.reader.fixed_caption,
        }

    def _stored(self, name: str) -> Iterator[dict[str, Any]]:
        """Leaves out each record that has an item which is not stored, within max_bad_fraction."""
        split, problems = self.items.splits[name], []
        for record in self.database.records(name):
            if problem := self._problem(record):
                problems.append(problem)
                self.left_out |= {record["hash"]: problem} if "hash" in record else {}
            else:
                yield record
        if problems and len(problems) == len(split.records):
            raise DataError(problems[0])
        if len(problems) > allowance(split):
            raise too_many_bad(split, len(problems), problems)
        for problem in problems:
            log.warning(f"Left out of the store. {problem}")

    def _problem(self, record: dict[str, Any]) -> str | None:
        own = (self.database.place(key).problem for key in (*record["images"], *record["texts"]))
        return record.get("problem") or next(filter(None, own), None)

    def _prompt_ids(self, record: dict[str, Any]) -> list[int]:
        return list(map(self.database.prompt_id, record["texts"], record["prompts"]))

    def _number(self, place: Place) -> int:
        return self.shards.setdefault(place.file, len(self.shards)) if place.file else -1


def _plain(value: float | tuple[float, ...]) -> float | list[float]:
    return list(value) if isinstance(value, tuple) else value
