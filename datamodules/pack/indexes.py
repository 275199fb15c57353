"""From the ledger to the store's indexes and manifest, a record at a time."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from datamodules.errors import DataError
from datamodules.modules.budget import allowance, over_budget
from datamodules.pack.contents import EXTRAS, Contents
from datamodules.pack.ledger import Ledger, Place
from datamodules.store.manifest import PROMPTS, RECORDS, Manifest
from datamodules.store.writer import StoreWriter

log = logging.getLogger(__name__)


@dataclass
class Indexer:
    contents: Contents
    ledger: Ledger
    writer: StoreWriter
    shards: dict[str, int] = field(default_factory=dict)  # numbered as they are first used

    def write(self, recipe: dict[str, Any]) -> Manifest:
        contents = self.contents
        (extras,) = self.ledger.records(EXTRAS)
        if problem := self._problem(extras):
            raise DataError(problem)
        extra_ids = self._prompt_ids(extras)
        splits = {name: self._write_split(name) for name in contents.splits}
        rows = (
            {"prompt": prompt, "shard": self._number(place), "row": place.row}
            for prompt, place in self.ledger.prompts()
        )
        prompts = self.writer.add_table(PROMPTS, rows)
        names = [prompts, *(split["index"] for split in splits.values()), *self.shards]
        return Manifest(
            splits=splits,
            prompts=prompts,
            shards=list(self.shards),
            bytes={name: (self.writer.root / name).stat().st_size for name in names},
            roles=list(contents.roles),
            empty_prompt=extra_ids[0] if contents.empty else None,
            preview_prompts=extra_ids[bool(contents.empty) :],
            latent_scale=contents.latent_scaling[0],
            latent_shift=contents.latent_scaling[1],
            encoders=contents.encoders.record,
            preprocessing=contents.preprocessing,
            recipe=recipe,
        )

    def _write_split(self, name: str) -> dict[str, Any]:
        split, digest = self.contents.splits[name], hashlib.sha256()
        groups, files = split.source.groups(), split.source.files()

        def rows() -> Iterator[dict[str, Any]]:
            for record in self._stored(name):
                index, places = record["index"], list(map(self.ledger.place, record["images"]))
                digest.update(record["hash"].encode())
                yield record | {
                    "bucket": split.pool.bucket_of[index],
                    "group": groups[index],
                    "shards": list(map(self._number, places)),
                    "rows": [place.row for place in places],
                    "prompts": self._prompt_ids(record),
                    "files": [column[index].as_py() for column in files],
                }

        return {
            "index": self.writer.add_table(RECORDS, rows()),
            "records": len(split.source),
            "digest": digest.hexdigest(),
            "fixed_caption": split.build.fixed_caption,
        }

    def _stored(self, name: str) -> Iterator[dict[str, Any]]:
        """Leaves out each record that has an item which is not stored, within the data's budget."""
        split, problems = self.contents.splits[name], []
        for record in self.ledger.records(name):
            if problem := self._problem(record):
                problems.append(problem)
            else:
                yield record
        if len(problems) == len(split.pool.records):
            raise DataError(problems[0])
        if len(problems) > allowance(split):
            raise over_budget(split, len(problems), problems)
        for problem in problems:
            log.warning(f"Left out of the store. {problem}")

    def _problem(self, record: dict[str, Any]) -> str | None:
        own = (self.ledger.place(key).problem for key in (*record["images"], *record["texts"]))
        return record.get("problem") or next(filter(None, own), None)

    def _prompt_ids(self, record: dict[str, Any]) -> list[int]:
        return list(map(self.ledger.prompt_id, record["texts"], record["prompts"]))

    def _number(self, place: Place) -> int:
        return self.shards.setdefault(place.file, len(self.shards))
