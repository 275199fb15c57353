"""The error that both packages raise. It lives here because this package is the lower one."""

import os


class DataError(ValueError):
    """Something is wrong with the user's data or settings. The message says what to do."""


def gist(error: BaseException) -> str:
    """The first line of a library's error, to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def why_not_loaded(name: str, error: BaseException) -> str:
    """The hub's libraries take a mistyped folder for a malformed hub name."""
    is_lost = name.startswith((".", "/", "~")) and not os.path.exists(name)
    return "there is no such folder" if is_lost else gist(error)


def require(holds: bool, option: str, value: object, wanted: str) -> None:
    if not holds:
        raise DataError(f"{option} must be {wanted}; got {value!r}.")
