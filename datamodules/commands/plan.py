"""Shows what one epoch feeds any number of ranks. It decodes nothing."""

import json
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from datamodules.commands.options import Parser, natural, positive

if TYPE_CHECKING:
    from datamodules.datasets.base import Dataset

_BAR = 30


def parser() -> Parser:
    parser = Parser("plan", __doc__)
    parser.data_option()
    parser.option("world-size", "the number of ranks", type=positive, default=1, metavar="N")
    parser.option("epoch", "the epoch", type=natural, default=0, metavar="N")
    parser.option("json", "print the figures as JSON", action="store_true")
    return parser


def main(args: list[str]) -> None:
    options = parser().parse(args)
    from datamodules.commands.configs import open_data

    stages = open_data(options.data, options.overrides).open_stages()
    reports = [_report(own, options.epoch, options.world_size) for own in stages.datasets]
    if not stages.steps:
        print(json.dumps(reports[0], indent=1) if options.json else _as_text(reports[0]))
        return
    for stage, first in enumerate(accumulate(stages.steps, initial=0)):
        reports[stage] = {"stage": stage, "first_step": first} | reports[stage]
    titled = (
        f"Stage {own['stage']}, from optimiser step {own['first_step']:,}\n{_as_text(own)}"
        for own in reports
    )
    print(json.dumps({"stages": reports}, indent=1) if options.json else "\n\n".join(titled))


def _report(dataset: "Dataset", epoch: int, world_size: int) -> dict[str, Any]:
    from datamodules.plan.summary import summarize

    plan = dataset.plan(epoch, world_size)
    sources: list[dict[str, Any]] = [
        {"source": split.source.name, "left_out": split.account.counts}
        | summarize(plan.of_source(number), split.records, split.source.sizes())
        for number, split in dataset.splits.train.items()
    ]
    return {
        "world_size": world_size,
        "epoch": epoch,
        "steps_per_epoch": len(plan),
        **{
            key: sum(source[key] for source in sources)
            for key in ("records", "delivered", "missed")
        },
        "sources": sources,
    }


def _as_text(report: dict[str, Any]) -> str:
    from datamodules.datasets.crops import describe_crop

    lines = [
        f"Epoch {report['epoch']} at world size {report['world_size']}: "
        f"{report['steps_per_epoch']:,} steps"
    ]
    for source in report["sources"]:
        lines += [
            "",
            source["source"],
            f"{'bucket':>11}{'records':>11}{'batches':>9}{'pooled in':>11}",
        ]
        most = max(bucket["records"] for bucket in source["buckets"])
        for bucket in source["buckets"]:
            size = "x".join(map(str, bucket["size"] or ["as stored"]))
            bar = "#" * -(-_BAR * bucket["records"] // most)
            counts = f"{bucket['records']:>11,}{bucket['batches']:>9,}{bucket['pooled_in']:>11,}"
            lines.append(f"{size:>11}{counts}  {bar}".rstrip())
        lines.append(
            f"{source['steps']:,} steps deliver {source['delivered']:,} samples of "
            f"{source['records']:,} records; the epoch misses {source['missed']:,}."
        )
        if empty := source["empty_places"]:
            share = empty / (empty + source["delivered"])
            lines.append(
                f"{empty:,} places ({share:.1%}) stay empty, and get repeats with valid=False."
            )
        if empty and source["reference_forms"] > 1:
            lines.append(
                f"Fewer reference_buckets would help: references come in "
                f"{source['reference_forms']:,} forms."
            )
        lines += [f"Left out: {count:,} {why}." for why, count in source["left_out"].items()]
        if source["worst_pooled_crop"]:
            lines.append(describe_crop(source["worst_pooled_crop"]))
        if source["cropped_share"] is not None:
            lines.append(
                f"{source['cropped_share']:.1%} of the area is cropped away, and "
                f"{source['upscaled_share']:.1%} of the images are upscaled."
            )
    return "\n".join(lines)
