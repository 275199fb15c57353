"""Turns the short forms that `t2i train` takes into arguments for LightningCLI."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from datamodules.commands.configs import section_for
from datamodules.commands.options import split_overrides
from datamodules.errors import DataError
from datamodules.io.files.configs import find_config, read_config

_PATTERN = re.compile(r"[^{]*[/*].*|[^:]*\{\w+(\.\.|,)[^:]*")  # or any path with a slash
_NO_CLASS = re.compile(r"(?!null$)[a-z0-9_-]+|[\w.-]+\.(jsonl?|[ct]sv|txt|parquet|arrow|tar)")


def expand(args: list[str]) -> list[str]:
    """The arguments with configs found, after the demo's model and data if they name none."""
    resolved, given = [], set()
    args, overrides = split_overrides(args)  # those go last, since they need a class to apply to
    for option, value in _options(args):
        if value and option in ("--config", "-c"):
            path = find_config(value, may_be_data=False) or Path(value)
            given |= set(read_config(path))
            if "class_path" in given:
                raise DataError(f"{path} is the config of one class. Give it to --data or --model.")
            value = str(path)
        elif value and option == "--data":
            value, replaces = _data_argument(value, overrides)
            resolved += ["--data=null"] * replaces  # or the earlier source's settings would linger
        elif value and option == "--model" and value.endswith(".py"):
            raise DataError(f"--model takes a class, as in {Path(value).stem}.MyModel, not a file.")
        given.add(option.removeprefix("--"))
        resolved += [option] if value is None else [option, value]
    resolved += overrides
    if "model" not in given:
        return ["--config", str(find_config("configs/flow.yaml")), *resolved]
    if "data" not in given and overrides:
        return ["--data", str(find_config("configs/data/image_text.yaml")), *resolved]
    return resolved


def _data_argument(value: str, overrides: list[str]) -> tuple[str, bool]:
    """What to give the parser for a config, the data itself or a class; and if that is a source."""
    if path := find_config(value):
        return str(path), "class_path" in read_config(path)
    if os.path.exists(value) or _PATTERN.fullmatch(value) or _NO_CLASS.fullmatch(value):
        return json.dumps(section_for(value, overrides)), True
    return value, False


def _options(args: list[str]) -> Iterator[tuple[str, str | None]]:
    words = iter(args)
    for word in words:
        option, equals, value = word.partition("=")
        if option in ("--config", "-c", "--data", "--model"):
            yield option, value if equals else next(words, None)
        else:
            yield word, None
