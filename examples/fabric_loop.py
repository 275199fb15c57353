"""A loop of your own that resumes exactly: `python fabric_loop.py t2i-demo/classes STEPS`."""

import os
import sys

import torch
from lightning.fabric import Fabric

from datamodules import ImageTextDataModule

if __name__ == "__main__":
    fabric = Fabric()
    fabric.launch()
    fabric.seed_everything(0)
    layers = [torch.nn.Conv2d(3, 3, 5), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    model = torch.nn.Sequential(*layers)
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))

    data = ImageTextDataModule(sys.argv[1], buckets={"base": 32, "multiple": 4}, hflip=0.5)
    data.setup("fit")
    loader = data.train_dataloader()  # already sharded: no fabric.setup_dataloaders
    state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
    if os.path.exists("loop.ckpt"):
        fabric.load("loop.ckpt", state)

    while state["step"] < int(sys.argv[2]):
        for batch in loader:  # each pass is the next epoch, or the rest of a resumed one
            batch = data.on_after_batch_transfer(fabric.to_device(batch))
            loss = torch.nn.functional.cross_entropy(model(batch["images"]), batch["labels"])
            optimizer.zero_grad()
            fabric.backward(loss)
            optimizer.step()
            state["step"] += 1
            fabric.print(f"step {state['step']}: loss {loss:.6f}")
            if state["step"] == int(sys.argv[2]):
                break
    fabric.save("loop.ckpt", state)
