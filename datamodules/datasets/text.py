"""What images, prompt lists and stores share: columns, and captions that are tokenized live."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any

from datamodules.datasets.base import Dataset, Options
from datamodules.datasets.options import with_options
from datamodules.datasets.selection import SourceSplits
from datamodules.errors import DataError, require
from datamodules.io.limits import Limits
from datamodules.load.batch import is_batch_key
from datamodules.load.transforms import PromptTransform, load_transform
from datamodules.sources.filters import parse_filters
from datamodules.sources.joins import (
    SideTable,
    join_all,
    left_to_the_data,
    parse_joins,
    side_tables,
)
from datamodules.sources.reading import ReadOptions
from datamodules.sources.tables.names import chosen_columns
from datamodules.sources.wanted import SOURCE_KEY, Wanted, parse_prompt_columns
from datamodules.sources.with_columns import SIDES, SourceWithColumns, column_fields
from t2i_tokenizers.prompts import PromptTokenizer


@with_options
class PromptOptions(Options):
    """For data whose prompts are changed or tokenized as they are loaded.

    Args:
        prompt_transform: A function (prompt, context) -> str, or its path. It runs before dropout.
        tokenizer: A hub name, a folder, "byt5", a transformers tokenizer or a PromptTokenizer.
        max_length: Tokens in a prompt. By default 77, or the PromptTokenizer's own.
    """

    _: KW_ONLY
    prompt_transform: Any = None
    tokenizer: Any = None
    max_length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.tokenizer, PromptTokenizer):
            own = self.tokenizer.max_length
            wanted = f"left out, or the PromptTokenizer's own {own}"
            require(self.max_length in (None, own), "max_length", self.max_length, wanted)


@with_options
class ColumnOptions(PromptOptions):
    """For data that has columns.

    Args:
        join: A side table's columns, as {"table": PATH, "key": COLUMN}, or a list of those.
        prompt_columns: Caption columns to choose among, as {column: weight}.
        extra_columns: Columns to pass on to the batch: a list, or {batch key: column}.
        filters: Conditions that a record must meet, such as [["aesthetic", ">", 5]].
    """

    _: KW_ONLY
    join: dict[str, Any] | list[dict[str, Any]] | None = None
    prompt_columns: dict[str, float] | None = None
    extra_columns: list[str] | dict[str, str] | None = None
    filters: list[Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _by_key(self.extra_columns)
        parse_filters(self.filters)
        parse_joins(self.join)
        parse_prompt_columns(self.prompt_columns)


@with_options
class TableOptions(ColumnOptions):
    """For data that is read from tables.

    Args:
        columns: Unusual column names, such as {"prompt": "alt_text"}.
        limits: Ceilings to change, such as pixels or line_bytes.
    """

    _: KW_ONLY
    columns: dict[str, str] | None = None
    limits: dict[str, int] | None = None


class PromptDataset(Dataset):
    options: PromptOptions

    @cached_property
    def prompt_tokenizer(self) -> PromptTokenizer | None:
        tokenizer, length = self.options.tokenizer, self.options.max_length
        if tokenizer is None or isinstance(tokenizer, PromptTokenizer):
            return tokenizer
        return PromptTokenizer(tokenizer, 77 if length is None else length)

    @cached_property
    def _prompt_transform(self) -> PromptTransform | None:
        return load_transform(self.options.prompt_transform, "prompt_transform")


class ColumnDataset(PromptDataset):
    options: ColumnOptions
    filters_on_sizes = True  # whether a filter's "height" and "width" are the image's own

    @cached_property
    def _filtered(self) -> frozenset[str]:
        return frozenset(own.column for each in parse_filters(self.options.filters) for own in each)

    @cached_property
    def _wanted(self) -> Wanted:
        """Of the records and of any side tables."""
        options = self.options
        columns = {*_by_key(options.extra_columns).values()}
        columns |= self._filtered - set(SIDES if self.filters_on_sizes else ())
        columns |= {name for name in (options.repeats, options.balance) if isinstance(name, str)}
        return Wanted(tuple(sorted(columns)), prompts=parse_prompt_columns(options.prompt_columns))

    @cached_property
    def _side_tables(self) -> list[SideTable]:
        limits = Limits.parse(self.options.option_values().get("limits"))
        reading = ReadOptions(limits=limits, storage=self._storage)
        return side_tables(parse_joins(self.options.join), self._wanted, reading)

    @property
    def _wanted_of_records(self) -> Wanted:
        return left_to_the_data(self._wanted, self._side_tables, [SOURCE_KEY])

    def _join_and_filter(self, source: SourceWithColumns) -> None:
        join_all(source, self._side_tables, self._wanted.prompts)
        source.apply(parse_filters(self.options.filters))

    def complete(self, splits: SourceSplits) -> None:
        """Only records that are used need a value in each extra column."""
        used = [split for split in splits if split]
        sources = [split.source for split in used if isinstance(split.source, SourceWithColumns)]
        fields = column_fields(_by_key(self.options.extra_columns), sources)
        for split, source in zip(used, sources, strict=True):
            source.declare_columns(fields, split.records.indices)


class TableDataset(ColumnDataset):
    options: TableOptions

    def _read_options(self, split: str) -> ReadOptions:
        return ReadOptions(
            split=split,
            columns=chosen_columns(self.options.columns),
            limits=Limits.parse(self.options.limits),
            wanted=self._wanted_of_records,
            storage=self._storage,
            filtered=self._filtered,
        )


def _by_key(given: Any) -> dict[str, str]:
    """{batch key: column}."""
    is_list = isinstance(given, Sequence) and not isinstance(given, str)
    names = [*given, *given.values()] if isinstance(given, Mapping) else given if is_list else [0]
    is_sound = given is None or all(isinstance(name, str) and name for name in names)
    require(is_sound, "extra_columns", given, "a list of columns, or {batch key: column}")
    columns = {name: name for name in given} if is_list else dict(given or {})
    for key in filter(is_batch_key, columns):
        raise DataError(
            f'extra_columns: "{key}" is a key of this package\'s batches. Give it another, as in '
            f'extra_columns={{"my_{key}": "{columns[key]}"}}.'
        )
    return columns
