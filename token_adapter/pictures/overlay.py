"""Regions drawn over their photo."""

from __future__ import annotations

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from token_adapter.pictures.style import colour, font

LONGEST_SIDE = 2000  # larger photos are drawn smaller
SHORTEST_LONG_SIDE = 480  # and smaller ones larger, to leave room for the captions
OPACITY = 0.5


class Overlay:
    def __init__(self, photo: NDArray[np.uint8], long_side: int | None = None) -> None:
        height, width = photo.shape[:2]
        long_side = long_side or min(max(height, width, SHORTEST_LONG_SIDE), LONGEST_SIDE)
        scale = long_side / max(height, width)
        self.size = max(1, round(width * scale)), max(1, round(height * scale))
        self.photo = np.asarray(Image.fromarray(photo).resize(self.size, Image.Resampling.BILINEAR))
        self.regions: list[tuple[NDArray[np.bool_], int, str, bool]] = []

    def add(self, mask: NDArray[np.bool_], category: int, caption: str, is_thing: bool) -> None:
        """Add a region, given at the size of the photo."""
        resized = cv2.resize(255 * mask.astype(np.uint8), self.size) > 127
        if resized.any():
            self.regions.append((resized, category, caption, is_thing))

    def draw(self) -> Image.Image:
        """Draw stuff first and then things from large to small, so that none is hidden."""
        ordered = sorted(self.regions, key=lambda region: (region[3], -region[0].sum()))
        pixels, owner = self.photo.copy(), np.full(self.photo.shape[:2], -1)
        for index, (mask, category, _, _) in enumerate(ordered):
            pixels[mask] = (1 - OPACITY) * self.photo[mask] + OPACITY * colour(category)
            owner[mask] = index
        pixels[1:][owner[1:] != owner[:-1]] = pixels[:, 1:][owner[:, 1:] != owner[:, :-1]] = 255
        picture = Image.fromarray(pixels)
        pen, letters = ImageDraw.Draw(picture), font(max(10, max(self.size) // 60))
        for index, (_, _, caption, _) in enumerate(ordered):
            inside = np.pad(owner == index, 1).astype(np.uint8)
            depth = cv2.distanceTransform(inside, cv2.DIST_L2, 3)[1:-1, 1:-1]
            if depth.any():
                y, x = divmod(int(depth.argmax()), self.size[0])
                half = letters.getlength(caption) / 2
                where = min(max(x, half), self.size[0] - half), y
                pen.text(
                    where, caption, "white", letters, "mm", stroke_width=1, stroke_fill="black"
                )
        return picture
