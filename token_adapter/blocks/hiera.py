"""The blocks of Hiera, SAM 2's encoder: windowed or global, with no positions of their own.

Its first stages have tens of thousands of tokens in tiny windows. The windows are never shifted,
so on a CPU a band of them goes through the whole block while it is in cache.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.blocks.mixed import MixedView
from token_adapter.ops.backend import is_tuned_cpu
from token_adapter.ops.global_attention import attend, by_head
from token_adapter.ops.linear import PIECE_ROWS, linear
from token_adapter.ops.rows import take_rows
from token_adapter.ops.window_attention import with_padding_row
from token_adapter.ops.windows import Size, Tiling, whole_grid
from token_adapter.reduction.paper import join_windows


@dataclass(frozen=True, kw_only=True)
class HieraView(MixedView):
    def on_grid(
        self, tokens: Tensor, size: Size, window: Size | None = None, cells: Tensor | None = None
    ) -> Tensor:
        if self.window is None:
            return super().on_grid(tokens, size)
        tile = window or self.window

        def run(band: Tensor) -> Tensor:
            band_size = int(band.shape[1]), int(band.shape[2])
            return MixedView.on_grid(self, band.flatten(1, 2), band_size, tile).view_as(band)

        return self._by_bands(run, tokens.unflatten(1, size), tile).flatten(1, 2)

    def pooling(self, grid: Tensor, shortcut: nn.Linear, stride: Size) -> Tensor:
        """Run a stage's first block, which maps (B, H, W, C) to (B, H / s, W / s, C')."""

        def run(band: Tensor) -> Tensor:
            normalised = self.norm1(band)
            rest = _pooled(linear(normalised, shortcut), stride).to(band.dtype)
            attended = self._attend_pooled(linear(normalised, self.qkv), stride)
            return self.after_attention(rest.flatten(1, 2), attended.flatten(1, 2)).view_as(rest)

        return run(grid) if self.window is None else self._by_bands(run, grid, self.window)

    def _by_bands(self, run: Callable[[Tensor], Tensor], grid: Tensor, window: Size) -> Tensor:
        if not (is_tuned_cpu(grid) and self.divisible):
            return run(grid)
        batch, height, width, _ = grid.shape
        bands, windows = -(-batch * height * width // PIECE_ROWS), -(-height // window[0])
        return torch.cat([run(band) for band in grid.split(-(-windows // bands) * window[0], 1)], 1)

    def _attend_pooled(self, qkv: Tensor, stride: Size) -> Tensor:
        """Map (B, H, W, 3 C) to (B, H / s, W / s, C), with each window's queries pooled."""
        _, height, width, channels = map(int, qkv.shape)
        window = self.window or (height, width)
        source = whole_grid(Tiling((height, width), window), qkv.device).source
        table = with_padding_row(qkv.flatten(1, 2), self.qkv.bias)
        windows = take_rows(table, source.flatten()).view(-1, *window, channels)
        queries = _pooled(windows[..., : channels // 3], stride)
        (q,) = by_head(queries.flatten(1, 2), 1, self.heads)
        _, k, v = by_head(windows.flatten(1, 2), 3, self.heads)
        attended = attend(q, k, v, None, self.scale).reshape(queries.shape)
        down, across = -(-height // window[0]), -(-width // window[1])
        grid = join_windows(attended, (down * queries.shape[1], across * queries.shape[2]))
        return grid[:, : height // stride[0], : width // stride[1]]


def _pooled(grid: Tensor, stride: Size) -> Tensor:
    return F.max_pool2d(grid.permute(0, 3, 1, 2), stride).permute(0, 2, 3, 1)
