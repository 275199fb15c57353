"""Reads the tensors of a torch checkpoint without running anything that it names."""

import pickletools
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch._utils import IMPORT_MAPPING, NAME_MAPPING

from t2i_tokenizers.errors import DataError, gist


class _Inert:
    """Stands in for any class or function in a pickle: takes every argument and does nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _InertDict:
    """A stand-in for kinds of dict, whose items torch will only put into a real one."""

    def __new__(cls, *args: object) -> Any:
        return OrderedDict()


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The checkpoint's top-level dict, memory-mapped where the format allows."""
    try:
        content = (
            safetensors.torch.load_file(path) if path.suffix == ".safetensors" else _load(path)
        )
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DataError(
            f"{path}: not a checkpoint that can be read safely ({gist(error)}). "
            "If it was cut short, copy or download it again."
        ) from error
    if not isinstance(content, dict):
        raise DataError(f"{path}: holds no dict of weights. Save the model's state_dict() instead.")
    return content


def _load(path: Path) -> object:
    zipped = zipfile.is_zipfile(path)
    listing = torch.serialization.get_unsafe_globals_in_checkpoint if zipped else _legacy_globals
    # torch files each stand-in under its object, so every name needs a class of its own.
    stand_ins: list[Any] = [
        (type("StandIn", (_InertDict if name.lower().endswith("dict") else _Inert,), {}), name)
        for name in listing(path)
    ]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)


def _legacy_globals(path: Path) -> list[str]:
    """The names in torch's pre-zip format: three small pickles, then the content's."""
    names = set()
    with path.open("rb") as file:
        for _ in range(4):
            for opcode, argument, _ in pickletools.genops(file):
                if opcode.name == "GLOBAL":
                    module, name = str(argument).split(" ")
                    # Python 2's names, which protocol 2 writes, as torch renames them.
                    renamed = (IMPORT_MAPPING.get(module, module), name)
                    names.add(".".join(NAME_MAPPING.get((module, name), renamed)))
    return sorted(names)
