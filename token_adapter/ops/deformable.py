"""Multi-scale deformable sampling.

Shapes: S tokens of C = H * D channels (H heads) lie in L levels. Each of Q queries reads P points
per head and level. Coordinates `x`, `y` and `weights` are (B, Q, H, L * P). Coordinates are in
pixels of their level, with the first pixel's centre at 0.5. Sampling is bilinear and zero outside.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from token_adapter.ops import backend, self_check
from token_adapter.ops.backend import is_tuned_cpu
from token_adapter.ops.canvas import Canvas
from token_adapter.ops.levels import Levels, point_levels, stack_levels
from token_adapter.ops.linear import linear

MANY_QUERIES = 4096  # from here on, the kernel uses larger programs

Sampler = Callable[[Tensor, Tensor, Tensor], Tensor]  # x, y, weights to (B, Q, C)


def make_sampler(
    tokens: Tensor,
    projection: nn.Linear,
    levels: Levels,
    heads: int,
    points: int,
    queries: int,
    padding: Tensor | None = None,
) -> Sampler | KernelSampler:
    """Prepare to sample `projection(tokens)`, for `queries` queries in any number of calls.

    Values are zero where `padding` (B, S) is true.
    """
    if is_tuned_cpu(tokens):
        backend.note("deformable attention", "embedding_bag")
        if queries * heads < tokens.shape[1]:
            return partial(
                sample_then_project, tokens.contiguous(), projection, levels, padding=padding
            )
        canvas = Canvas(tokens, levels, heads, projection.bias.dtype)
        canvas.paint(tokens, projection, padding)
        return canvas.sample
    values = linear(tokens, projection).unflatten(2, (heads, -1))
    if padding is not None:
        values = values.masked_fill(padding[..., None, None], 0)
    shape = heads, int(values.shape[3]), len(levels), points, queries >= MANY_QUERIES
    form = values.dtype, values.device, *shape
    if self_check.uses_kernel("deformable attention", probe_kernel, values, *form):
        return KernelSampler(values, levels)
    if values.requires_grad and not backend.is_recording():
        # The samples are 8 times the size of all that they come from, so backward takes them again.
        return partial(checkpoint, sample_grids, values, levels, use_reentrant=False)
    return partial(sample_grids, values, levels)


@dataclass(eq=False)
class KernelSampler:
    values: Tensor  # (B, S, H, D)
    levels: Levels

    def from_offsets(self, offsets: Tensor, references: Tensor) -> Tensor:
        """Place the points, weigh them and sample, with no coordinates ever written to memory.

        `offsets` (B, Q, 3 H L P) are all x offsets, all y offsets and all logits. They count pixels
        from relative centres (B, Q, 2), or 1 / (2 P) of relative boxes (B, Q, 4). As
        (B, Q, L, 2 or 4) the references differ by level.
        """
        from token_adapter.ops.kernels import deformable as kernel

        launch = kernel.operator if backend.needs_operator() else kernel.launch_offsets
        heads = self.values.shape[2]
        points = offsets.shape[2] // (3 * heads * len(self.levels))
        table = point_levels(self.levels, heads, points, offsets.device)
        many = offsets.shape[1] >= MANY_QUERIES
        return launch(self.values, table, offsets, references, points, many)


def point_weights(logits: Tensor) -> Tensor:
    """Return the softmax over the last axis of (B, Q, H, L * P)."""
    if not is_tuned_cpu(logits):
        return logits.softmax(dim=3)
    # A CPU's softmax is slow on so short an axis. Within these bounds it needs no maximum.
    weights = logits.exp()
    totals = weights @ weights.new_ones(weights.shape[3])
    least, most = totals.aminmax()
    return weights.div_(totals[..., None]) if least > 1e-25 and most < 1e25 else logits.softmax(3)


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
    tokens: Tensor,
    projection: nn.Linear,
    levels: Levels,
    x: Tensor,
    y: Tensor,
    weights: Tensor,
    padding: Tensor | None = None,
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
    if padding is not None:
        shares.masked_fill_(padding.flatten()[index], 0)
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


def probe_kernel(
    dtype: torch.dtype,
    device: torch.device,
    heads: int,
    depth: int,
    level_count: int,
    points: int,
    many: bool,
) -> tuple[Tensor, Tensor]:
    """Run the kernel and PyTorch on shared centres and on boxes by level, across the borders."""
    random = self_check.random_source(device)
    levels = stack_levels([(2 + index, 7 - index % 3) for index in range(level_count)])
    tokens = sum(level.height * level.width for level in levels)
    sampler = KernelSampler(random(2, tokens, heads, depth).to(dtype), levels)
    queries = MANY_QUERIES + 3 if many else 11
    offsets = (2 * random(2, queries, 3, heads, level_count * points)).to(dtype)
    boxes = random(2, queries, level_count, 4).sigmoid()

    heights, widths, _ = point_levels(levels, heads, points, device)
    across, down, logits = offsets.float().unbind(dim=2)
    x, y, width, height = boxes.repeat_interleave(points, dim=2)[:, :, None].unbind(dim=4)
    around_centres = x[..., :1] * widths + across, y[..., :1] * heights + down
    within_boxes = (
        (x + across * width / (2 * points)) * widths,
        (y + down * height / (2 * points)) * heights,
    )
    actual, expected = [], []
    for references, where in ((boxes[:, :, 0, :2], around_centres), (boxes, within_boxes)):
        actual.append(sampler.from_offsets(offsets.flatten(2), references))
        expected.append(sample_grids(sampler.values, levels, *where, logits.softmax(dim=3)))
    return torch.stack(actual), torch.stack(expected)
