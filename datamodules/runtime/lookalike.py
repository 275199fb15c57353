"""The members of a DataLoader that other libraries read.

XLA's strategy and Lightning's tuner want `dataset`. accelerate's `skip_first_batches` goes further:
it builds a DataLoader of its own from `dataset`, `batch_sampler` and `collate_fn`. Those lead back
to our loader, so its workers do the work, and skipped records are not read.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from torch.utils.data import SequentialSampler

from datamodules.load.batch import Batch
from datamodules.runtime.fetcher import BatchFetcher


class DataLoaderLookalike(ABC):
    prefetch_factor = None
    fetcher: BatchFetcher

    @abstractmethod
    def __len__(self) -> int: ...

    def record_count(self) -> int:
        return self.fetcher.record_count

    @abstractmethod
    def batches(self, skip: int = 0) -> Iterator[Batch]:
        """A pass, without the first `skip` steps of its epoch."""

    def set_epoch(self, epoch: int) -> None:  # noqa: B027
        """Outside training, all epochs are the same."""

    @property
    def sampler(self) -> "_Sampler":
        return _Sampler(self)

    @property
    def dataset(self) -> "_Records":
        return _Records(self)

    @property
    def batch_sampler(self) -> "_Tickets":
        return _Tickets(self)

    @staticmethod
    def collate_fn(batch: Batch) -> Batch:
        return batch


class _Sampler(SequentialSampler):
    """For loops that call `sampler.set_epoch`. `overfit_batches` would replace any other kind."""

    def __init__(self, loader: DataLoaderLookalike) -> None:
        super().__init__(loader)
        self.set_epoch = loader.set_epoch


@dataclass
class _Pass:
    batches: Iterator[Batch] | None = None  # begun at the first step that is not skipped


@dataclass
class _Tickets:
    """One for each step, where a DataLoader has a list of indices."""

    loader: DataLoaderLookalike
    sampler = None

    @property
    def batch_size(self) -> int:
        """DeepSpeed's strategy reads it, for its log."""
        return self.loader.fetcher.batch_size

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[tuple[_Pass, int]]:
        own = _Pass()
        return ((own, step) for step in range(len(self)))


@dataclass
class _Records:
    loader: DataLoaderLookalike

    def __len__(self) -> int:
        return self.loader.record_count()

    def __getitems__(self, ticket: tuple[_Pass, int]) -> Batch:
        own, step = ticket
        own.batches = own.batches or self.loader.batches(skip=step)
        return next(own.batches)
