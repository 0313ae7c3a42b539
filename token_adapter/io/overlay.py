"""Regions and boxes drawn over their photo."""

from __future__ import annotations

import colorsys
import functools
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from matplotlib.font_manager import findfont
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

LONGEST_SIDE = 2000  # unless a size is given, larger photos are drawn smaller
SHORTEST_LONG_SIDE = 480  # and smaller ones larger, to leave room for the captions
OPACITY = 0.5
CAPTION_GRID = 500  # a caption's place is looked for among at most this many lines
_GOLDEN = 0.618034  # steps of this share of the colour wheel keep neighbouring numbers apart


class _Region(NamedTuple):
    place: tuple[slice, slice]
    mask: NDArray[np.bool_]  # within its place
    category: int
    caption: str
    is_thing: bool


class Overlay:
    def __init__(self, photo: NDArray[np.uint8], long_side: int | None = None) -> None:
        height, width = photo.shape[:2]
        long_side = long_side or min(max(height, width, SHORTEST_LONG_SIDE), LONGEST_SIDE)
        self.scale = long_side / max(height, width)
        self.size = max(1, round(width * self.scale)), max(1, round(height * self.scale))
        self.photo = np.asarray(Image.fromarray(photo).resize(self.size, Image.Resampling.BILINEAR))
        self.regions: list[_Region] = []
        self.boxes: list[tuple[list[float], int, str]] = []

    def add(self, mask: NDArray[np.bool_], category: int, caption: str, is_thing: bool) -> None:
        """Add a region, given at the size of the photo."""
        if mask.shape != self.photo.shape[:2]:
            mask = cv2.resize(255 * mask.astype(np.uint8), self.size) > 127
        rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
        if len(rows):
            place = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
            self.regions.append(_Region(place, mask[place].copy(), category, caption, is_thing))

    def add_box(self, corners: Sequence[float], category: int, caption: str) -> None:
        """Add x0, y0, x1, y1, given in the photo's pixels."""
        self.boxes.append(([self.scale * value for value in corners], category, caption))

    def draw(self) -> Image.Image:
        """Draw stuff first and then things from large to small, so that none is hidden."""
        ordered = sorted(self.regions, key=lambda region: (region.is_thing, -region.mask.sum()))
        pixels, owner = self.photo.copy(), np.full(self.photo.shape[:2], -1, np.int16)
        for index, (place, mask, category, _, _) in enumerate(ordered):
            tint = (OPACITY * colour(category)).astype(np.uint8)
            tinted = cv2.convertScaleAbs(self.photo[place], alpha=1 - OPACITY) + tint
            np.copyto(pixels[place], tinted, where=mask[..., None])
            owner[place][mask] = index
        pixels[1:][owner[1:] != owner[:-1]] = pixels[:, 1:][owner[:, 1:] != owner[:, :-1]] = 255
        picture = Image.fromarray(pixels)
        pen = ImageDraw.Draw(picture)
        letters = font(max(10, min(max(self.size) // 40, min(self.size) // 10)))
        for corners, category, _ in self.boxes:
            outline = tuple(colour(category).tolist())
            pen.rectangle(corners, outline=outline, width=max(1, round(letters.size / 6)))
        captions = [
            (middle, region.caption, "mm")
            for index, region in enumerate(ordered)
            if region.caption and (middle := _deepest(owner, index, region.place))
        ]
        captions += [((x + 3, y + 1), text, "la") for (x, y, _, _), _, text in self.boxes[::-1]]
        for (x, y), text, anchor in captions:
            text = " ".join(text.split())
            left, top, right, bottom = pen.textbbox((x, y), text, letters, anchor, stroke_width=1)
            x += max(-left, min(0, self.size[0] - right))
            y += max(-top, min(0, self.size[1] - bottom))
            pen.text((x, y), text, "white", letters, anchor, stroke_width=1, stroke_fill="black")
        return picture


def _deepest(
    owner: NDArray[np.int16], index: int, place: tuple[slice, slice]
) -> tuple[float, float] | None:
    """Return the x and y furthest inside what is visible of a region."""
    step = -(-max(owner[place].shape) // CAPTION_GRID)
    inside = np.pad(owner[place][::step, ::step] == index, 1).astype(np.uint8)
    depth = cv2.distanceTransform(inside, cv2.DIST_L2, 3)[1:-1, 1:-1]
    y, x = divmod(int(depth.argmax()), depth.shape[1])
    return (place[1].start + step * x, place[0].start + step * y) if depth.any() else None


def colour(number: int) -> NDArray[np.uint8]:
    shade = colorsys.hsv_to_rgb(
        number * _GOLDEN % 1, 0.9 - 0.15 * (number % 3), 1 - 0.2 * (number % 2)
    )
    return (255 * np.array(shade)).astype(np.uint8)


@functools.cache
def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(findfont("DejaVu Sans"), size)
