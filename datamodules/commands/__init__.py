"""The `t2i` command. Each sub-command is a module with `main(args)`, imported only when used."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from datamodules.errors import DataError, nearest
from datamodules.io.urls import hide_in_text

COMMANDS = {
    "train": "train a model on any source, by config",
    "validate": "score a model on the validation data, with the same config",
    "test": "score a model on the test data",
    "predict": "run a model's predict step, as on a list of prompts",
    "demo": "draw a small data set in each layout",
    "check": "load every record, and list the problems",
    "plan": "show what an epoch feeds any number of ranks, without decoding",
    "preview": "draw the batch of any step as a contact sheet",
    "pack": "store latents, tokens, embeddings or pixels for fast training",
}

STAGES = ("validate", "test", "predict")


def main(args: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if args is None else args) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: t2i COMMAND [--help] ...\n")
        print("\n".join(f"  {command:10}{summary}" for command, summary in COMMANDS.items()))
        return
    if name not in COMMANDS:
        hint = nearest(name, COMMANDS) or ", ".join(COMMANDS)
        sys.exit(f't2i: error: there is no command "{name}". Try {hint}.')
    _report_plainly()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for the user's classes, as with `python -m`
    try:
        if name in STAGES:
            import_module(f"{__name__}.evaluate").evaluate(name, rest)
        else:
            import_module(f"{__name__}.{name}").main(rest)
    except ValueError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, DataError):  # jsonargparse wraps what __init__ raises
            cause = cause.__cause__
        if cause is None or os.environ.get("T2I_TRACEBACK"):
            raise
        message = f"t2i {name}: error: {hide_in_text(str(cause))}"
        if option := re.search(
            r"(?<![\w.])(image_root|(columns|limits|exclude|layout|web_links)(?==))", message
        ):
            message += f" As a flag, that is --data.{option[0]} VALUE."
        sys.exit(message)


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def _report_plainly() -> None:
    """This package's logs and warnings are for the user, so they come without a source line."""
    for log in map(logging.getLogger, ("datamodules", "t2i_tokenizers")):
        if not any(isinstance(handler, _Printer) for handler in log.handlers):
            log.addHandler(_Printer())
            log.setLevel(logging.INFO)
            log.propagate = False
    usual, package = warnings.formatwarning, os.path.dirname(os.path.dirname(__file__))

    def format_warning(message: Any, category: Any, filename: str, *rest: Any, **named: Any) -> str:
        ours = filename.startswith(package)
        return (
            f"\nWarning: {message}\n"
            if ours
            else usual(message, category, filename, *rest, **named)
        )

    warnings.formatwarning = format_warning
