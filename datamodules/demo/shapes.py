"""The demo's pictures: one coloured shape on a plain ground."""

import math
import random
from dataclasses import dataclass, replace

from PIL import Image, ImageDraw

COLOURS = {"red": "#e03030", "green": "#30b040", "blue": "#3060e0", "yellow": "#f0d020"}
_GROUNDS = {"black": "#101010", "white": "#f4f4f4"}
_SHAPES = ("circle", "square", "triangle")
_SIZES = ((64, 64), (80, 48), (48, 80), (72, 68), (84, 52), (52, 84))  # (width, height)


@dataclass(frozen=True)
class Scene:
    shape: str
    colour: str
    ground: str
    size: tuple[int, int]
    centre: tuple[float, float]
    radius: float

    @property
    def captions(self) -> list[str]:
        thing = f"{self.colour} {self.shape}"
        return [f"a {thing} on {self.ground}", f"{self.ground} ground with one {thing}"]

    def is_twin_of(self, other: "Scene") -> bool:
        """Whether `t2i check` could take them for duplicates."""
        is_alike = self.captions == other.captions and self.size == other.size
        places = ((*own.centre, own.radius) for own in (self, other))
        return is_alike and math.dist(*places) < 0.01

    def draw(self, size: tuple[int, int] | None = None) -> Image.Image:
        width, height = (3 * side for side in size or self.size)  # drawn large, for smooth edges
        image = Image.new("RGB", (width, height), _GROUNDS[self.ground])
        x, y, r = self.centre[0] * width, self.centre[1] * height, self.radius * min(width, height)
        pen, fill = ImageDraw.Draw(image), COLOURS[self.colour]
        if self.shape == "triangle":
            pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], fill)
        else:
            (pen.ellipse if self.shape == "circle" else pen.rectangle)(
                (x - r, y - r, x + r, y + r), fill
            )
        return image.reduce(3)


def scenes(count: int, seed: int) -> list[Scene]:
    draw = random.Random(seed)
    drawn = [
        Scene(
            draw.choice(_SHAPES),
            draw.choice(list(COLOURS)),
            draw.choice(list(_GROUNDS)),
            draw.choice(_SIZES),
            (draw.uniform(0.44, 0.56), draw.uniform(0.44, 0.56)),
            draw.uniform(0.28, 0.36),
        )
        for _ in range(count)
    ]
    for number, scene in enumerate(drawn):
        if any(map(scene.is_twin_of, drawn[:number])):
            drawn[number] = replace(scene, radius=scene.radius + 0.03)
    return drawn
