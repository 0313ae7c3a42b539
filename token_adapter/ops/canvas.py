"""Deformable sampling for many queries on CPU. `deformable` states the shapes."""

from __future__ import annotations

from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.ops.backend import shape_cache
from token_adapter.ops.levels import Levels, point_levels
from token_adapter.ops.linear import PIECE_ROWS, linear

FRAME = 3  # a line of zeros before a level, and two after: a clamped point still reads its next


class Canvas:
    """All levels' values in one image, with zeros between them, for many queries on CPU.

    A bilinear sample is a weighted sum of four table rows, which is `embedding_bag`. The zeros
    replace bounds checks, and one pitch for all levels lets the four corners share one index.
    """

    def __init__(self, tokens: Tensor, levels: Levels, heads: int, dtype: torch.dtype) -> None:
        """Make room for as many values as `tokens` (B, S, C). `paint` fills it."""
        batch, _, channels = tokens.shape
        self.levels, self.heads = levels, heads
        self.pitch, tops = _layout(levels)
        canvas = tokens.new_empty(batch, tops[-1], self.pitch, channels, dtype=dtype)
        self.table, self.targets = canvas.view(-1, channels // heads), []
        for level, (top, bottom) in zip(levels, pairwise(tops), strict=True):
            # No sample reads beyond its level's frame, so the rest of the canvas is never touched.
            framed = canvas[:, top:bottom, : level.width + FRAME]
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


def _layout(levels: Levels) -> tuple[int, list[int]]:
    """Stack the framed levels. Returns the pitch, and each frame's top and then the height."""
    tops = accumulate((level.height + FRAME for level in levels), initial=0)
    return max(level.width for level in levels) + FRAME, list(tops)


@shape_cache
def _canvas_points(levels: Levels, heads: int, points: int) -> tuple[Tensor, Tensor]:
    """Return each point's largest y and x (2, H, L * P), and its first table row (H, L * P)."""
    pitch, tops = _layout(levels)
    limits = point_levels(levels, heads, points, torch.device("cpu"))[:2] + 1.0
    pixels = torch.tensor(tops[:-1]).repeat_interleave(points) * pitch
    return limits, (pixels * heads + torch.arange(heads)[:, None]).int()
