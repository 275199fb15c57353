"""Imports put off until they are needed: torch takes seconds, and extras may be absent."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from t2i_tokenizers.errors import DataError


def lazy_exports(package: str, homes: dict[str, str]) -> Callable[[str], Any]:
    """A module `__getattr__` that imports each name from its home module on first use."""

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return get


def import_diffusers(purpose: str) -> Any:
    if find_spec("diffusers") is None:
        raise DataError(
            f"{purpose} needs diffusers, which is not installed. Run `pip install diffusers`, "
            "or install t2i-datamodules with its [diffusers] extra."
        )
    return import_module("diffusers")
