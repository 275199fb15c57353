"""Options that a callback changes in the middle of a run.

A resumed run starts with the options that it is given, and the callback's hook may never come
again. So a state lists what was changed, and a resume that lacks those changes is refused.
"""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from datamodules.datasets.base import Options
from datamodules.errors import DataError
from datamodules.io.urls import hide_in_options
from datamodules.modules.hyperparameters import as_plain

_KEY = "changed_options"
_HARMLESS = {"num_workers", "on_data_change", "retry_seconds", "max_bad_fraction"}
_REMEDY = "To train in stages, use StagedDataModule, which resumes at any step."


class OptionWatch:
    """For one fit. Lightning takes changes up only if it reloads its loaders."""

    def __init__(self) -> None:
        self._first: Options | None = None
        self._saved_at_epoch_end: tuple[int, dict[str, Any]] | None = None  # (step, changes)

    def before_loader(self, options: Options, trainer: Trainer) -> None:
        if not trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            return
        self._first = self._first or options.snapshot()
        step, saved = self._saved_at_epoch_end or (None, {})
        if step == trainer.global_step and saved != (changes := self._changes(options)):
            raise DataError(
                f"{', '.join(changes or saved)} was changed after the checkpoint of step {step} "
                f"was saved, so a resume from it would miss the change. {_REMEDY}"
            )

    def added_to(self, state: dict[str, Any], options: Options, step: int) -> dict[str, Any]:
        changes = self._changes(options)
        if state["finished"] and (self._saved_at_epoch_end or (None,))[0] != step:
            self._saved_at_epoch_end = step, changes
        return state | {_KEY: changes} if changes else state

    def _changes(self, options: Options) -> dict[str, Any]:
        names = options.changed_options(self._first) - _HARMLESS if self._first else set()
        return _plain_values(options, sorted(names))


def refuse_without_changes(state: Mapping[str, Any], options: Options) -> None:
    changes = state.get(_KEY, {})
    now = _plain_values(options, [name for name in changes if name in options.option_values()])
    if lacking := [f"{name}={changes[name]!r}" for name in now if now[name] != changes[name]]:
        raise DataError(
            f"The checkpoint's run had changed its options to {', '.join(lacking)}. Give this run "
            f'the same, with on_data_change="continue". {_REMEDY}'
        )


def _plain_values(options: Options, names: list[str]) -> dict[str, Any]:
    return hide_in_options({name: as_plain(options.option_value(name)) for name in names})
