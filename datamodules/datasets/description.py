"""A dataset in a few lines."""

import logging
from dataclasses import replace

from datamodules.datasets.base import Dataset
from datamodules.datasets.split import Split
from datamodules.io.notices import notice
from datamodules.sources.account import Account, LeftOut


def describe(dataset: Dataset) -> str:
    lines = [f"{name}: {describe_split(split)}" for name, split in dataset.named_splits.items()]
    first, options = dataset.first_split, dataset.options
    share = options.batching(1).share
    batches = share if "pixels" in share else f"{share} records"
    if sizes := first.records.sizes:
        shown = [f"{height}x{width}" for height, width in sizes]
        shown = shown if len(shown) <= 4 else [shown[0], "...", shown[-1]]
        lines.append(f"buckets: {len(sizes)} ({', '.join(shown)})")
    fields = first.source.fields
    others = replace(
        fields, images=tuple(image for image in fields.images if not image.is_reference)
    )
    keys = [
        *others.batch_arrays,
        *["references"] * bool(fields.reference_slots),
        *["prompts"] * fields.has_prompts,
    ]
    keys += [column.key for column in fields.columns if not column.dtype]
    lines.append(f"batches: {batches} on each rank, made from {', '.join(keys)}")
    return "\n".join(f"  {line}" for line in lines)


def log_splits(dataset: Dataset) -> None:
    """A line for each. It is a warning if the user may be in for a surprise."""
    for name, split in dataset.named_splits.items():
        account = split.account
        level = logging.WARNING if account.left_out or account.notes else logging.INFO
        notice(" ".join([f"{name}: {describe_split(split)}.", *details_of(account)]), level)


def describe_split(split: Split) -> str:
    source = split.source
    counts = ", ".join(f"{count} {why}" for why, count in split.account.counts.items())
    left_out = f", left out {counts}" if counts else ""
    return printable(f"{len(split.records)} records{left_out} ({source.layout}) in {source.name}")


def details_of(account: Account) -> list[str]:
    """A sentence or two on each reason, and the notes."""
    reasons = [describe_left_out(why, own) for why, own in account.left_out.items() if own.examples]
    return list(map(printable, [*reasons, *account.notes]))


def describe_left_out(reason: str, left_out: LeftOut) -> str:
    more = ", ..." if left_out.count > len(left_out.examples) else "."
    return (
        f"{left_out.count} {reason}: {', '.join(left_out.examples)}{more} {left_out.remedy}".strip()
    )


def printable(text: str) -> str:
    """A file's name must not be able to steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
