"""A dataset in a few lines."""

from datamodules.datasets.base import Dataset
from datamodules.datasets.split import Split


def describe(dataset: Dataset) -> str:
    lines = [f"{name}: {describe_split(split)}" for name, split in dataset.named_splits.items()]
    first, options = dataset.first_split, dataset.options
    pixels = options.batching(1).pixels_per_batch
    batches = f"{pixels:,} pixels" if pixels else f"{options.batch_size} records"
    if sizes := first.records.sizes:
        shown = [f"{height}x{width}" for height, width in sizes]
        shown = shown if len(shown) <= 4 else [shown[0], "...", shown[-1]]
        lines.append(f"buckets: {len(sizes)} ({', '.join(shown)})")
    fields = first.source.fields
    keys = [*fields.batch_arrays, *["prompts"] * fields.has_prompts]
    keys += [column.key for column in fields.columns if not column.dtype]
    lines.append(f"batches: {batches} on each rank, made from {', '.join(keys)}")
    return "\n".join(f"  {line}" for line in lines)


def describe_split(split: Split) -> str:
    source = split.source
    left_out = "".join(f", left out {n} {why}" for why, n in source.left_out.items() if n)
    return f"{len(split.records)} records{left_out} ({source.layout}) in {source.name}"
