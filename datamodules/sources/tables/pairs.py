"""Preference pairs from labels and from rankings."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from datamodules.io.limits import check_record_count
from datamodules.sources.reading import ReadContext
from datamodules.sources.tables.cells import LIST, NULL, Cells
from datamodules.sources.tables.columns import Columns
from datamodules.sources.tables.images import either, images_in, places_in_lists
from datamodules.sources.tables.numbers import scores
from datamodules.sources.tables.rows import ROWS_AT_ONCE, Rows


def labelled_pairs(rows: Rows, columns: Columns) -> tuple[Rows, list[pa.StructArray]]:
    """Pick-a-Pic's: (the rows that have a winner, [winners, losers])."""
    fields = ("label_0", "label_1", "has_label", "are_different")
    first, second, has_label, are_different = (scores(rows, columns, field) for field in fields)
    has_second = ~np.isnan(second)
    second = second if "label_1" in columns.names else 1 - first
    is_undecided = ~(((first == 1) & (second == 0)) | ((first == 0) & (second == 1)))
    faults = [
        (has_label == 0) | ~(first >= 0),
        are_different == 0,
        is_undecided & ~has_second & (first != 0.5),
        is_undecided,
    ]
    reasons = np.select(faults, ["unlabelled", "identical", "unlabelled", "tied"], "")
    for reason in filter(None, dict.fromkeys(reasons.tolist())):
        columns.context.leave_out(reason, rows.numbers[reasons == reason])
    rows, first_wins = rows.take(np.flatnonzero(reasons == "")), first[reasons == ""] == 1

    def images(is_first: np.ndarray, needs_size: bool) -> pa.StructArray:
        sides = (
            images_in(rows.take(np.flatnonzero(at)), columns, name, needs_size=needs_size)
            for at, name in (
                (is_first, columns.names["jpg_0"]),
                (~is_first, columns.names["jpg_1"]),
            )
        )
        return either(is_first, *sides)

    return rows, [images(first_wins, True), images(~first_wins, False)]


def ranks_of(rows: Rows, columns: Columns, field: str, cells: Cells | None = None) -> np.ndarray:
    """The lower wins. NaN is an image that was not ranked, as one with a negative rank is."""
    values = scores(rows, columns, field, cells)
    return np.where(values < 0, np.nan, values) if field == "rank" else -values


def listed_candidates(
    rows: Rows, columns: Columns, field: str
) -> tuple[Rows, pa.StructArray, np.ndarray]:
    """For rows with a list of images and one of scores: (each image's row, the images, ranks)."""
    name, cells = columns.names["img_path"], columns.field(rows, field)
    unlabelled = rows.numbers[cells.types == NULL]
    rows = rows.take(np.flatnonzero(cells.types != NULL))
    cells, images = columns.field(rows, field), columns.named(rows, name)
    (parents, items), (image_parents, image_items) = cells.items(), images.items()
    counts = [np.bincount(own, minlength=len(rows)) for own in (parents, image_parents)]
    for at in np.flatnonzero(
        ~(cells.are(LIST) & images.are(LIST)) | (counts[0] != counts[1])
    ).tolist():
        wanted = "a list with one number for each image"
        raise columns.wrong(rows, at, columns.names[field], cells.values()[at], wanted)

    ranks = ranks_of(rows.take(parents), columns, field, items)
    ranked = np.flatnonzero(~np.isnan(ranks))
    has_none = np.bincount(parents[ranked], minlength=len(rows)) == 0
    columns.context.leave_out("unlabelled", [*unlabelled, *rows.numbers[has_none]])
    chosen = (image_items.take(ranked), places_in_lists(parents, images)[ranked])
    rows = rows.take(parents[ranked])
    return rows, images_in(rows, columns, name, chosen, needs_size=True), ranks[ranked]


def ranked_pairs(
    candidates: pa.RecordBatch, ranks: np.ndarray, rankings: np.ndarray, context: ReadContext
) -> Iterator[pa.RecordBatch]:
    """Every two candidates of one ranking and of different rank, in the order of their rows."""
    _, firsts, ranking_of, sizes = np.unique(rankings, True, True, True)
    check_record_count(context.name, int((sizes * (sizes - 1) // 2).sum()))
    order = np.argsort(firsts[ranking_of], kind="stable")
    first_rows = firsts[ranking_of][order]
    later_rivals = first_rows.searchsorted(first_rows, "right") - np.arange(len(order)) - 1
    numbers = candidates["number"].to_numpy()
    context.leave_out("unlabelled", numbers[np.sort(firsts[sizes == 1])])

    pairs_before = later_rivals.cumsum() - later_rivals
    ends = np.flatnonzero(np.diff(pairs_before // ROWS_AT_ONCE)) + 1
    for places in np.split(np.arange(len(order)), ends):
        one = places.repeat(later_rivals[places])
        other = order[one + 1 + np.arange(len(one)) - one.searchsorted(one)]
        is_tied = ranks[order[one]] == ranks[other]
        context.leave_out("tied", numbers[first_rows[one[is_tied]]])
        one, other = order[one[~is_tied]], other[~is_tied]
        winners = np.where(ranks[one] < ranks[other], one, other)
        losers = candidates["image0"].take(one + other - winners)
        yield candidates.take(winners).append_column("image1", losers)
