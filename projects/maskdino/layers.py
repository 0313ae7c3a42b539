"""Layers that the encoder and the decoder share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from token_adapter.blocks.deformable import BoundAttention
from token_adapter.ops.backend import shape_cache
from token_adapter.ops.levels import Levels
from token_adapter.ops.linear import linear

POINTS = 4  # per head and level; the official config key for it has no effect either


def sine_embedding(positions: Tensor, channels: int) -> Tensor:
    """Map positions (...) in [0, 1] to (..., channels), sines and cosines alternating."""
    angles = positions[..., None] * (2 * math.pi) / _wavelengths(channels, positions.device)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


@shape_cache
def _wavelengths(channels: int, device: torch.device) -> Tensor:
    return 10000 ** (torch.arange(channels // 2, device=device) * (2 / channels))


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
        self.n_heads, self.n_points = heads, POINTS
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

    def bind(self, tokens: Tensor, levels: Levels, queries: int) -> BoundAttention:
        return BoundAttention(self, tokens, levels, queries)
