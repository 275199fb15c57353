"""DPO pairs with a real tokenizer."""

from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoTokenizer

from benchmarks import peers
from benchmarks.images import write_manifest
from benchmarks.measure import OURS, by_default, compare, with_workers
from datamodules import DPOPairDataModule

PROMPT = "a weathered fishing boat at dawn, mist over the harbour, oil on canvas, soft light " * 3


def run(photos: list[Path], folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")

    def load(sample: tuple[dict[str, Any], peers.Size]) -> dict[str, Any]:
        row, size = sample
        images = {key: peers.plain_recipe(Image.open(row[key]), size) for key in ("win", "lose")}
        text = tokenizer(
            row["prompt"], max_length=77, padding="max_length", truncation=True, return_tensors="pt"
        )
        return {**images, **text}

    for buckets, count in (("mar_256", 128), ("mar_512", 96), ("mar_1024", 32)):
        rows = [
            {
                "win": photos[n % len(photos)],
                "lose": photos[(n + 1) % len(photos)],
                "prompt": PROMPT,
            }
            for n in range(count)
        ]
        manifest = write_manifest(folder / "pairs.jsonl", rows)
        data = DPOPairDataModule(manifest, buckets=buckets, tokenizer=tokenizer, batch_size=4)
        contender = by_default(data)
        dataset = peers.Mapped(
            load, [(rows[n], step.size) for step in data.plan() for n in step.indices[0]]
        )
        plain = with_workers(lambda workers, dataset=dataset: peers.loader(dataset, workers, 4))  # type: ignore[misc]
        compare(
            f"DPO to {buckets}, with T5's tokenizer: pairs",
            {OURS: contender, "the plain recipe": plain},
        )
