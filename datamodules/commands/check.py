"""Loads every record of every split, says what the data is like, and lists the problems.

It exits with 1 on any error. Given both a store and --data, it compares the store with that source.
"""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from datamodules.commands.options import Parser, natural
from datamodules.errors import DataError, require

if TYPE_CHECKING:
    from datamodules.tools.survey import Problem, SplitSurvey, Survey

_WARNINGS_SHOWN = 10  # of each kind
_EXCLUDABLE = {"blank": "blank", "duplicate": "duplicates", "in train and val": "duplicates"}


def parser() -> Parser:
    parser = Parser("check", __doc__)
    parser.add_argument("path", metavar="PATH", nargs="?", help="a manifest, folder, glob or store")
    parser.data_option(required=False)
    parser.option("report", "write a web page with plots and thumbnails", metavar="FILE", type=Path)
    parser.option("json", "print the report as JSON", action="store_true")
    parser.option(
        "write-exclude", "list the files with errors, for exclude=", metavar="FILE", type=Path
    )
    parser.option(
        "exclude-also",
        "list these too. Of duplicates, the largest or the held-out one is kept.",
        choices=["blank", "duplicates"],
        nargs="+",
        action="extend",
        default=[],
    )
    parser.option(
        "stage", "the stage to check, of data that has several", type=natural, metavar="N"
    )
    return parser


def main(args: list[str]) -> None:
    options = parser().parse(args)
    if options.path is None and options.data is None:
        raise DataError("Give a PATH, or --data CONFIG.")
    if options.exclude_also and not options.write_exclude:
        raise DataError("--exclude-also adds to a list. Name that with --write-exclude FILE.")
    from datamodules.commands.configs import open_data
    from datamodules.datasets.store import StoreOptions
    from datamodules.sources.exclude import is_list, shortest_names, write_list
    from datamodules.tools.check import check
    from datamodules.tools.report import is_report, render

    given = options.path if options.data is None else options.data
    datasets = open_data(given, options.overrides, held_out_will_do=True).open_stages().datasets
    if options.stage is None and len(datasets) > 1:
        raise DataError(f"The data has {len(datasets)} stages. Choose one with --stage N, from 0.")
    require(
        (options.stage or 0) < len(datasets), "--stage", options.stage, f"below {len(datasets)}"
    )
    dataset = datasets[options.stage or 0]
    source = None
    if options.path and options.data:
        store = StoreOptions(options.path, storage_options=dataset.options.storage_options)
        dataset, source = store.open_dataset(), dataset
    _refuse_to_overwrite(options.report, is_report)
    is_in_use = dataset.options.exclude is not None
    _refuse_to_overwrite(options.write_exclude, lambda path: is_list(path) and not is_in_use)

    survey = check(dataset, source)
    try:
        if options.write_exclude:
            sources = [own.split.source for own in survey.splits.values()]
            names = survey.files_to_exclude(options.exclude_also)
            write_list(options.write_exclude, shortest_names(sources, names))
        if options.report:
            options.report.write_text(render(survey, dataset), encoding="utf-8")
    except OSError as error:
        raise DataError(f"Cannot write {error.filename}: {error.strerror}.") from error
    finally:
        print(
            json.dumps(survey.as_json(), indent=1) if options.json else "\n".join(_as_text(survey))
        )
    if options.report:
        print(f"Wrote {options.report}", file=sys.stderr)
    if survey.errors:
        sys.exit(1)


def _refuse_to_overwrite(path: Path | None, is_replaceable: Callable[[Path], bool]) -> None:
    if path and not path.parent.is_dir():
        raise DataError(f"There is no folder {path.parent} to write {path.name} into.")
    if path and path.exists() and not is_replaceable(path):
        raise DataError(f"{path} exists, and what it holds would be lost. Name a new file.")


def _as_text(survey: "Survey") -> Iterator[str]:
    from datamodules.datasets.crops import describe_crop
    from datamodules.datasets.description import printable

    for name, own in survey.splits.items():
        yield from _split_as_text(printable(name), own)
    if any("prompt words" in own.percentiles() for own in survey.splits.values()):
        yield "To count prompts in your model's tokens, add --data.tokenizer NAME."
    if survey.worst_pooled_crop:
        yield describe_crop(survey.worst_pooled_crop)
    for (severity, kind), problems in survey.by_kind().items():
        shown = problems if severity == "error" else problems[:_WARNINGS_SHOWN]
        yield f"\n{severity}: {kind} ({len(problems)})"
        yield from map(printable, _said_once(survey, shown))
        if len(shown) < len(problems):
            yield f"  ... and {len(problems) - len(shown)} more; --json lists them all."
        if kind in _EXCLUDABLE:
            yield f"  To list them, add --write-exclude FILE --exclude-also {_EXCLUDABLE[kind]}."
    yield f"\nErrors: {survey.errors}. Warnings: {survey.warnings}."


def _said_once(survey: "Survey", problems: list["Problem"]) -> Iterator[str]:
    """What several records have in common, with their names under it."""
    by_remedy: dict[str, list[tuple[str, str]]] = {}
    for problem in problems:
        name = ""
        if problem.split and problem.record is not None:
            name = survey.splits[problem.split].split.source.describe(problem.record, problem.slot)
        if not name or not problem.message.startswith(f"{name}: "):
            yield f"  {problem.message}"
            continue
        cause, _, remedy = problem.message.removeprefix(f"{name}: ").partition(". ")
        by_remedy.setdefault(remedy, []).append((name, cause.removesuffix(".")))
    for remedy, records in by_remedy.items():
        if len(records) == 1:
            yield f"  {records[0][0]}: {records[0][1]}. {remedy}".rstrip()
        elif len(causes := {cause for _, cause in records}) == 1:
            yield f"  Each of these: {causes.pop()}. {remedy}".rstrip()
            yield from (f"    {name}" for name, _ in records)
        else:
            yield from (f"  {name}: {cause}." for name, cause in records)
            yield from [f"  {remedy}"] * bool(remedy)


def _split_as_text(name: str, own: "SplitSurvey") -> Iterator[str]:
    from datamodules.datasets.description import describe_split, details_of
    from datamodules.tools.survey import PERCENTILES

    yield f"{name}: {describe_split(own.split)}"
    yield from (f"  {line}" for line in details_of(own.split.account))
    if table := own.percentiles():
        yield f"  {'percentile':14}" + "".join(f"{level:>7}" for level in PERCENTILES)
    for measure, values in table.items():
        yield f"  {measure:14}" + "".join(f"{value:>7}" for value in values.values())
    yield ""
