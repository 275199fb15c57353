"""Loads every record as validation would, and lists the problems. Exits with 1 on any error.

Given both a store and --data, it compares the store with that source.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules.commands.options import Parser
from datamodules.errors import DataError

if TYPE_CHECKING:
    from datamodules.datasets.base import Dataset

_WARNINGS_SHOWN = 10  # of each kind


def parser() -> Parser:
    parser = Parser("check", __doc__)
    parser.add_argument("path", metavar="PATH", nargs="?", help="a manifest, folder, glob or store")
    parser.data_option(required=False)
    parser.option("json", "print the report as JSON", action="store_true")
    parser.option(
        "write-exclude", "list the files with errors, for exclude=", metavar="FILE", type=Path
    )
    return parser


def main(args: list[str]) -> None:
    options = parser().parse(args)
    if options.path is None and options.data is None:
        raise DataError("Give a PATH, or --data CONFIG.")
    from datamodules.commands.configs import open_data
    from datamodules.datasets.store import StoreOptions

    given = options.path if options.data is None else options.data
    dataset, source = open_data(given, options.overrides).open_dataset(), None
    if options.path and options.data:
        dataset, source = StoreOptions(options.path).open_dataset(), dataset
    if options.write_exclude:
        _refuse_to_overwrite(options.write_exclude, dataset)
    report = _report(dataset, source)
    print(json.dumps(report, indent=1) if options.json else _as_text(report))
    if options.write_exclude:
        from datamodules.sources.exclude import shortest_names, write_list

        errors = (p for p in report["problems"] if p["severity"] == "error" and p["file"])
        sources = [split.source for split in dataset.named_splits.values()]
        write_list(options.write_exclude, shortest_names(sources, [p["file"] for p in errors]))
    if report["errors"]:
        sys.exit(1)


def _refuse_to_overwrite(path: Path, dataset: "Dataset") -> None:
    from datamodules.sources.exclude import is_list

    if not path.parent.is_dir():
        raise DataError(f"There is no folder {path.parent} to write {path.name} into.")
    if path.exists() and (dataset.options.exclude is not None or not is_list(path)):
        raise DataError(f"{path} exists, and what it holds would be lost. Name a new file.")


def _report(dataset: "Dataset", packed_from: "Dataset | None") -> dict[str, Any]:
    from datamodules.datasets.crops import worst_crop
    from datamodules.runtime.cores import core_count
    from datamodules.store.reader import DamagedStore, StoredSplit
    from datamodules.tools.check import Problem, inspect_records, inspect_store

    crop = None
    splits, problems, workers = {}, list[Problem](), dataset.options.num_workers
    try:
        splits = dataset.named_splits
        crop, sources = worst_crop(dataset, 1), (split.source for split in splits.values())
        for store in {source.store for source in sources if isinstance(source, StoredSplit)}:
            problems += inspect_store(store, packed_from)
        if not any(problem.kind == "checksum" for problem in problems):
            problems += inspect_records(dataset, core_count() if workers is None else workers)
    except DamagedStore as error:
        problems.append(Problem("error", "checksum", str(error)))
    errors = sum(problem.severity == "error" for problem in problems)
    return {
        "splits": {
            name: {
                "source": split.source.name,
                "layout": split.source.layout,
                "records": len(split.records),
                "left_out": dict(+split.source.left_out),
            }
            for name, split in splits.items()
        },
        "worst_pooled_crop": crop,
        "errors": errors,
        "warnings": len(problems) - errors,
        "problems": [problem._asdict() for problem in problems],
    }


def _as_text(report: dict[str, Any]) -> str:
    from datamodules.datasets.crops import describe_crop

    lines = []
    for name, split in report["splits"].items():
        left_out = "".join(f", left out {n} {why}" for why, n in split["left_out"].items())
        lines.append(
            f"{name}: {split['records']} records{left_out} ({split['layout']}) in {split['source']}"
        )
    if report["worst_pooled_crop"]:
        lines.append(describe_crop(report["worst_pooled_crop"]))
    kinds = defaultdict(list)
    for problem in report["problems"]:
        kinds[problem["severity"], problem["kind"]].append(problem["message"])
    for (severity, kind), messages in sorted(kinds.items()):
        shown = messages if severity == "error" else messages[:_WARNINGS_SHOWN]
        lines += [
            "",
            f"{severity}: {kind} ({len(messages)})",
            *(f"  {_printable(m)}" for m in shown),
        ]
        if len(shown) < len(messages):
            lines.append(f"  ... and {len(messages) - len(shown)} more; --json lists them all.")
    return "\n".join([*lines, "", f"Errors: {report['errors']}. Warnings: {report['warnings']}."])


def _printable(text: str) -> str:
    """A file's name must not be able to steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
