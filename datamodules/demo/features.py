"""The demo's feature sets. Its "latents" are small pictures, and its "embeddings" word hashes."""

from pathlib import Path
from typing import Any

import numpy as np

from datamodules.demo.layouts import jpeg, write, write_lines
from datamodules.demo.shapes import Scene
from datamodules.plan.draws import key_of, uniform


def write_feature_sets(root: Path, drawn: list[Scene]) -> None:
    coco, jdb = root / "mscoco_features", root / "jdb_features"
    for split, own in (("train", drawn[16:]), ("val", drawn[:16])):
        for n, scene in enumerate(own):
            _save(coco / f"{split}/{n}.npy", _moments(scene))
            for k, caption in enumerate(scene.captions):
                _save(coco / f"{split}/{n}_{k}.npy", {"promt": caption, **_text(caption)})
    _save(coco / "empty_context.npy", {"batch_caption": "", **_text("")})
    for n, scene in enumerate(drawn[:4]):
        _save(coco / f"run_vis/{n}.npy", {"promt": scene.captions[0], **_text(scene.captions[0])})

    rows = []
    for n, scene in enumerate(drawn[16:]):
        prompt = scene.captions[0]
        text = {f"{key}_clip": value for key, value in _text(prompt).items()}
        _save(
            jdb / f"features/{n}.npy",
            {"image_latent_256": _moments(scene), "batch_caption": prompt, **text},
        )
        write(jdb / f"imgs/{n}.jpg", jpeg(scene, (128, 128)))
        rows.append({"img_path": f"{n}.jpg", "prompt": prompt})
    write_lines(jdb / "img_text_pair.jsonl", rows)


def _moments(scene: Scene) -> np.ndarray:
    colours = np.asarray(scene.draw((32, 32)), np.float32).transpose(2, 0, 1) / 127.5 - 1
    mean = np.concatenate([colours, colours.mean(0, keepdims=True)]) / 0.18215
    return np.concatenate([mean, np.full_like(mean, -6)])


def _text(prompt: str) -> dict[str, np.ndarray]:
    words = prompt.split()
    embedding, tokens = np.zeros((77, 16), np.float32), np.zeros(77, np.int64)
    for at, word in enumerate(words):
        embedding[at], tokens[at] = (
            2 * uniform(key_of(word), np.arange(16)) - 1,
            1 + key_of(word) % 999,
        )
    return {"token_embedding": embedding, "token_mask": np.sign(tokens), "token": tokens}


def _save(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, value)
