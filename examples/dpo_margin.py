"""DPO weighted by a column of the manifest: `python dpo_margin.py t2i-demo/pairs.jsonl`."""

import sys

import lightning
import torch

from datamodules import Batch, DPOPairDataModule
from datamodules.reference import DiffusionDPO


class WeightedDPO(DiffusionDPO):
    def measure(self, batch: Batch, generator: torch.Generator) -> dict[str, torch.Tensor]:
        """A pair counts as much as its winner was ahead."""
        measures = super().measure(batch, generator)
        return measures | {"loss": measures["loss"] * batch["margin"] / batch["margin"].mean()}


if __name__ == "__main__":
    data = DPOPairDataModule(
        sys.argv[1],
        buckets=16,
        extra_columns=["margin"],
        filters=[["margin", ">", 0.65]],  # leaves out the closest calls
        val_fraction=0.3,
        tokenizer="byt5",
    )
    model = WeightedDPO(width=16, lr=1e-3)
    trainer = lightning.Trainer(max_steps=300, check_val_every_n_epoch=99)
    trainer.fit(model, datamodule=data)
    (scores,) = trainer.validate(model, datamodule=data, verbose=False)
    print(f"accuracy {scores['val/accuracy']:.2f}")
