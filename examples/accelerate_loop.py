"""An accelerate loop that resumes exactly: `python accelerate_loop.py t2i-demo/classes STEPS`."""

import os
import sys

import torch
from accelerate import Accelerator

from datamodules import ImageTextDataModule

if __name__ == "__main__":
    accelerator = Accelerator()  # first, so that the loader knows its rank
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 3, 5), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    model = torch.nn.Sequential(*layers)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))

    data = ImageTextDataModule(sys.argv[1], buckets={"base": 32, "multiple": 4}, hflip=0.5)
    data.setup("fit")
    loader = data.train_dataloader()  # already sharded: it needs no `prepare`
    accelerator.register_for_checkpointing(loader)
    if os.path.exists("state"):
        accelerator.load_state("state")

    batches = (batch for _ in range(1000) for batch in loader)  # each pass is the next epoch
    for _, batch in zip(range(int(sys.argv[2])), batches, strict=False):
        images = batch["images"].to(accelerator.device) / 127.5 - 1
        labels = batch["labels"].to(accelerator.device)
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        accelerator.print(f"loss {loss:.6f}")
    accelerator.save_state("state")
    accelerator.end_training()
