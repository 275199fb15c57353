"""Reads .npy files, pickled ones too, without running anything that they name.

Even numpy's own constructors are not called with a pickle's arguments, since they can be made to
allocate without bound or to treat bytes as pointers. The pickle only fills in inert descriptions,
and arrays are then built here, as views of bytes that the file really holds.
"""

import io
import math
import pickle
import re
from functools import lru_cache, partial
from typing import Any, ClassVar

import numpy as np

from datamodules.errors import BadRecord, gist
from datamodules.io.failures import UnusableFile, as_bad_record
from datamodules.io.limits import Limits
from datamodules.io.storage import DataPath
from datamodules.io.versions import TooLarge
from datamodules.io.witnesses import Witnesses


def read_npy(path: DataPath, limits: Limits, witnesses: Witnesses | None = None) -> Any:
    """An array, or the dict or list that was saved as one. Errors name the file."""
    read = partial(path.read, most=limits.array_bytes)
    try:
        return _parse(witnesses.reading(path, read) if witnesses else read(), limits)
    except TooLarge as error:
        raise limits.too_large(error.size, "array_bytes").at(path) from None
    except UnusableFile as error:
        raise as_bad_record(error).at(path) from error
    except BadRecord as error:
        raise error.at(path) from error


def _parse(data: bytes, limits: Limits) -> Any:
    try:
        width = 2 if data[6:7] == b"\x01" else 4
        start = 8 + width + int.from_bytes(data[8 : 8 + width], "little")
        shape, fortran, dtype = _header(data[:start])
        if dtype.hasobject:
            return _build(_Unpickler(io.BytesIO(data[start:])).load(), limits, depth=0)
        return _view(memoryview(data)[start:], dtype, shape, fortran, limits)
    except BadRecord:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BadRecord(f"damaged .npy file ({gist(error)}). Replace it, or exclude it.") from error


@lru_cache(maxsize=64)
def _header(data: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    file = io.BytesIO(data)
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _view(data: Any, dtype: np.dtype, shape: Any, fortran: bool, limits: Limits) -> np.ndarray:
    _check_size(math.prod(map(int, shape)) * dtype.itemsize, limits)
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.array_bytes:
        raise limits.too_large(size, "array_bytes")


class _Call:
    """A call that the pickle asks for, and the state that it would then set."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Array(_Call): ...


class _Scalar(_Call): ...


class _Dtype(_Call):
    def build(self) -> np.dtype:
        code = self.state[1] + self.arguments[0]
        if not re.fullmatch(r"[<>|=][biufUSO]\d*", code):
            raise ValueError(f"arrays of {code!r} are not supported")
        return np.dtype(code)


def _build(value: Any, limits: Limits, depth: int) -> Any:
    """Feature files hold one dict or list of arrays and strings; nothing deeper is built."""
    if isinstance(value, _Scalar):
        return np.frombuffer(value.arguments[1] or bytes(4), _at_least_one(value))[0].item()
    if isinstance(value, _Array):
        if value.state is None:
            shapes = (each for each in value.arguments if isinstance(each, tuple))
            _check_size(math.prod(map(int, next(shapes, ()))), limits)
            raise ValueError("an array has no content")
        _, shape, dtype, fortran, data = value.state
        if not (dtype := dtype.build()).hasobject:
            return _view(data, dtype, shape, fortran, limits)
        value = data if shape else data[0]
    if depth == 0 and isinstance(value, dict):
        return {key: _build(item, limits, 1) for key, item in value.items()}
    if depth == 0 and isinstance(value, list | tuple):
        return [_build(item, limits, 1) for item in value]
    return value


def _at_least_one(scalar: _Scalar) -> np.dtype:
    dtype = scalar.arguments[0].build()
    return dtype if dtype.itemsize else np.dtype("U1")  # numpy's empty string has no bytes


class _Unpickler(pickle._Unpickler):
    """Python's unpickler, not C's, which allocates whatever a length or memo index asks for."""

    dispatch: ClassVar = {
        code: load
        for code, load in pickle._Unpickler.dispatch.items()
        if code != pickle.BYTEARRAY8[0]
    }

    def find_class(self, module: str, name: str) -> type[_Call]:
        allowed = {"ndarray": _Array, "dtype": _Dtype} if module == "numpy" else {}
        if module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            allowed = {"_reconstruct": _Array, "scalar": _Scalar}
        if name not in allowed:
            raise BadRecord(
                f"its pickle asks to run {module}.{name}, which is refused. Save only numpy "
                "arrays, numbers and strings in feature files."
            )
        return type(name, (allowed[name],), {})  # a class of its own, since pickles can alter it
