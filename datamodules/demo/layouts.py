"""Writes the demo's pictures in the layouts of images with text, and of pairs."""

import csv
import io
import json
import math
import tarfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import ImageColor

from datamodules.demo.shapes import COLOURS, Scene


def write(path: Path, content: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write(path, "".join(json.dumps(row) + "\n" for row in rows))


def jpeg(scene: Scene, size: tuple[int, int] | None = None) -> bytes:
    file = io.BytesIO()
    scene.draw(size).save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def write_images(root: Path, drawn: list[Scene]) -> None:
    for n, scene in enumerate(drawn):
        write(root / f"images/{n}.jpg", jpeg(scene))
    write_lines(
        root / "train.jsonl",
        ({"img_path": f"images/{n}.jpg", **_row(s)} for n, s in enumerate(drawn)),
    )


def write_pairs(root: Path, drawn: list[Scene]) -> None:
    """The loser has the wrong colour, and the margin says how wrong."""
    rows = []
    for n, scene in enumerate(drawn):
        write(root / f"losers/{n}.jpg", jpeg(_loser(scene, n)))
        paths = {"img_path_win": f"images/{n}.jpg", "img_path_lose": f"losers/{n}.jpg"}
        colours = (ImageColor.getrgb(COLOURS[own.colour]) for own in (scene, _loser(scene, n)))
        rows.append(paths | _row(scene) | {"margin": round(math.dist(*colours) / 255, 3)})
    write_lines(root / "pairs.jsonl", rows)


def write_other_layouts(root: Path, drawn: list[Scene]) -> None:
    for n, scene in enumerate(drawn):
        for folder in ("coco/train", "imagefolder", "sidecars", f"classes/{scene.shape}"):
            write(root / folder / f"{n}.jpg", jpeg(scene))
        write(root / f"sidecars/{n}.txt", scene.captions[0])

    images = [
        {"id": n, "file_name": f"{n}.jpg", "width": s.size[0], "height": s.size[1]}
        for n, s in enumerate(drawn)
    ]
    notes = [{"image_id": n, "caption": text} for n, s in enumerate(drawn) for text in s.captions]
    coco = {"images": images, "annotations": [{"id": n, **note} for n, note in enumerate(notes)]}
    write(root / "coco/annotations/captions_train.json", json.dumps(coco))

    with (root / "imagefolder/metadata.csv").open("w", newline="") as file:
        rows = [(f"{n}.jpg", scene.captions[0]) for n, scene in enumerate(drawn)]
        csv.writer(file).writerows([("file_name", "text"), *rows])

    with tarfile.open(root / "webdataset.tar", "w") as shard:
        for name in (f"{n}.{kind}" for n in range(len(drawn)) for kind in ("jpg", "txt")):
            shard.add(root / "sidecars" / name, name)

    picks = [
        {
            "caption": s.captions[0],
            "jpg_0": jpeg(s),
            "jpg_1": jpeg(_loser(s, n)),
            "label_0": 1.0,
            "label_1": 0.0,
        }
        for n, s in enumerate(drawn)
    ]
    pq.write_table(pa.Table.from_pylist(picks), root / "pick_a_pic.parquet")


def _row(scene: Scene) -> dict[str, Any]:
    return {"prompt": scene.captions[0], "width": scene.size[0], "height": scene.size[1]}


def _loser(scene: Scene, number: int) -> Scene:
    others = [colour for colour in COLOURS if colour != scene.colour]
    return replace(scene, colour=others[number % len(others)])
