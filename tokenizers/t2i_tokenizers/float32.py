"""Float32 with none of torch's shortcuts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def true_float32() -> Iterator[None]:
    """cuDNN rounds float32 to TF32 by default, and `set_float32_matmul_precision` goes further."""
    backends: Any = torch.backends
    with ExitStack() as undo:

        def change(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        # From torch 2.9 on, where the older flags' getters can raise.
        if hasattr(backends.cudnn, "conv"):
            cuda, cpu = (backends.cudnn.conv, backends.cuda.matmul), backends.mkldnn
            for kind in (*cuda, cpu.conv, cpu.matmul):
                change(kind, "fp32_precision", "ieee")
        else:
            change(backends.cudnn, "allow_tf32", False)
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield
