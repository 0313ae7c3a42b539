"""Layers that the encoder and the decoder share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from token_adapter.ops.canvas import Canvas
from token_adapter.ops.deformable import KernelSampler, Sampler, make_sampler, point_weights
from token_adapter.ops.levels import Levels, point_levels
from token_adapter.ops.linear import Dense, linear

POINTS = 4  # per head and level; the official config key for it has no effect either


def sine_embedding(positions: Tensor, channels: int) -> Tensor:
    """Map positions (...) in [0, 1] to (..., channels), sines and cosines alternating."""
    exponents = torch.arange(channels // 2, device=positions.device) * (2 / channels)
    angles = positions[..., None] * (2 * math.pi) / 10000**exponents
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class Mlp(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers, start=1):
            assert isinstance(layer, nn.Linear)
            x = linear(x, layer, "relu" if index < len(self.layers) else "none")
        return x


class DeformableAttention(nn.Module):
    def __init__(self, width: int, heads: int, levels: int) -> None:
        super().__init__()
        self.heads = heads
        self.sampling_offsets = nn.Linear(width, heads * levels * POINTS * 2)
        self.attention_weights = nn.Linear(width, heads * levels * POINTS)
        self.value_proj = nn.Linear(width, width)
        self.output_proj = nn.Linear(width, width)
        # Each head starts by looking along a direction of its own, 1 to 4 steps out.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin()], dim=1)
        directions = directions / directions.abs().amax(dim=1, keepdim=True)
        offsets = directions[:, None, None] * torch.arange(1, POINTS + 1)[:, None]
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        self.sampling_offsets.bias.data.copy_(offsets.expand(-1, levels, -1, -1).flatten())
        nn.init.xavier_uniform_(self.value_proj.weight)
        nn.init.xavier_uniform_(self.output_proj.weight)

    def bind(
        self, tokens: Tensor, levels: Levels, queries: int, canvas: Canvas | None = None
    ) -> BoundAttention:
        """Prepare to attend to `tokens` (B, S, C), for `queries` queries in all.

        A `canvas` for these levels is painted over.
        """
        if canvas is not None:
            canvas.paint(tokens, self.value_proj)
            return BoundAttention(self, canvas.sample, levels)
        sampler = make_sampler(tokens, self.value_proj, levels, self.heads, POINTS, queries)
        return BoundAttention(self, sampler, levels)


class BoundAttention:
    """Deformable attention over fixed values, to be called on any share of the queries."""

    def __init__(self, module: DeformableAttention, sampler: Sampler, levels: Levels) -> None:
        self.sampler, self.heads, self.output = sampler, module.heads, module.output_proj
        offsets, logits = module.sampling_offsets, module.attention_weights
        # One product gives all x offsets, all y offsets and all logits, each contiguous.
        self.points = Dense(
            torch.cat([offsets.weight[0::2], offsets.weight[1::2], logits.weight]),
            torch.cat([offsets.bias[0::2], offsets.bias[1::2], logits.bias]),
            (offsets, logits),
        )
        if not isinstance(sampler, KernelSampler):
            sizes = point_levels(levels, self.heads, POINTS, offsets.weight.device).float()
            self.heights, self.widths = sizes[0], sizes[1]

    def __call__(self, queries: Tensor, references: Tensor) -> Tensor:
        """Map queries (B, Q, C) to their update.

        References are relative centres (B, Q, 2), for offsets in pixels of each level, or boxes
        (B, Q, 4), for offsets in eighths of the box.
        """
        offsets = linear(queries, self.points)
        if isinstance(self.sampler, KernelSampler):
            return linear(self.sampler.from_offsets(offsets, references), self.output)
        points = offsets.float().unflatten(2, (3, self.heads, -1))
        x, y, logits = points.unbind(dim=2)  # (B, Q, H, L P)
        box = references[..., None, None].unbind(dim=2)
        if len(box) == 2:
            x, y = torch.addcmul(x, box[0], self.widths), torch.addcmul(y, box[1], self.heights)
        else:
            x = torch.addcmul(box[0], x, box[2] / (2 * POINTS)) * self.widths
            y = torch.addcmul(box[1], y, box[3] / (2 * POINTS)) * self.heights
        return linear(self.sampler(x, y, point_weights(logits)), self.output)
