"""What images and prompt lists share: captions that are read from tables, and tokenized live."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any

from datamodules.datasets.base import Dataset, Options
from datamodules.datasets.options import with_options
from datamodules.datasets.selection import SourceSplits
from datamodules.datasets.split import Split
from datamodules.errors import DataError, require
from datamodules.io.limits import Limits
from datamodules.load.batch import is_batch_key
from datamodules.load.transforms import PromptTransform, load_transform
from datamodules.sources.filters import parse_filters
from datamodules.sources.reading import ReadOptions
from datamodules.sources.table import TableSource, column_fields
from datamodules.sources.tables.names import chosen_columns
from datamodules.sources.wanted import Wanted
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
class TableOptions(PromptOptions):
    """For data that has columns.

    Args:
        columns: Unusual column names, such as {"prompt": "alt_text"}.
        extra_columns: Columns to pass on to the batch: a list, or {batch key: column}.
        filters: Conditions that a record must meet, such as [["aesthetic", ">", 5]].
        limits: Ceilings to change, such as pixels or line_bytes.
    """

    _: KW_ONLY
    columns: dict[str, str] | None = None
    extra_columns: list[str] | dict[str, str] | None = None
    filters: list[Any] | None = None
    limits: dict[str, int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _by_key(self.extra_columns)
        parse_filters(self.filters)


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


class TableDataset(PromptDataset):
    options: TableOptions

    def _read_options(self, split: str, own_columns: Sequence[str] = ()) -> ReadOptions:
        """Filters on `own_columns` need nothing from the table."""
        options = self.options
        filtered = {each.column for own in parse_filters(options.filters) for each in own}
        wanted = {*_by_key(options.extra_columns).values(), *filtered - set(own_columns)}
        return ReadOptions(
            split=split,
            columns=chosen_columns(options.columns),
            limits=Limits.parse(options.limits),
            wanted=Wanted(tuple(sorted(wanted))),
            storage=self._storage,
            filtered=frozenset(filtered),
        )

    def complete(self, splits: SourceSplits) -> None:
        """Only records that are used need a value in each extra column."""
        used = [split for split in splits if split]
        fields = column_fields(_by_key(self.options.extra_columns), _tables_of(used))
        for split, source in zip(used, _tables_of(used), strict=True):
            source.declare_columns(fields, split.records.indices)


def _tables_of(splits: list[Split]) -> list[TableSource]:
    return [split.source for split in splits if isinstance(split.source, TableSource)]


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
