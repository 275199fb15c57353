"""All that a plan takes from the data, and nothing that depends on where it lies."""

import hashlib
from collections.abc import Sequence

from datamodules.datasets.split import Split
from datamodules.plan.position import CAPTIONS, EXTRA, FORMS
from datamodules.plan.references import RecordsOfManyForms


def fingerprint_of(splits: Sequence[Split]) -> dict[str, str]:
    """Checkpoints hold its names and values, so the way that they are made must not change."""

    def digest(*parts: bytes | memoryview) -> str:
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

    def entries(split: Split) -> tuple[str, ...]:
        records = split.records
        return (
            str(len(records)),
            digest(split.source.digest.encode(), records.indices.data),
            " ".join(f"{height}x{width}" for height, width in records.sizes),
            digest(records.bucket_ids(records.indices).data),
        )

    names = ("records", CAPTIONS, "buckets", "bucket of each record")
    rows = list(map(entries, splits))
    found = {name: " + ".join(row[n] for row in rows) for n, name in enumerate(names)}
    limits = [split.records.max_crop for split in splits]
    if any(limit is not None for limit in limits):
        found["max_crop"] = " + ".join(map(str, limits))
    if many := [own.records for own in splits if isinstance(own.records, RecordsOfManyForms)]:
        forms = [records.forms for records in many if records.forms]
        found[FORMS] = digest(
            *(array.tobytes() for own in forms for array in (own.table, own.form_of))
        )
    if any(repeats := [split.records.repeats for split in splits]):
        found["repeats"] = " + ".join(
            digest(own.line.data, own.count_of_line.data) if own else "1" for own in repeats
        )
    for name, value in (entry for split in splits for entry in split.source.extra_digests.items()):
        found[EXTRA + name] = f"{found.get(EXTRA + name, '')} {value}".strip()
    return found
