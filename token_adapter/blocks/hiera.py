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
from token_adapter.ops.windows import Size


@dataclass(frozen=True, kw_only=True)
class HieraView(MixedView):
    def on_grid(
        self, tokens: Tensor, size: Size, window: Size | None = None, cells: Tensor | None = None
    ) -> Tensor:
        if self.window is None:
            return super().on_grid(tokens, size)
        tile = window or self.window

        def run(band: Tensor) -> Tensor:
            rows = band.flatten(1, 2)
            attended = self._attend(self.before_attention(rows).unflatten(1, band.shape[1:3]), tile)
            return self.after_attention(rows, attended.flatten(1, 2)).view_as(band)

        return self._by_bands(run, tokens.unflatten(1, size), tile).flatten(1, 2)

    def pooling(self, grid: Tensor, shortcut: nn.Linear, stride: Size) -> Tensor:
        """Run a stage's first block, which maps (B, H, W, C) to (B, H / s, W / s, C')."""

        def run(band: Tensor) -> Tensor:
            normalised = self.norm1(band)
            rest = _pooled(linear(normalised, shortcut), stride).to(band.dtype)
            tile = self.window or (int(band.shape[1]), int(band.shape[2]))
            attended = self._attend(linear(normalised, self.qkv), tile, stride)
            return self.after_attention(rest.flatten(1, 2), attended.flatten(1, 2)).view_as(rest)

        return run(grid) if self.window is None else self._by_bands(run, grid, self.window)

    def _by_bands(self, run: Callable[[Tensor], Tensor], grid: Tensor, window: Size) -> Tensor:
        if not (is_tuned_cpu(grid) and self.divisible):
            return run(grid)
        batch, height, width, _ = grid.shape
        bands, windows = -(-batch * height * width // PIECE_ROWS), -(-height // window[0])
        return torch.cat([run(band) for band in grid.split(-(-windows // bands) * window[0], 1)], 1)

    def _in_windows(
        self, qkv: Tensor, size: Size, window: Size, rows: Tensor | None = None
    ) -> Tensor:
        qkv = qkv if rows is None else take_rows(qkv, rows)
        return self._attend(qkv.unflatten(1, size), window).flatten(1, 2)

    def _attend(self, qkv: Tensor, window: Size, stride: Size = (1, 1)) -> Tensor:
        """Map (B, H, W, 3 C) to (B, H / s, W / s, C)."""
        batch, height, width, channels = map(int, qkv.shape)
        down, across = -(-height // window[0]), -(-width // window[1])
        below, beside = down * window[0] - height, across * window[1] - width
        if below or beside:
            # Padding is zero after the first norm, so its q, k and v are the projection's bias.
            assert self.qkv.bias is not None
            bias = self.qkv.bias.to(qkv.dtype)
            qkv = torch.cat([qkv, bias.expand(batch, height, beside, -1)], dim=2)
            qkv = torch.cat([qkv, bias.expand(batch, below, width + beside, -1)], dim=1)
        windows = qkv.reshape(batch * down, window[0], across, window[1], channels).transpose(1, 2)
        windows = windows.reshape(-1, *window, channels)
        q, k, v = by_head(windows.flatten(1, 2), 3, self.heads)
        if stride != (1, 1):
            queries = _pooled(windows[..., : channels // 3], stride)
            (q,) = by_head(queries.flatten(1, 2), 1, self.heads)
        rows, columns = window[0] // stride[0], window[1] // stride[1]
        attended = attend(q, k, v, None, self.scale).reshape(
            -1, across, rows, columns, channels // 3
        )
        attended = attended.transpose(1, 2).reshape(batch, down * rows, across * columns, -1)
        return attended[:, : height // stride[0], : width // stride[1]]


def _pooled(grid: Tensor, stride: Size) -> Tensor:
    return F.max_pool2d(grid.permute(0, 3, 1, 2), stride).permute(0, 2, 3, 1)
