"""Each row's captions: from its one caption column, or from several with weights."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.sources.tables.cells import LIST, NULL, NUMBER, OBJECT, PICTURE, as_mask
from datamodules.sources.tables.columns import Columns
from datamodules.sources.tables.rows import Rows

TextsByRow = tuple[np.ndarray, pa.StringArray]  # each text's row, ascending, and the texts


def captions_of(rows: Rows, columns: Columns) -> pa.ListArray:
    """A row with none has the empty one."""
    parents, texts = np.zeros(0, int), pa.array([], pa.string())
    if columns.context.options.needs_caption:
        parents, texts = _texts(rows, columns, columns.names["prompt"], nan_is_text=True)
    return _lists(len(rows), parents, [texts], [""])[0]


def weighted_captions(
    count: int, weights: Sequence[float], texts: Sequence[TextsByRow]
) -> list[pa.ListArray]:
    """(captions, their weights). A column's weight is shared among its texts that are not blank."""
    parents, chosen, shares = [], [], []
    for weight, (rows, cells) in zip(weights, texts, strict=True):
        is_used = as_mask(pc.not_equal(pc.utf8_trim_whitespace(cells), ""))
        parents.append(rows[is_used])
        chosen.append(cells.filter(is_used))
        shares.append(weight / np.bincount(parents[-1])[parents[-1]])
    values = [pa.concat_arrays(chosen), pa.array(np.concatenate(shares), pa.float64())]
    return _lists(count, np.concatenate(parents), values, ["", 1.0])


def texts_by_column(rows: Rows, columns: Columns) -> Callable[[str], TextsByRow]:
    return lambda name: _texts(rows, columns, name, nan_is_text=False)


def _texts(rows: Rows, columns: Columns, name: str, nan_is_text: bool) -> TextsByRow:
    parents, items = columns.named(rows, name).items()
    if items.typed_numbers() is not None:
        parents, items = columns.named(rows.as_written(), name).items()
    for at in parents[items.are(LIST, OBJECT, PICTURE)][:1].tolist():
        cell = columns.named(rows, name).values()[at]
        raise columns.wrong(rows, at, name, cell, "text, or a list of texts")
    texts, is_text = items.text(), items.types != NULL
    if items.are(NUMBER).any():
        is_nan = items.are(NUMBER) & as_mask(pc.equal(texts, "NaN"))
        if nan_is_text and is_nan.any():
            note = 'A bare NaN is read as the caption "NaN". If it means none, write null.'
            columns.context.info.account.note(note)
        is_text &= nan_is_text | ~is_nan
    if not is_text.all():
        parents, texts = parents[is_text], texts.filter(is_text)
    if columns.context.options.caption_lines == "alternatives":
        return _lines_of(parents, texts)
    return parents, texts


def _lines_of(parents: np.ndarray, texts: pa.StringArray) -> TextsByRow:
    lines = pc.split_pattern_regex(pc.utf8_trim_whitespace(texts), r"\s*[\r\n]\s*")
    return parents[lines.value_parent_indices().to_numpy()], lines.flatten()


def _lists(
    count: int, parents: np.ndarray, values: list[pa.Array], defaults: list[object]
) -> list[pa.ListArray]:
    """The values by row, with the default for a row that has none."""
    counts = np.bincount(parents, minlength=count)
    lacking = np.flatnonzero(counts == 0)
    if len(lacking) or (np.diff(parents) < 0).any():
        order = np.argsort(np.concatenate([parents, lacking]), kind="stable")
        values = [
            pa.concat_arrays([given, pa.repeat(default, len(lacking))]).take(order)
            for given, default in zip(values, defaults, strict=True)
        ]
    starts = np.append(0, np.maximum(counts, 1).cumsum()).astype(np.int32)
    return [pa.ListArray.from_arrays(starts, column) for column in values]
