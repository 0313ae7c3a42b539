"""Feature maps of several sizes, in one flat table of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from token_adapter.ops.backend import shape_cache
from token_adapter.ops.sizes import length


class Level(NamedTuple):
    height: int
    width: int
    start: int  # index of its first token

    def grid(self, tokens: Tensor) -> Tensor:
        """View this level of (B, S, ...) as (B, height, width, ...)."""
        level = tokens[:, self.start : self.start + self.height * self.width]
        return level.unflatten(1, (self.height, self.width))

    def centres(self, device: torch.device) -> Tensor:
        """Return the relative x and y of each token, (height * width, 2)."""
        x = (torch.arange(self.width, device=device) + 0.5) / self.width
        y = (torch.arange(self.height, device=device) + 0.5) / self.height
        return torch.stack(torch.broadcast_tensors(x, y[:, None]), dim=2).flatten(0, 1)


Levels = tuple[Level, ...]


def stack_levels(sizes: Sequence[Sequence[int]]) -> Levels:
    levels, start = [], 0
    for height, width in sizes:
        levels.append(Level(length(height), length(width), start))
        start = start + length(height) * length(width)
    return tuple(levels)


def finest_level(levels: Levels) -> Level:
    areas = [level.height * level.width for level in levels]
    return levels[areas.index(max(areas))]


@shape_cache
def point_levels(levels: Levels, heads: int, points: int, device: torch.device) -> Tensor:
    """Return the height, width and start of each point's level, (3, H, L * P)."""
    # Filled on the device, since a CUDA graph cannot hold a copy from the host.
    numbers = [
        torch.zeros(1, dtype=torch.long, device=device) + number
        for level in levels
        for number in level
    ]
    table = torch.cat(numbers).view(-1, 3).t()
    return table[:, None, :, None].expand(-1, heads, -1, points).flatten(2).contiguous()
