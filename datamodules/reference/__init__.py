"""Small LightningModules that really train on the batches: to try data on, and to copy from."""

from datamodules.reference.autoregressive import TokenTransformer
from datamodules.reference.dpo import DiffusionDPO
from datamodules.reference.flow import FlowMatching

__all__ = ["DiffusionDPO", "FlowMatching", "TokenTransformer"]
