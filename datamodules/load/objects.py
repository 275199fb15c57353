"""The user's own objects, as a config names them."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from datamodules.errors import DataError, gist


def load_object(given: Any, option: str) -> Any:
    """From itself, its dotted path, or {"class_path": ..., "init_args": ...}. A class is called."""
    path, arguments = given, dict[str, Any]()
    if isinstance(given, Mapping):
        path, arguments = given.get("class_path"), given.get("init_args") or {}
    try:
        found = pkgutil.resolve_name(path) if isinstance(path, str) else path
        return found(**arguments) if isinstance(found, type) else found
    except DataError:
        raise
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise DataError(
            f'{option}: cannot make "{path}" ({gist(error)}). Name something importable, as in '
            "my_file.MyClass, with any arguments under init_args."
        ) from error
