"""Removing rows and columns of the input, most where no box needs them.

Each axis is resampled on its own, so the picture stays a grid and a box stays a box. Positions are
shares of a side: of the photo, or of the square that it becomes. All of it runs on the CPU.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from token_adapter.ops.bands import CPU_BAND_VALUES, row_bands

BINS = 512  # per axis; the magnification is constant within each
# docs/method.md says how these were chosen.
# How far around a box it asks for lines: of its extent, and of the side.
REACH, LEAST_REACH = 0.15, 0.01
LEAST_EXTENT = 0.004
FAR = 0.35  # the density away from all boxes; one that fills the side asks for 1
BLUR = 0.03


class Axis(NamedTuple):
    edges: Tensor  # (BINS + 1,): where evenly spaced positions of the photo go, from 0 to 1

    @classmethod
    def on(cls, starts: Tensor, ends: Tensor) -> Axis:
        """Give each bin lines by the root of the sum of 1 / extent, over the boxes near it."""
        positions, extents = _centres(BINS), (ends - starts).clamp(min=LEAST_EXTENT)[:, None]
        beyond = (positions - (starts + ends)[:, None] / 2).abs() - extents / 2
        is_near = beyond <= REACH * extents + LEAST_REACH
        density = (is_near / extents).sum(dim=0).sqrt().clamp(min=FAR)
        blur = (-(((positions[:, None] - positions) / BLUR) ** 2) / 2).softmax(dim=1)
        total = (blur @ density.log()).exp().cumsum(dim=0)
        return cls(torch.cat([total.new_zeros(1), total / total[-1]]))

    def to_square(self, positions: Tensor) -> Tensor:
        return _interpolated(positions, _edges(BINS), self.edges)

    def to_photo(self, positions: Tensor) -> Tensor:
        return _interpolated(positions, self.edges, _edges(BINS))

    def resampling(self, pixels: int, lines: int) -> Tensor:
        """Return the map (lines, pixels) from the photo to the square, antialiased."""
        widths = self.to_photo(_edges(lines)).diff() * pixels
        return _tents(self.to_photo(_centres(lines)), pixels, widths.clamp(min=1).float()[:, None])

    def unzooming(self, lines: int, pixels: int) -> Tensor:
        """Return the map (pixels, lines) that reads the square where each pixel went."""
        return _tents(self.to_square(_centres(pixels)), lines, 1.0)


class Zoom(NamedTuple):
    down: Axis
    across: Axis

    @classmethod
    def on(cls, boxes: Tensor) -> Zoom:
        """`boxes` (n, 4) are corners. With none, the photo is stretched evenly."""
        left, top, right, bottom = boxes.cpu().double().clamp(0, 1).unbind(dim=1)
        return cls(Axis.on(top, bottom), Axis.on(left, right))

    def boxes(self, corners: Tensor) -> Tensor:
        """Map corners (n, 4) from the photo to the square."""
        x, y = corners.cpu().double().view(-1, 2).unbind(dim=1)
        moved = torch.stack([self.across.to_square(x), self.down.to_square(y)], dim=1)
        return moved.view(-1, 4).to(corners)

    def square(self, photo: Tensor, side: int) -> Tensor:
        """Map (H, W, C) to floats (side, side, C)."""
        for axis in self:
            # Thin bands read each pixel about once, however large the photo is.
            bands = row_bands(axis.resampling(len(photo), side), CPU_BAND_VALUES, photo.device)
            rows = torch.cat([band @ photo[source].flatten(1).float() for _, source, band in bands])
            photo = rows.view(side, *photo.shape[1:]).transpose(0, 1)
        return photo


def _edges(count: int) -> Tensor:
    return torch.linspace(0, 1, count + 1, dtype=torch.float64)


def _centres(count: int) -> Tensor:
    return (torch.arange(count, dtype=torch.float64) + 0.5) / count


def _interpolated(x: Tensor, known_x: Tensor, known_y: Tensor) -> Tensor:
    x = x.clamp(0, 1)
    after = torch.searchsorted(known_x, x).clamp(1, len(known_x) - 1)
    share = (x - known_x[after - 1]) / (known_x[after] - known_x[after - 1])
    return known_y[after - 1].lerp(known_y[after], share)


def _tents(positions: Tensor, count: int, widths: Tensor | float) -> Tensor:
    """Return the weights (n, count) that interpolate at `positions`, over `widths` samples."""
    distances = (torch.arange(count) + 0.5 - (positions * count).float()[:, None]).abs_()
    weights = (1 - distances / widths).clamp_(min=0)
    return weights / weights.sum(dim=1, keepdim=True)
