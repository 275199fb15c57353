"""Command-line parsing that the sub-commands share. It imports nothing heavy."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from datamodules.errors import DataError, nearest


class ShortErrors:
    """For a parser: errors without the usage text, and with the nearest spelling."""

    def error(self, message: str, *_: Any) -> NoReturn:
        unknown = re.search(r"nrecognized arguments?: (--[\w.+-]+)", message)
        options = self._option_string_actions  # type: ignore[attr-defined]
        if unknown and (hint := nearest(unknown[1], options)):
            message = f"there is no option {unknown[1]}. Did you mean {hint}?"
        elif unknown and "--data" in options:
            message = f"there is no option {unknown[1]}. The data's are --data.NAME VALUE."
        raise DataError(message)


class Parser(ShortErrors, argparse.ArgumentParser):
    """A sub-command's options. Each can be spelt with hyphens or with underscores."""

    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(f"t2i {name}", description=description, allow_abbrev=False)

    def option(self, name: str, help: str, **settings: Any) -> None:
        spellings = dict.fromkeys(["--" + name, "--" + name.replace("-", "_")])
        self.add_argument(*spellings, help=help, **settings)

    def data_option(self, required: bool = True) -> None:
        text = (
            "a data config, a training config or the data itself; change it with --data.NAME VALUE"
        )
        self.option("data", text, metavar="CONFIG", required=required)

    def parse(self, args: Sequence[str]) -> argparse.Namespace:
        """`--data.NAME VALUE` pairs are set aside, as `overrides`."""
        own, overrides = split_overrides(args)
        return self.parse_args(own, argparse.Namespace(overrides=overrides))


def split_overrides(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """(other arguments, `--data.NAME VALUE` pairs)."""
    others, overrides, words = [], [], iter(args)
    for word in words:
        if word.startswith("--data."):
            overrides += [word] if "=" in word else [word, next(words, "")]
        else:
            others.append(word)
    return others, overrides


def positive(text: str) -> int:
    return _at_least(text, 1)


def natural(text: str) -> int:
    return _at_least(text, 0)


def _at_least(text: str, least: int) -> int:
    if not re.fullmatch("[0-9]+", text) or int(text) < least:
        raise argparse.ArgumentTypeError(f"must be a whole number, {least} or more; got {text!r}")
    return int(text)
