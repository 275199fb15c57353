"""Loads transformers and diffusers models strictly: those libraries fill gaps at random."""

from collections.abc import Sequence
from typing import Any

from t2i_tokenizers.errors import DataError, why_not_loaded


def load_pretrained(kind: Any, name: str, subfolders: Sequence[str] = ("",), **options: Any) -> Any:
    """The frozen float32 model at a hub name or folder, or in the first sub-folder that has one."""
    errors = []
    for subfolder in subfolders:
        try:
            model, report = kind.from_pretrained(
                name, subfolder=subfolder, output_loading_info=True, **options
            )
        except (OSError, ValueError, RuntimeError) as error:
            errors.append(error)
            continue
        if faults := [*report["missing_keys"], *report["mismatched_keys"]]:
            raise DataError(
                f"{name}: {len(faults)} weights of {kind.__name__} are missing or misshapen, such "
                f"as {min(map(str, faults))}. Check that it is a complete model of that kind."
            )
        return model.float().eval().requires_grad_(False)
    raise DataError(
        f'Cannot load "{name}" as {kind.__name__}: {why_not_loaded(name, errors[0])}. '
        "Give a hub name, or a folder written by save_pretrained."
    ) from errors[0]
