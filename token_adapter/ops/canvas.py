"""Deformable sampling for many queries on CPU. `deformable` states the shapes."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.ops.backend import shape_cache
from token_adapter.ops.levels import Levels, point_levels
from token_adapter.ops.linear import PIECE_ROWS, linear


class Canvas:
    """All levels' values in one image, with zeros between them, for many queries on CPU.

    A bilinear sample is a weighted sum of four table rows, which is `embedding_bag`. The zeros
    replace bounds checks, and one pitch for all levels lets the four corners share one index.
    """

    def __init__(self, tokens: Tensor, levels: Levels, heads: int, dtype: torch.dtype) -> None:
        """Make room for as many values as `tokens` (B, S, C). `paint` fills it."""
        batch, _, channels = tokens.shape
        self.levels, self.heads = levels, heads
        self.pitch, self.height, corners = _pack(levels)
        canvas = tokens.new_empty(batch, self.height, self.pitch, channels, dtype=dtype)
        self.table, self.targets = canvas.view(-1, channels // heads), []
        for level, (top, left) in zip(levels, corners, strict=True):
            # No sample reads beyond its level's frame, so the rest of the canvas is never touched.
            framed = canvas[:, top : top + level.height + 3, left : left + level.width + 3]
            for border in (framed[:, :1], framed[:, -2:], framed[:, :, :1], framed[:, :, -2:]):
                border.zero_()
            self.targets.append(framed[:, 1:-2, 1:-2])

    def paint(self, tokens: Tensor, projection: nn.Linear, padding: Tensor | None = None) -> None:
        """Replace the values by `projection(tokens)`, or by zero where `padding` (B, S) is true."""
        for level, target in zip(self.levels, self.targets, strict=True):
            step = max(1, PIECE_ROWS // (len(tokens) * level.width))
            for rows, into in zip(
                level.grid(tokens).split(step, dim=1), target.split(step, dim=1), strict=True
            ):
                into.copy_(linear(rows, projection))
            if padding is not None:
                target[level.grid(padding).nonzero(as_tuple=True)] = 0

    def sample(self, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        batch, queries, heads, points = x.shape
        limits, origins = _canvas_points(self.levels, heads, points // len(self.levels))
        # Half a pixel on, coordinates count from the centre of the border's first pixel.
        x, y = (x + 0.5).clamp_min_(0), (y + 0.5).clamp_min_(0)
        x, y = x.clamp_max_(limits[1]), y.clamp_max_(limits[0])
        index = x.int().add_(y.int(), alpha=self.pitch)
        index = torch.add(origins, index, alpha=heads, out=index)
        if batch > 1:
            index += torch.arange(batch).view(-1, 1, 1, 1) * (len(self.table) // batch)
        lower = y.frac_().mul_(weights).view(-1, points)
        upper, right = weights.reshape(-1, points) - lower, x.frac_().view(-1, points)
        shares = lower.new_empty(len(lower), 4, points)
        for row, share in ((0, upper), (2, lower)):
            torch.sub(share, torch.mul(share, right, out=shares[:, row + 1]), out=shares[:, row])
        # One bag for all four corners is a quarter faster than four bags.
        index = index.view(-1, 1, points) + _corners(self.pitch, heads, points)
        shares = shares.flatten(1).to(self.table.dtype)
        sampled = F.embedding_bag(
            index.flatten(1), self.table, per_sample_weights=shares, mode="sum"
        )
        return sampled.view(batch, queries, -1)


@shape_cache
def _corners(pitch: int, heads: int, points: int) -> Tensor:
    """Return the table rows (4, L * P) from a point's upper left pixel to each of its four."""
    steps = torch.tensor([0, 1, pitch, pitch + 1], dtype=torch.int32) * heads
    return steps[:, None].repeat(1, points)


def _pack(levels: Levels) -> tuple[int, int, list[tuple[int, int]]]:
    """Put the levels on shelves. Returns the pitch, the height and each border's top left."""
    # A coordinate clamped to the far border still reads the pixel after it, with weight 0.
    pitch = max(level.width for level in levels) + 3
    corners, top, left, bottom = [], 0, 0, 0
    for level in levels:
        if left + level.width + 3 > pitch:
            top, left = bottom, 0
        corners.append((top, left))
        left, bottom = left + level.width + 3, max(bottom, top + level.height + 3)
    return pitch, bottom, corners


@shape_cache
def _canvas_points(levels: Levels, heads: int, points: int) -> tuple[Tensor, Tensor]:
    """Return each point's largest y and x (2, H, L * P), and its first table row (H, L * P)."""
    pitch, _, corners = _pack(levels)
    limits = point_levels(levels, heads, points, torch.device("cpu"))[:2] + 1.0
    pixels = torch.tensor([top * pitch + left for top, left in corners]).repeat_interleave(points)
    return limits, (pixels * heads + torch.arange(heads)[:, None]).int()
