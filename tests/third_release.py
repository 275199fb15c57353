"""Runs whose checkpoints hold a state of version 2, and stores of version 3.

`python third_release.py FOLDER` wrote fixtures/third_release. Never run it on that folder again.
"""

import json
import os
import sys
from pathlib import Path

import datamodules as dm
from datamodules.commands import main
from helpers import BUCKETS, RANDOM, Recorder, config, make_edits, trainer

STOP, END = 3, 9


def every_kind():
    common = {"batch_size": 2, "seed": 5, "num_workers": 0}

    def images(**options):
        return dm.ImageTextDataModule("set/train.jsonl", **common | RANDOM | options)

    return {
        "short steps": images(val_fraction=0.2, batch_size=3),
        "repeats": images(repeats=1.5),
        "groups": images(group_size=3),
        "references": dm.ImageTextDataModule(
            "set/edits.jsonl", references="sources", **common | RANDOM
        ),
        "rows": dm.MixedDataModule([images(), images(hflip=0.0)], rows=[1, 2], num_workers=0),
        "stages": dm.StagedDataModule([images(buckets=8), images(), images(buckets=4)], [2, 3]),
        "changed": images(exclude=["3.png"], on_data_change="continue"),
        "parts": dm.PackedDataModule("parts/*", val_fraction=0.2, **common),
    }


def run_on(data, checkpoint, steps):
    own = trainer(max_steps=steps, limit_val_batches=0)
    own.fit(model := Recorder(), datamodule=data, ckpt_path=checkpoint)
    return own, model.seen


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    make_edits(Path("set"), 14, (1, 2, 0))
    data = config(train="set/edits.jsonl", references="sources", buckets=BUCKETS, hflip=0.5)
    for number in range(2):
        main(["pack", "--data", data, "--out", f"parts/{number}", "--part", f"{number}/2"])
    before = dm.ImageTextDataModule(
        "set/train.jsonl", batch_size=2, seed=5, num_workers=0, **RANDOM
    )
    run_on(before, None, 2)[0].save_checkpoint("before the change.ckpt")
    batches = {}
    for kind in every_kind():
        first = "before the change.ckpt" if kind == "changed" else None
        run_on(every_kind()[kind], first, STOP)[0].save_checkpoint(f"{kind}.ckpt")
        batches[kind] = run_on(every_kind()[kind], first, END)[1]
    Path("batches.json").write_text(json.dumps(batches))
