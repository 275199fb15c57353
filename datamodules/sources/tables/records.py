"""The one step from any layout's rows to the records of an index."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.sources.fields import LOSER, SINGLE, WINNER
from datamodules.sources.keys import hashes_of
from datamodules.sources.reading import ReadContext
from datamodules.sources.tables.captions import captions_of, texts_by_column, weighted_captions
from datamodules.sources.tables.cells import (
    LIST,
    NULL,
    OBJECT,
    TEXT,
    UNTYPED,
    Cells,
    as_mask,
    cells_of,
)
from datamodules.sources.tables.columns import Columns
from datamodules.sources.tables.extra_columns import extra_cells
from datamodules.sources.tables.images import extra_images, images_in, references_of
from datamodules.sources.tables.numbers import stated_sizes
from datamodules.sources.tables.pairs import (
    labelled_pairs,
    listed_candidates,
    ranked_pairs,
    ranks_of,
)
from datamodules.sources.tables.rows import IMAGE, LABEL, MEMBER_KEY, REPEATS, Rows
from datamodules.sources.tables.unused import UnusedImages
from datamodules.sources.wanted import SOURCE_FILE, SOURCE_ROW

# The index's columns are "number", "captions", "split", "label", "repeats", "member_key" and
# "references"; "image0" and "image1" for the targets; and these for what the user wants besides.
CELLS, EXTRA_IMAGE, WEIGHTS = "cells of ", "extra image ", "weights"


def records_of(batches: Iterable[Rows], context: ReadContext) -> Iterator[pa.RecordBatch]:
    reader = None
    for rows in filter(len, batches):
        reader = reader or _Reader(rows, context)
        yield from reader.read(rows)
    if reader:
        yield from reader.finish()


class _Reader:
    def __init__(self, first: Rows, context: ReadContext) -> None:
        self._context, self._columns = context, Columns(first, context)
        self._unused, self._rows_before = UnusedImages(self._columns), 0
        # Of rankings with a row for each image, whose rivals may come later.
        self._candidates: list[tuple[pa.RecordBatch, np.ndarray, np.ndarray]] = []
        info, shape = context.info, self._columns.shape
        info.targets = {"prompts": [], "images with text": [SINGLE]}.get(shape, [WINNER, LOSER])
        info.extra_images = {image.name: image.is_mask for image in context.options.wanted.images}
        if IMAGE not in first.names:
            info.layout += f": {shape}"
        if context.options.layout == "uncaptioned" and "no captions" not in info.layout:
            info.layout += ", no captions"

    def read(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        columns, count = self._columns, len(rows)
        columns.begin(rows)
        if columns.shape != "prompts":
            self._unused.look_at(rows)
        if columns.shape == "prompts":
            yield self._records(rows, [])
        elif columns.shape == "images with text":
            rows = self._downloaded(rows)
            yield self._records(rows, [self._first_image(rows, "img_path")])
        elif columns.shape == "pairs":
            losers = images_in(rows, columns, columns.names["img_path_lose"])
            yield self._records(rows, [self._first_image(rows, "img_path_win"), losers])
        elif columns.shape == "Pick-a-Pic":
            yield self._records(*labelled_pairs(rows, columns))
        else:
            yield from self._ranked(rows)
        self._rows_before += count

    def finish(self) -> Iterator[pa.RecordBatch]:
        self._columns.finish()
        self._unused.report()
        if self._candidates:
            batches, ranks, rankings = zip(*self._candidates, strict=True)
            self._context.info.rankings = np.unique(np.concatenate(rankings)).tolist()
            for candidates in pa.Table.from_batches(batches).combine_chunks().to_batches():
                yield from ranked_pairs(
                    candidates, np.concatenate(ranks), np.concatenate(rankings), self._context
                )

    def _first_image(self, rows: Rows, field: str) -> pa.StructArray:
        name, sizes = self._columns.names[field], stated_sizes(rows, self._columns)
        return images_in(rows, self._columns, name, sizes=sizes, needs_size=True)

    def _downloaded(self, rows: Rows) -> Rows:
        """Without the rows that img2dataset has marked as failed."""
        if (status := rows.column("status")) is None:
            return rows
        images = self._columns.field(rows, "img_path")
        is_empty = images.are(NULL) | as_mask(pc.equal(pc.utf8_trim_whitespace(images.text()), ""))
        has_failed = is_empty & status.are(TEXT, UNTYPED)
        has_failed &= as_mask(pc.not_equal(status.text(), "success"))
        self._context.leave_out("whose download failed", rows.numbers[has_failed])
        return rows.take(np.flatnonzero(~has_failed))

    def _ranked(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        columns, is_preference = self._columns, self._columns.shape == "preferences"
        has_list = columns.field(rows, "img_path").are(LIST) | is_preference
        if has_list.any():
            field = "human_preference" if is_preference else "rank"
            lists, images, ranks = listed_candidates(
                rows.take(has_list.nonzero()[0]), columns, field
            )
            yield from ranked_pairs(
                self._records(lists, [images]), ranks, lists.places, self._context
            )

        rows = rows.take(np.flatnonzero(~has_list))
        ranks = ranks_of(rows, columns, "rank")
        self._context.leave_out("unlabelled", rows.numbers[np.isnan(ranks)])
        if rows := rows.take(np.flatnonzero(~np.isnan(ranks))):
            records = self._records(rows, [self._first_image(rows, "img_path")])
            self._candidates.append(
                (records, ranks[~np.isnan(ranks)], self._rankings(rows, records))
            )

    def _rankings(self, rows: Rows, records: pa.RecordBatch) -> np.ndarray:
        """A hash that the rows of one ranking share."""
        ids, prompts = self._columns.field(rows, "prompt_id").text(), records["captions"]
        if self._context.options.wanted.prompts:  # the other columns may describe each image
            common = self._columns.named(rows, "prompt").text()
            prompt = pc.coalesce(ids, common, pc.list_element(prompts, 0))
        else:
            prompt = pc.binary_join(prompts, "\0")
        return hashes_of(pc.binary_join_element_wise(ids.fill_null(""), prompt, "\0"))

    def _records(self, rows: Rows, targets: list[pa.StructArray]) -> pa.RecordBatch:
        columns, wanted = self._columns, self._context.options.wanted
        split, labels = columns.named(rows, "split"), columns.named(rows, LABEL).text()
        index = {
            "number": pa.array(rows.numbers, pa.int64()),
            "split": pc.if_else(split.are(TEXT, UNTYPED), split.text(), None),  # a number is a fold
            "label": labels.cast(pa.int32()).fill_null(-1),
            "repeats": columns.named(rows, REPEATS).text().cast(pa.int32()).fill_null(1),
            "member_key": columns.named(rows, MEMBER_KEY).text(),
        }
        if wanted.prompts:
            names, weights = zip(*wanted.prompts, strict=True)
            texts = list(map(texts_by_column(rows, columns), names))
            index["captions"], index[WEIGHTS] = weighted_captions(len(rows), weights, texts)
        else:
            index["captions"] = captions_of(rows, columns)
        index |= {CELLS + name: self._extra_cells(rows, name) for name in wanted.columns}
        if targets:
            index["references"] = references_of(rows, columns, targets[0])
        for extra in wanted.images:
            index[EXTRA_IMAGE + extra.name] = extra_images(rows, columns, extra, targets[0])
        return pa.record_batch(index | {f"image{n}": images for n, images in enumerate(targets)})

    def _extra_cells(self, rows: Rows, name: str) -> pa.StructArray:
        context, cells = self._context, self._cells(rows, name)

        def where(at: int) -> str:
            if context.info.unit:
                return context.where(rows.numbers[at])
            image = rows.row(at)[IMAGE]
            return f"{context.name}, {getattr(image, 'path', image)}"

        try:
            kinds = context.info.kinds.setdefault(name, {})
            return extra_cells(cells, kinds, where, context.info.has_decimal_commas)
        except TypeError as error:
            raise DataError(f'{context.name}: "{name}" {error}. Leave that column out.') from None

    def _cells(self, rows: Rows, name: str) -> Cells:
        cells = rows.column(name)
        if cells is None and name == SOURCE_ROW:
            return cells_of(pa.array(rows.places + self._rows_before))
        if cells is None and name == SOURCE_FILE:
            return cells_of(pa.repeat(self._context.name, len(rows)))
        if cells is not None and not rows.is_table and _may_be_altered(cells, name):
            rows = rows.as_written()
        return self._columns.named(rows, name)


def _may_be_altered(cells: Cells, name: str) -> bool:
    """Arrow's JSON parser rounds long numbers, and gives all objects the same fields and types."""
    numbers = cells.typed_numbers()
    if numbers is None or pa.types.is_integer(numbers.type):
        return bool(cells.are(LIST, OBJECT).any())
    is_whole = "." in name and pc.all(pc.equal(numbers, pc.floor(numbers))).as_py()
    return bool(is_whole) or (pc.max(pc.abs(numbers)).as_py() or 0) >= 2**53
