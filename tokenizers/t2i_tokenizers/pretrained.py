"""Finds transformers and diffusers models, and loads them strictly: those fill gaps at random."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from t2i_tokenizers.errors import DataError, why_not_loaded

PIPELINE_INDEX = "model_index.json"


def locate(name: str) -> tuple[str, str]:
    """(a pipeline or model by folder or hub name, the sub-folder in it that `name` ends in)."""
    path = Path(name).expanduser()
    if path.is_dir():
        is_part = (path.absolute().parent / PIPELINE_INDEX).is_file()
        return (str(path.absolute().parent), path.absolute().name) if is_part else (str(path), "")
    match = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+?)/?", name)
    return (match[1], match[2]) if match and not os.path.exists(match[1]) else (name, "")


def fetch(name: str, file: str) -> Path | None:
    """A file of a folder, or of a hub's model. None if there is no such file, or model."""
    from transformers.utils import cached_file

    try:
        found = cached_file(name, file)
    except (OSError, ValueError):
        return None
    return Path(found) if found else None


def fetch_json(name: str, file: str) -> dict[str, Any]:
    if (path := fetch(name, file)) is None:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DataError(f"{path} is damaged ({error}). Copy or download it again.") from error


def find_config(name: str, usual_subfolder: str, what: str) -> tuple[str, str, dict[str, Any]]:
    """(pipeline or model, sub-folder, config.json) of a model that may be a pipeline's part."""
    root, named = locate(name)
    for subfolder in [named] if named else [usual_subfolder, ""]:
        if config := fetch_json(root, os.path.join(subfolder, "config.json")):
            return root, subfolder, config
    cause = why_not_loaded(name, OSError("found no config.json there, or no such model"))
    raise DataError(
        f'Cannot load the {what} "{name}": {cause}. Give a hub name, or a folder written by '
        "save_pretrained."
    )


def load_pretrained(
    kind: Any, name: str, subfolders: Sequence[str] = ("",), dtype: torch.dtype = torch.float32
) -> Any:
    """The frozen model at a hub name or folder, or in the first sub-folder that has one."""
    is_of_diffusers = kind.__module__.startswith("diffusers")
    options = {"torch_dtype" if is_of_diffusers else "dtype": dtype, "output_loading_info": True}
    errors = []
    for variant, subfolder in ((v, own) for v in (None, "fp16", "bf16") for own in subfolders):
        try:
            # Loading may draw random weights first, from the generator that the model trains with.
            with torch.random.fork_rng([]), torch.inference_mode(False):
                model, report = kind.from_pretrained(
                    name, subfolder=subfolder, variant=variant, **options
                )
        except (OSError, ValueError, RuntimeError) as error:
            errors.append(error)
            continue
        if faults := [*report["missing_keys"], *report["mismatched_keys"]]:
            raise DataError(
                f"{name}: {len(faults)} weights of {kind.__name__} are missing or misshapen, such "
                f"as {min(map(str, faults))}. Check that it is a complete model of that kind."
            )
        return model.eval().requires_grad_(False)
    raise DataError(
        f'Cannot load "{name}" as {kind.__name__}: {why_not_loaded(name, errors[0])}. '
        "Give a hub name, or a folder written by save_pretrained."
    ) from errors[0]
