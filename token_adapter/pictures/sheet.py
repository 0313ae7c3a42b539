"""Panels side by side, and saving pictures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from token_adapter.errors import InputError
from token_adapter.files import replacing
from token_adapter.pictures.style import font

GAP, TITLE_HEIGHT, TITLE_SIZE = 8, 24, 15


def contact_sheet(rows: Sequence[Mapping[str, Image.Image]]) -> Image.Image:
    """Lay out rows of titled panels."""
    letters = font(TITLE_SIZE)
    step = GAP + max(
        max(panel.width, int(letters.getlength(title)))
        for row in rows
        for title, panel in row.items()
    )
    heights = [TITLE_HEIGHT + GAP + max(panel.height for panel in row.values()) for row in rows]
    sheet = Image.new("RGB", (GAP + step * max(map(len, rows)), sum(heights)), "white")
    pen, top = ImageDraw.Draw(sheet), 0
    for row, height in zip(rows, heights, strict=True):
        for column, (title, panel) in enumerate(row.items()):
            pen.text((GAP + column * step, top + 4), title, "black", letters)
            sheet.paste(panel, (GAP + column * step, top + TITLE_HEIGHT))
        top += height
    return sheet


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise InputError(f"name a .png, .jpg or .webp file for the picture, not {path}")


def save_picture(picture: Image.Image, path: Path) -> None:
    with replacing(path) as scratch:
        picture.save(scratch, quality=90)
