"""Contact sheets: pictures in a grid, each with a few lines of text under it."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

Cell = tuple[Sequence[Tensor], Sequence[str]]  # pictures side by side; a prompt, then notes

_SIDE, _GAP, _LINE, _SHEET_WIDTH, _PROMPT_LINES = 224, 10, 16, 1400, 4
# Tried in order for each character. Pillow looks for them in the system's font folders.
_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),
    *("Arial Unicode.ttf", "PingFang.ttc", "arial.ttf", "msyh.ttc"),
)


def contact_sheet(cells: Sequence[Cell], title: str = "") -> Image.Image:
    """Pictures are (3,H,W), uint8 or float in [0, 1]."""
    strips = [[_thumbnail(picture) for picture in pictures] for pictures, _ in cells]
    width = max(1, *map(len, strips)) * (_SIDE + 2) - 2
    picture_height = max((image.height for strip in strips for image in strip), default=0)
    texts = [
        [(line, "black") for line in _wrap(prompt, width, _PROMPT_LINES)]
        + [(line, "#555555") for note in notes for line in _wrap(note, width, 2)]
        for _, (prompt, *notes) in cells
    ]
    height = picture_height + 4 + _LINE * max(map(len, texts))
    columns = min(len(cells), max(1, _SHEET_WIDTH // (width + _GAP)))
    rows = math.ceil(len(cells) / columns)
    columns = math.ceil(len(cells) / rows)
    heading = _wrap(title, columns * width, 3)
    top = _GAP + (_LINE * len(heading) + _GAP if heading else 0)
    sheet = Image.new(
        "RGB", (_GAP + columns * (width + _GAP), top + rows * (height + _GAP)), "white"
    )
    draw = ImageDraw.Draw(sheet)
    _write(draw, _GAP, _GAP, [(line, "black") for line in heading])
    for number, (strip, lines) in enumerate(zip(strips, texts, strict=True)):
        x, y = _GAP + number % columns * (width + _GAP), top + number // columns * (height + _GAP)
        for slot, image in enumerate(strip):
            sheet.paste(image, (x + sum(earlier.width + 2 for earlier in strip[:slot]), y))
        _write(draw, x, y + picture_height + 4, lines)
    return sheet


def false_colour(latents: Tensor) -> Tensor:
    """(B,C,h,w) to pictures: the first three channels, stretched to [0, 1]."""
    shown = latents.float()[:, torch.arange(3) % latents.shape[1]]
    low, high = shown.amin((1, 2, 3), keepdim=True), shown.amax((1, 2, 3), keepdim=True)
    return (shown - low) / (high - low).clamp(min=1e-6)


def token_colours(tokens: Tensor) -> Tensor:
    """(B,h,w) to pictures, with an arbitrary colour for each code."""
    return torch.stack([tokens * factor % 1 for factor in (0.618, 0.414, 0.732)], 1)


def _thumbnail(picture: Tensor) -> Image.Image:
    if picture.is_floating_point():
        picture = picture.float().nan_to_num().clamp(0, 1).mul(255).round().byte()
    image = Image.fromarray(picture.permute(1, 2, 0).cpu().numpy())
    scale = _SIDE / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)


def _wrap(text: str, width: int, most: int) -> list[str]:
    """Breaks at spaces where there are any, and ends in an ellipsis if there is more."""
    lines, line = list[str](), ""
    for character in " ".join(text[:2000].split()):
        line += character
        if sum(_font(each).getlength(each) for each in line) > width - 12:
            if len(lines) + 1 == most:
                return [*lines, line[:-1] + "…"]
            cut = line.rfind(" ") + 1 or len(line) - 1
            lines.append(line[:cut])
            line = line[cut:]
    return [*lines, line] if line else lines


def _write(draw: ImageDraw.ImageDraw, left: int, top: int, lines: list[tuple[str, str]]) -> None:
    for number, (line, colour) in enumerate(lines):
        x: float = left
        for character in line:
            draw.text((x, top + number * _LINE + 12), character, colour, _font(character), "ls")
            x += _font(character).getlength(character)


@cache
def _font(character: str) -> ImageFont.FreeTypeFont:
    """The first font that has a glyph for the character; failing that, it is drawn as a box."""
    fonts = _installed_fonts()
    has = (f for f in fonts if bytes(f.getmask(character)) != bytes(f.getmask("\U0010ffff")))
    return next(has, fonts[0])


@cache
def _installed_fonts() -> list[ImageFont.FreeTypeFont]:
    fonts = []
    for name in _FONTS:
        try:
            fonts.append(ImageFont.truetype(name, 12))
        except OSError:
            continue
    return [*fonts, ImageFont.load_default(12)]  # type: ignore[list-item]
