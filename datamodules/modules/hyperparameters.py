"""Options as the plain values that loggers and checkpoints can hold."""

import os
import re
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from omegaconf import OmegaConf

from datamodules.datasets.options import HasOptions, is_container
from datamodules.errors import DataError
from datamodules.load.captions import CaptionAugmenter

_LEFT_OUT = re.compile(r"<not saved: (\w+)>")


def as_plain(value: Any) -> Any:
    """What `torch.load(weights_only=True)` reads. Any other object leaves only its type's name."""
    if isinstance(value, HasOptions):
        arguments = as_plain(value.option_values())
        return {"class_path": f"datamodules.{type(value).__name__}", "init_args": arguments}
    if type(value) is CaptionAugmenter:
        return {"class_path": "datamodules.CaptionAugmenter", "init_args": as_plain(vars(value))}
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    if is_container(value) and isinstance(value, dict):
        return {as_plain(key): as_plain(item) for key, item in value.items()}
    if is_container(value):
        return list(map(as_plain, value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, str | os.PathLike):
        return str(value)
    return f"<not saved: {type(value).__name__}>"


def refuse_left_out(options: Mapping[str, object]) -> None:
    """For options that may have come back from a checkpoint."""
    for name, value in options.items():
        if kind := _left_out(value):
            raise DataError(
                f"The checkpoint does not hold {name}, since a {kind} is no plain value. Pass it "
                f"again: load_from_checkpoint(path, {name}=...)."
            )


def _left_out(value: object) -> str | None:
    if isinstance(value, list | dict) and is_container(value):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(_left_out, items)), None)
    match = _LEFT_OUT.fullmatch(value) if isinstance(value, str) else None
    return match[1] if match else None
