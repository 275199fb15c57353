"""What the reference models share: optimiser, exact validation means, and a picture of samples."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from PIL import Image
from torch import Tensor
from torchmetrics import MeanMetric

from datamodules.load.batch import missing_key
from datamodules.plan.draws import key_of
from datamodules.tools.pictures import contact_sheet

_SAMPLES = 8


class ReferenceModel(LightningModule):
    """Subclasses give `measure`, and `sample` if they can draw."""

    def __init__(self, lr: float, *measures: str) -> None:
        super().__init__()
        self.lr = lr
        self.means = torch.nn.ModuleDict({name: MeanMetric() for name in ("loss", *measures)})
        self._shown: dict[str, Any] | None = None

    def measure(self, batch: dict[str, Any], generator: torch.Generator) -> dict[str, Tensor]:
        """The loss, and any other measure, of each record."""
        raise NotImplementedError

    def sample(self, batch: dict[str, Any]) -> Tensor:
        """Pictures in [0, 1] for the batch's prompts."""
        raise NotImplementedError

    def need(self, batch: dict[str, Any], *keys: str) -> Tensor:
        for key in keys:
            if key in batch:
                return batch[key]
        raise missing_key(batch, type(self).__name__, *keys)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = (weight for weight in self.parameters() if weight.requires_grad)
        return torch.optim.AdamW(trained, self.lr, betas=(0.9, 0.99))

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        # Lightning does not restore random state, so noise is keyed by the step, as the data is.
        generator = _generator("train", self.global_step, batch_idx, self.global_rank)
        measures, valid = self.measure(batch, generator), batch["valid"]
        for name, values in measures.items():
            mean = (values * valid).sum() / valid.sum().clamp(min=1)
            self.log(f"train/{name}", mean, prog_bar=True, batch_size=len(valid))
        self._shown = batch
        # Not over this rank's count, so that every valid row of the step weighs the same.
        return (measures["loss"] * valid).mean()

    def validation_step(
        self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        generator = _generator("val", batch_idx, self.global_rank)
        for name, values in self.measure(batch, generator).items():
            # Weighted by `valid`, the mean is exact however unevenly the ranks are filled.
            metric: Any = self.means[name]
            metric.update(values.float(), batch["valid"].float())

    def test_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        """Draws a picture for each record, named by its index."""
        pictures = self.sample(batch).float().clamp(0, 1).mul(255).round().byte().cpu()
        for picture, index, valid in zip(pictures, batch["indices"], batch["valid"], strict=True):
            if valid:
                name = f"{dataloader_idx}-{index}.png" if "source" in batch else f"{index}.png"
                Image.fromarray(picture.permute(1, 2, 0).numpy()).save(self._predictions / name)

    def on_predict_start(self) -> None:
        self._predictions = Path(self.trainer.log_dir or ".") / "predictions"
        self._predictions.mkdir(parents=True, exist_ok=True)
        self.print(f"Writing pictures to {self._predictions}")

    def on_test_epoch_end(self) -> None:
        metric: Any
        for name, metric in self.means.items():
            self.log(f"test/{name}", metric)

    def on_validation_epoch_end(self) -> None:
        metric: Any
        for name, metric in self.means.items():
            self.log(f"val/{name}", metric, prog_bar=True)

    def on_train_end(self) -> None:
        folder = self.trainer.log_dir  # asked on every rank, since it is broadcast
        if self._shown is None or not self.trainer.is_global_zero or not self.trainer.loggers:
            return
        batch = {key: value[:_SAMPLES] for key, value in self._shown.items()}
        with torch.no_grad():
            pictures = self.sample(batch)
        prompts = batch.get("prompts", [""] * len(pictures))
        path = Path(folder or ".") / "samples.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        contact_sheet([([p], [text]) for p, text in zip(pictures, prompts, strict=True)]).save(path)


def _generator(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(key_of(*parts))
