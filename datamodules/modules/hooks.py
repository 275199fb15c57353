"""The hooks that a user's subclass has of its own. Only a Trainer runs them all."""

from collections.abc import Sequence

SETUP_HOOKS = ("prepare_data", "setup")
BATCH_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
    "train_dataloader",
)


def overridden(data: object, hooks: Sequence[str]) -> list[str]:
    packages = {name: getattr(type(data), name).__module__.partition(".")[0] for name in hooks}
    return [name for name in hooks if packages[name] not in ("datamodules", "lightning")]
