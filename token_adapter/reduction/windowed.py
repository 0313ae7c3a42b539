"""The published method on a Swin grid, where each unshifted window is reduced on its own."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.reduction.paper import Injection, eject, inject

Size = tuple[int, int]


@dataclass(frozen=True)
class WindowInjection:
    tokens: Tensor  # (B, H', W', C): the reduced grid, without the padding that survived
    window: Size  # the reduced window
    original: Size  # H, W
    per_window: Injection


def inject_windows(
    grid: Tensor, window: Size, r: tuple[float, float], rp: tuple[float, float]
) -> WindowInjection:
    """Reduce every window of `grid` (B, H, W, C)."""
    size = int(grid.shape[1]), int(grid.shape[2])
    real = split_windows(torch.ones_like(grid[..., :1]), window)[..., 0] > 0
    injection = inject(split_windows(grid, window), r, rp, real)
    kept = int(injection.tokens.shape[1]), int(injection.tokens.shape[2])
    # Padding ranks last, so what survives of it is still at the bottom and right. Cropped here,
    # it comes back as each block's own padding.
    height, width = (
        lines // side * keep + min(lines % side, keep)
        for lines, side, keep in zip(size, window, kept, strict=True)
    )
    return WindowInjection(join_windows(injection.tokens, (height, width)), kept, size, injection)


def eject_windows(outputs: Tensor, injection: WindowInjection, threshold: float = 1.0) -> Tensor:
    """Restore `outputs` (B, H', W', C) to (B, H, W, C)."""
    restored = eject(split_windows(outputs, injection.window), injection.per_window, threshold)
    return join_windows(restored, injection.original)


def split_windows(grid: Tensor, window: Size) -> Tensor:
    """Pad (B, H, W, C) with zeros and cut it into (B * windows, wh, ww, C)."""
    below, right = -int(grid.shape[1]) % window[0], -int(grid.shape[2]) % window[1]
    if below or right:
        grid = F.pad(grid, (0, 0, 0, right, 0, below))
    tiles = grid.unflatten(2, (-1, window[1])).unflatten(1, (-1, window[0]))
    return tiles.transpose(2, 3).flatten(0, 2)


def join_windows(windows: Tensor, size: Size) -> Tensor:
    """Undo `split_windows` for a grid of `size`."""
    _, height, width, channels = map(int, windows.shape)
    down, across = -(-size[0] // height), -(-size[1] // width)
    tiles = windows.reshape(-1, down, across, height, width, channels).transpose(2, 3)
    return tiles.reshape(-1, down * height, across * width, channels)[:, : size[0], : size[1]]
