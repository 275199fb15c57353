"""Made-up data, and a model that records what it is fed."""

import contextlib
import hashlib
import io
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import torch
import yaml
from lightning.pytorch import LightningModule, Trainer
from packaging.version import Version
from PIL import Image

REPO = Path(__file__).parents[1]
IS_EARLY_LIGHTNING = Version(lightning.__version__) < Version("2.5.3")
BUCKETS = [(16, 16), (8, 24), (24, 8)]
SHAPES = [(20, 20), (12, 30), (30, 12), (22, 25), (11, 36)]  # (height, width)
RANDOM = {"buckets": BUCKETS, "crop": "random", "hflip": 0.5, "null_text_ratio": 0.3}


def noise(seed, size):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def opened_image(path):
    """With no file left open, which a later test would be warned of."""
    return Image.open(io.BytesIO(Path(path).read_bytes()))


def solid(colour, size=(16, 16)):
    return Image.new("RGB", size[::-1], colour)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_images(folder, count, seed=0):
    """Writes train.jsonl, and pairs.jsonl over the same images. Gives the first."""
    folder.mkdir(exist_ok=True)
    rows = []
    for n in range(count):
        height, width = size = SHAPES[n % len(SHAPES)]
        noise([seed, n], size).save(folder / f"{n}.png")
        captions = [f"image {n} caption {k}" for k in range(3)]
        rows.append({"img_path": f"{n}.png", "prompt": captions, "width": width, "height": height})
    pairs = [
        {
            "img_path_win": f"{n}.png",
            "img_path_lose": f"{(n + 1) % count}.png",
            "prompt": f"p{n // 3}",
        }
        for n in range(count)
    ]
    write_jsonl(folder / "pairs.jsonl", pairs)
    return write_jsonl(folder / "train.jsonl", rows)


def make_features(root, count, captions=2, split="train"):
    """U-ViT's layout. Image i has mean i, and its caption k is filled with 10 i + k."""
    (root / split).mkdir(parents=True)
    np.save(root / "empty_context.npy", np.full((5, 4), -1, np.float32))
    for n in range(count):
        moments = np.concatenate([np.full((4, 4, 4), n), np.full((4, 4, 4), -2)])
        np.save(root / split / f"{n}.npy", moments.astype(np.float32))
        for k in range(captions):
            np.save(root / split / f"{n}_{k}.npy", np.full((5, 4), 10 * n + k, np.float32))
    return root


def sizes_only(folder, sizes):
    """A manifest that gives one real file many sizes: enough for a plan."""
    solid("red").save(folder / "x.png")
    rows = (
        {"img_path": "x.png", "prompt": "", "height": int(h), "width": int(w)} for h, w in sizes
    )
    return write_jsonl(folder / "sizes.jsonl", rows)


def config(kind="ImageTextDataModule", **arguments):
    arguments = json.loads(json.dumps(arguments, default=str))
    Path("data.yaml").write_text(
        yaml.safe_dump({"class_path": f"datamodules.{kind}", "init_args": arguments})
    )
    return "data.yaml"


def epoch(data):
    data.setup("fit")
    return list(data.train_dataloader())


REFERENCE_KEYS = ("references", "reference_latents")


def cell_of(batch, key, row):
    return [each[row] for each in batch[key]] if key in REFERENCE_KEYS else batch[key][row]


def records(data):
    """Every record once, untouched by chance, as {index: {key: value}}."""
    data.num_workers = 0
    data.setup("predict")
    rows = {}
    for batch in data.predict_dataloader():
        for row, index in enumerate(batch["indices"].tolist()):
            rows[index] = {key: cell_of(batch, key, row) for key in batch}
    return dict(sorted(rows.items()))


def indices_of(batches):
    return [index for batch in batches for index in batch["indices"].tolist()]


def signature(batch):
    """A batch's indices, with a hash of everything in each row."""
    rows = []
    for row, index in enumerate(batch["indices"].tolist()):
        digest = hashlib.sha256()
        for key in sorted(batch):
            cell = cell_of(batch, key, row)
            for value in cell if key in REFERENCE_KEYS else [cell]:
                digest.update(
                    value.float().cpu().numpy().tobytes()
                    if torch.is_tensor(value)
                    else repr(value).encode()
                )
        rows.append([index, digest.hexdigest()[:12]])
    return rows


def signatures(batches):
    return list(map(signature, batches))


class Recorder(LightningModule):
    """Deterministic. `seen` travels in checkpoints, so it is the whole run's history."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen, self.epochs, self.evaluated, self.last = [], [], [], None

    def training_step(self, batch, batch_idx):
        self.seen.append(signature(batch))
        logger_step = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        self.epochs.append([self.current_epoch, batch_idx, logger_step])
        self.last = batch
        value = next(
            batch[key] for key in ("latents", "images", "images_win", "indices") if key in batch
        )
        return (self.weight - value.float().mean()).square()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.last = batch
        if not self.trainer.sanity_checking:
            self.evaluated += batch["indices"][batch["valid"]].tolist()

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.validation_step(batch, batch_idx)
        return batch["indices"][batch["valid"]]

    def configure_optimizers(self):
        _ = self.trainer.estimated_stepping_batches  # makes the loader before the loop is restored
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = [list(self.seen), list(self.epochs)]

    def on_load_checkpoint(self, checkpoint):
        self.seen, self.epochs = checkpoint["history"]


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    defaults = {"accelerator": "cpu", "enable_checkpointing": False, "num_sanity_val_steps": 0}
    return Trainer(**quiet | defaults | options)


def fit(data, ckpt_path=None, model=None, **options):
    model = model or Recorder()
    trainer(**options).fit(model, datamodule=data, ckpt_path=ckpt_path)
    return model


def free_port():
    """Below those that the system hands to clients, which could take it before the ranks meet."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := 10_000 + secrets.randbelow(20_000)))
            return port


def start(*args, **options):
    """Python in a process group of its own, with these helpers importable."""
    environment = os.environ | {"PYTHONPATH": str(REPO / "tests"), "OMP_NUM_THREADS": "1"}
    environment["MASTER_PORT"] = str(free_port())
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(command, env=environment, start_new_session=True, **output, **options)


def finish(process, timeout=240):
    """Its output, once every process that it started has ended. A hang fails the test."""
    try:
        return process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError("It hung:\n" + process.communicate()[0][-3000:]) from None


def run_fresh(*args):
    """In an interpreter that has imported nothing. `processes.run` starts far sooner."""
    output = finish(process := start(*args))
    assert process.returncode == 0, output[-4000:]
    return output


def on_two_nodes(*args):
    """The output of each of two launches by torchrun, which meet on loopback."""
    meeting = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    nodes = [
        start("-m", "torch.distributed.run", *meeting, f"--node-rank={n}", *args) for n in "01"
    ]
    outputs = [finish(node) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    return outputs


def psnr(one, other):
    error = (torch.as_tensor(one).double() - torch.as_tensor(other).double()).square().mean()
    return float(10 * torch.log10(255**2 / error))


def make_edits(folder, count, numbers=(1, 2, 0, 3)):
    """edits.jsonl, whose record n has numbers[n] references in the column `sources`."""
    rows = [json.loads(line) for line in make_images(folder, count).read_text().splitlines()]
    for n, row in enumerate(rows):
        row["sources"] = [f"source{n}_{k}.png" for k in range(numbers[n % len(numbers)])]
        for k, name in enumerate(row["sources"]):
            noise([n, k, 1], SHAPES[(n + k * n // 2 + n // 5) % 3]).save(folder / name)
    return write_jsonl(folder / "edits.jsonl", rows)


def logged(name):
    """A metric's values in the one run under runs/."""
    log = np.genfromtxt(next(Path("runs").rglob("metrics.csv")), delimiter=",", names=True)
    return log[name][~np.isnan(log[name])]


def by_step(plan):
    """The records of each step on all ranks, without padding."""
    return [step.indices[step.indices >= 0].tolist() for step in plan]


def valid_indices(batches):
    return [index for own in batches for index in own["indices"][own["valid"]].tolist()]
