"""Regions and boxes drawn over their photo."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from token_adapter.io.lettering import lettering
from token_adapter.io.pixels import BAND

LONGEST_SIDE = 2000  # unless a size is given, larger photos are drawn smaller
SHORTEST_LONG_SIDE = 480  # and smaller ones larger, to leave room for the captions
OPACITY = 0.5
CAPTION_GRID = 500  # a caption's position is looked for among at most this many lines
_GOLDEN = 0.618034  # steps of this share of the colour wheel keep neighbouring numbers apart


class _Region(NamedTuple):
    bounds: tuple[slice, slice]
    bits: NDArray[np.uint8]  # the mask within its bounds, packed along its rows
    area: int
    category: int
    caption: str
    is_thing: bool


class Overlay:
    def __init__(self, photo: NDArray[np.uint8], long_side: int | None = None) -> None:
        height, width = photo.shape[:2]
        long_side = long_side or min(max(height, width, SHORTEST_LONG_SIDE), LONGEST_SIDE)
        self.scale = long_side / max(height, width)
        self.size = max(1, round(width * self.scale)), max(1, round(height * self.scale))
        if self.size != (width, height):
            photo = np.asarray(Image.fromarray(photo).resize(self.size, Image.Resampling.BILINEAR))
        self.photo = photo
        self.regions: list[_Region] = []
        self.boxes: list[tuple[list[float], int, str]] = []

    def add(self, mask: NDArray[np.bool_], category: int, caption: str, is_thing: bool) -> None:
        """Add a region, given at the size of the photo."""
        if mask.shape != self.photo.shape[:2]:
            mask = cv2.resize(255 * mask.astype(np.uint8), self.size) > 127
        rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
        if len(rows):
            bounds = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
            bits, area = np.packbits(mask[bounds], axis=1), int(np.count_nonzero(mask[bounds]))
            self.regions.append(_Region(bounds, bits, area, category, caption, is_thing))

    def add_box(self, corners: Sequence[float], category: int, caption: str) -> None:
        """Add x0, y0, x1, y1, given in the photo's pixels."""
        self.boxes.append(([self.scale * value for value in corners], category, caption))

    def draw(self) -> Image.Image:
        """Draw stuff first and then things from large to small, so that none is hidden."""
        ordered = sorted(self.regions, key=lambda region: (region.is_thing, -region.area))
        # Each pixel's region, counted from 1.
        region_ids = np.zeros(self.photo.shape[:2], np.min_scalar_type(len(ordered)))
        for number, region in enumerate(ordered, 1):
            within = region_ids[region.bounds]
            mask = np.unpackbits(region.bits, axis=1, count=within.shape[1]).view(bool)
            np.copyto(within, number, where=mask)
        picture = self._tinted(region_ids, [region.category for region in ordered])
        size = max(10, min(max(self.size) // 40, min(self.size) // 10))
        pen = ImageDraw.Draw(picture)
        for corners, category, _ in self.boxes:
            outline = tuple(colour(category).tolist())
            pen.rectangle(corners, outline=outline, width=max(1, round(size / 6)))
        for number, region in enumerate(ordered, 1):
            if region.caption and (middle := _deepest(region_ids, number, region.bounds)):
                text = lettering(region.caption, size)
                _write(picture, text, middle[0] - text.width / 2, middle[1] - text.height / 2)
        for (x, y, _, _), _, caption in self.boxes[::-1]:
            if caption.strip():
                _write(picture, lettering(caption, size), x + size / 6, y + size / 6)
        return picture

    def _tinted(self, region_ids: NDArray[np.integer], categories: list[int]) -> Image.Image:
        """Tint and outline the regions, in bands, so that a large photo is not copied whole."""
        tints = np.array([(0, 0, 0), *(OPACITY * colour(index) for index in categories)], np.uint8)
        picture, rows = Image.new("RGB", self.size), max(1, BAND // self.size[0])
        for top in range(0, self.size[1], rows):
            band, photo = region_ids[top : top + rows], self.photo[top : top + rows]
            tinted = cv2.convertScaleAbs(photo, alpha=1 - OPACITY) + tints.take(band, axis=0)
            pixels = np.where((band > 0)[..., None], tinted, photo)
            is_edge = band != region_ids[np.arange(top - 1, top + len(band) - 1).clip(0)]
            is_edge[:, 1:] |= band[:, 1:] != band[:, :-1]
            pixels[is_edge] = 255
            picture.paste(Image.fromarray(pixels), (0, top))
        return picture


def _write(picture: Image.Image, text: Image.Image, x: float, y: float) -> None:
    """Paste lettering in white with a black rim, moved to lie within the picture."""
    corner = (
        max(0, min(round(x), picture.width - text.width)),
        max(0, min(round(y), picture.height - text.height)),
    )
    rim = cv2.dilate(np.asarray(text), np.ones((3, 3), np.uint8))
    picture.paste("black", corner, Image.fromarray(rim))
    picture.paste("white", corner, text)


def _deepest(
    region_ids: NDArray[np.integer], index: int, bounds: tuple[slice, slice]
) -> tuple[float, float] | None:
    """Return the x and y furthest inside what is visible of a region."""
    step = -(-max(region_ids[bounds].shape) // CAPTION_GRID)
    inside = np.pad(region_ids[bounds][::step, ::step] == index, 1).astype(np.uint8)
    depth = cv2.distanceTransform(inside, cv2.DIST_L2, 3)[1:-1, 1:-1]
    y, x = divmod(int(depth.argmax()), depth.shape[1])
    return (bounds[1].start + step * x, bounds[0].start + step * y) if depth.any() else None


def colour(number: int) -> NDArray[np.uint8]:
    shade = colorsys.hsv_to_rgb(
        number * _GOLDEN % 1, 0.9 - 0.15 * (number % 3), 1 - 0.2 * (number % 2)
    )
    return (255 * np.array(shade)).astype(np.uint8)
