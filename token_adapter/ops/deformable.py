"""Multi-scale deformable sampling.

Shapes: S tokens of C = H * D channels (H heads) lie in L levels. Each of Q queries reads P points
per head and level. Coordinates `x`, `y` and `weights` are (B, Q, H, L * P). Coordinates are in
pixels of their level, with the first pixel's centre at 0.5. Sampling is bilinear and zero outside.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.ops.backend import is_tuned_cpu, shape_cache
from token_adapter.ops.linear import PIECE_ROWS, linear

Sampler = Callable[[Tensor, Tensor, Tensor], Tensor]  # x, y, weights to (B, Q, C)


class Level(NamedTuple):
    height: int
    width: int
    start: int  # index of its first token

    def grid(self, tokens: Tensor) -> Tensor:
        """View this level of (B, S, ...) as (B, height, width, ...)."""
        own = tokens[:, self.start : self.start + self.height * self.width]
        return own.unflatten(1, (self.height, self.width))


Levels = tuple[Level, ...]


def stack_levels(sizes: Sequence[Sequence[int]]) -> Levels:
    levels, start = [], 0
    for height, width in sizes:
        levels.append(Level(int(height), int(width), start))
        start += int(height) * int(width)
    return tuple(levels)


@shape_cache
def point_levels(levels: Levels, heads: int, points: int, device: torch.device) -> Tensor:
    """Return the height, width and start of each point's level, (3, H, L * P)."""
    table = torch.tensor([list(level) for level in levels], device=device).t()
    return table[:, None, :, None].expand(-1, heads, -1, points).flatten(2).contiguous()


def make_sampler(
    tokens: Tensor, projection: nn.Linear, levels: Levels, heads: int, queries: int
) -> Sampler:
    """Prepare to sample `projection(tokens)`, for `queries` queries in any number of calls."""
    if not is_tuned_cpu(tokens):
        values = linear(tokens, projection).unflatten(2, (heads, -1))
        return partial(sample_grids, values, levels)
    if queries * heads < tokens.shape[1]:
        return partial(sample_then_project, tokens, projection, levels)
    return Canvas(tokens, projection, levels, heads).sample


def sample_grids(values: Tensor, levels: Levels, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Sample `values` (B, S, H, D) with `grid_sample`. This is the plain, differentiable form."""
    batch, queries, heads, _ = x.shape
    per_level = (
        part.float().transpose(1, 2).flatten(0, 1).chunk(len(levels), dim=2)  # (B H, Q, P)
        for part in (x, y, weights)
    )
    total: Tensor | float = 0.0
    for level, across, down, weight in zip(levels, *per_level, strict=True):
        image = level.grid(values).permute(0, 3, 4, 1, 2).flatten(0, 1).float()
        where = torch.stack([across * (2 / level.width), down * (2 / level.height)], dim=3) - 1
        sampled = F.grid_sample(image, where, align_corners=False)  # (B H, D, Q, P)
        total = total + (sampled * weight[:, None]).sum(dim=3)
    assert isinstance(total, Tensor)
    return total.view(batch, heads, -1, queries).permute(0, 3, 1, 2).flatten(2)


def sample_then_project(
    tokens: Tensor, projection: nn.Linear, levels: Levels, x: Tensor, y: Tensor, weights: Tensor
) -> Tensor:
    """Sample `tokens` (B, S, C) and project the samples: far less work when queries are few."""
    batch, queries, heads, points = x.shape
    heights, widths, starts = point_levels(levels, heads, points // len(levels), x.device)
    columns, across = _neighbours(x, widths)
    rows, down = _neighbours(y, heights)
    images = torch.arange(batch, device=x.device).view(-1, 1, 1, 1) * tokens.shape[1]
    first = (images + starts)[..., None] + rows * widths[..., None]
    index = (first[..., None] + columns[..., None, :]).view(-1, 4 * points)
    shares = ((weights[..., None] * down)[..., None] * across[..., None, :]).view(-1, 4 * points)
    sampled = F.embedding_bag(
        index, tokens.flatten(0, 1), per_sample_weights=shares.to(tokens.dtype), mode="sum"
    )
    matrices = projection.weight.to(tokens.dtype).unflatten(0, (heads, -1))  # (H, D, C)
    projected = torch.einsum("qhc,hdc->qhd", sampled.unflatten(0, (-1, heads)), matrices)
    # The bias counts only as far as the points fell inside their level.
    inside = shares.sum(dim=1).view(-1, heads, 1)
    return (projected + inside * projection.bias.view(heads, -1)).reshape(batch, queries, -1)


def _neighbours(position: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two pixels around each position and their weights, each (..., 2)."""
    before = (position - 0.5).floor()
    fraction = position - 0.5 - before
    pixels = torch.stack([before, before + 1], dim=-1).long()
    inside = (pixels >= 0) & (pixels < size[..., None])
    return pixels * inside, torch.stack([1 - fraction, fraction], dim=-1) * inside


class Canvas:
    """All levels' values in one image, with zeros between them, for many queries on CPU.

    A bilinear sample is a weighted sum of four table rows, which is `embedding_bag`. The zeros
    replace bounds checks, and one pitch for all levels lets the four corners share one index.
    """

    def __init__(self, tokens: Tensor, projection: nn.Linear, levels: Levels, heads: int) -> None:
        batch, _, channels = tokens.shape
        self.levels, self.heads = levels, heads
        self.pitch, self.height, corners = _pack(levels)
        canvas = projection.weight.new_zeros(batch, self.height, self.pitch, channels)
        for level, (top, left) in zip(levels, corners, strict=True):
            target = canvas[:, top + 1 :, left + 1 :][:, : level.height, : level.width]
            step = max(1, PIECE_ROWS // (batch * level.width))
            for rows, into in zip(
                level.grid(tokens).split(step, dim=1), target.split(step, dim=1), strict=True
            ):
                into.copy_(linear(rows, projection))
        self.table = canvas.view(-1, channels // heads)

    def sample(self, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        batch, queries, heads, points = x.shape
        limits, origins = _canvas_points(self.levels, heads, points // len(self.levels))
        # Half a pixel on, coordinates count from the centre of the border's first pixel.
        x, y = (x + 0.5).clamp_min_(0), (y + 0.5).clamp_min_(0)
        x, y = x.clamp_max_(limits[1]), y.clamp_max_(limits[0])
        index = x.int().add_(y.int(), alpha=self.pitch)
        index = torch.add(origins, index, alpha=heads, out=index)
        if batch > 1:
            index = index + torch.arange(batch).view(-1, 1, 1, 1) * (len(self.table) // batch)
        lower = y.frac_().mul_(weights)
        upper = weights - lower
        lower_right, upper_right = lower * x.frac_(), upper * x
        corners = (
            (0, upper.sub_(upper_right)),
            (1, upper_right),
            (self.pitch, lower.sub_(lower_right)),
            (self.pitch + 1, lower_right),
        )
        index = index.view(-1, points)
        first, *others = (
            F.embedding_bag(
                index,
                self.table[offset * heads :],
                per_sample_weights=share.view(-1, points).to(self.table.dtype),
                mode="sum",
            )
            for offset, share in corners
        )
        for other in others:
            first += other
        return first.view(batch, queries, -1)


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
