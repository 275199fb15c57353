"""Prompts with no images, to sample or to train on."""

from dataclasses import replace
from typing import Any

from datamodules.datasets.base import Dataset
from datamodules.datasets.options import with_options
from datamodules.datasets.selection import SourceSplits
from datamodules.datasets.split import all_records
from datamodules.datasets.text import TableDataset, TableOptions
from datamodules.errors import require
from datamodules.load.readers.prompts import PromptReader
from datamodules.sources.discovery.opening import open_prompts


@with_options
class PromptListOptions(TableOptions):
    """Prompts alone.

    Args:
        prompts: A list of them, a text file with one on each line, or a table.
    """

    prompts: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.exclude is None, "exclude", self.exclude, "left out: prompts have no files")

    def open_dataset(self) -> Dataset:
        return PromptListDataset(self)


class PromptListDataset(TableDataset):
    options: PromptListOptions
    evaluates_on_everything, filters_on_sizes = True, False

    def open_splits(self) -> SourceSplits:
        reading = replace(self._read_options("prompts"), prompts_only=True)
        source = open_prompts(self.options.prompts, reading)
        self._join_and_filter(source)
        reader = PromptReader(source, self.prompt_tokenizer)
        split = self._split(reader, all_records(source), prompt_transform=self._prompt_transform)
        return SourceSplits(split)
