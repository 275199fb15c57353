"""Finds a file's columns in each batch of its rows, and objects to one that is named and absent."""

import numpy as np

from datamodules.errors import DataError, nearest
from datamodules.sources.reading import ReadContext
from datamodules.sources.tables.cells import NULL, Cells, no_cells
from datamodules.sources.tables.names import (
    SHAPES,
    choose_shape,
    listed,
    needed_column,
    no_column,
    usual_column,
)
from datamodules.sources.tables.rows import CAPTIONS, IMAGE, Rows, find_name, plain
from datamodules.sources.wanted import SOURCE_FILE, SOURCE_ROW


class Columns:
    """The first row decides what the file holds, and which columns it must have."""

    def __init__(self, first: Rows, context: ReadContext) -> None:
        self.context, options, wanted = context, context.options, context.options.wanted
        self._of_images = {plain(own.column) for own in wanted.all_images if own.column}
        self._of_images |= {plain(options.columns.get("ref_img_path") or "?")}
        row = {n: cell for n, cell in first.row(0).items() if plain(n) not in self._of_images}
        found = {"img_path": IMAGE, "prompt": CAPTIONS}
        self._needed = {field: name for field, name in found.items() if name in row}
        try:
            self.shape = "images with text" if IMAGE in row else choose_shape(row, options)
            needed, self._optional = (fields.split() for fields in SHAPES[self.shape])
            for field in needed:
                if field not in self._needed and (field != "prompt" or options.needs_caption):
                    chosen = options.columns.get(field)
                    whole = row if chosen is None else first.row(0)
                    self._needed[field] = needed_column(whole, field, chosen, self._needed)
        except DataError as error:
            raise type(error)(context.error(first.numbers[0], str(error))) from None
        self._refuse_idle_choices([*self._needed, *self._optional])
        self.names = self._needed  # of each field's column, in the present batch
        chosen_ones = (options.columns.get(field) for field in self._optional)
        self._unseen = {*wanted.all_columns, *filter(None, chosen_ones)} - {SOURCE_FILE, SOURCE_ROW}
        self._offered: dict[str, None] = {}

    def begin(self, rows: Rows) -> None:
        """Looks at the columns of the next batch."""
        self._offered |= dict.fromkeys(rows.names)
        self._unseen = {name for name in self._unseen if rows.column(name) is None}
        if rows.is_table:
            self.finish()
        else:
            self._check_needed(rows)
        self.names = self._needed | self._optional_names(rows)

    def field(self, rows: Rows, field: str) -> Cells:
        return self.named(rows, self.names[field]) if field in self.names else no_cells(len(rows))

    def named(self, rows: Rows, name: str) -> Cells:
        return rows.column(name) or no_cells(len(rows))

    def needed(self, rows: Rows, name: str) -> Cells:
        """A column that the user has named, and that every record must have."""
        if (cells := rows.column(name)) is not None:
            return cells
        found = listed([close] if (close := nearest(name, self._offered)) else self._offered)
        message = f'no "{name}" (found {found}). Correct the name, or add it.'
        if IMAGE in rows.names and not self.context.find_members:
            message = (
                f'a folder of images has no column "{name}". Give extra_images a pattern, such as '
                '{"pattern": "../masks/{stem}.png"}.'
            )
        raise self.context.error(rows.numbers[0], message)

    def finish(self) -> None:
        """Shards may differ in their numbered references, so the source looks at those."""
        references = {reference.column for reference in self.context.options.wanted.references}
        self.context.info.absent_references = sorted(self._unseen & references)
        for name in sorted(self._unseen - references):
            close = nearest(name, self._offered)
            raise DataError(
                f'{self.context.name}: no column "{name}" (found '
                f"{listed([close] if close else self._offered)}). Correct the name, add it, or "
                "join a table that has it."
            )

    def wrong(self, rows: Rows, at: int, name: str, value: object, wanted: str) -> DataError:
        message = (
            f'"{name}" is {repr(value)[:80]}, but must be {wanted}. Mend or remove the record.'
        )
        return self.context.error(rows.numbers[at], message)

    def _optional_names(self, rows: Rows) -> dict[str, str]:
        options, names = self.context.options, {}
        # Outside pairs, a mere "ref" could be anything.
        ignored = self._of_images | ({"ref"} if self.shape == "images with text" else set())
        first = rows.row(0) if not rows.is_table else {}
        free = {name: first.get(name) for name in rows.names if plain(name) not in ignored}
        for field in self._optional:
            if field in options.columns:
                names[field] = options.columns[field]
            elif IMAGE not in free or field == "ref_img_path":  # JSON may state a former size
                try:
                    names[field] = usual_column(free, field) or ""
                except DataError as error:
                    raise self.context.error(rows.numbers[0], str(error)) from None
        if options.wanted.references or any(own.name == "ref" for own in options.wanted.images):
            names.pop("ref_img_path", None)
        return {field: name for field, name in names.items() if name}

    def _check_needed(self, rows: Rows) -> None:
        for field, name in self._needed.items():
            for at in np.flatnonzero(self.named(rows, name).types == NULL).tolist():
                if find_name(row := rows.row(at), name) is None:
                    cause = no_column(row, field, name, self._needed)
                    raise self.context.error(rows.numbers[at], str(cause))

    def _refuse_idle_choices(self, fields: list[str]) -> None:
        for field, name in self.context.options.columns.items():
            if name and field not in fields:
                cause = f"its records ({self.shape}) have no such field"
                if field == "prompt":
                    cause = 'prompt_columns or layout="uncaptioned" decides the captions'
                raise DataError(
                    f'{self.context.name}: columns names "{field}", but {cause}. Leave that out.'
                )
