"""The one implementation of a Swin block, and of a reduced span of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from token_adapter.ops.backend import is_tuned_cpu, reduction_work
from token_adapter.ops.linear import PIECE_ROWS, Dense, linear
from token_adapter.ops.window_attention import position_bias, window_attention
from token_adapter.ops.windows import Size, Tiling, Windows, grid_parts, whole_grid
from token_adapter.reduction.rows import take_rows
from token_adapter.reduction.windowed import eject_windows, inject_windows
from token_adapter.settings import Span


@dataclass(frozen=True)
class SwinView:
    """The parts of a Swin block, and the windows that it uses on the current grid."""

    norm1: Callable[[Tensor], Tensor]
    qkv: nn.Linear | Dense
    projection: nn.Linear | Dense
    norm2: Callable[[Tensor], Tensor]
    fc1: nn.Linear | Dense
    fc2: nn.Linear | Dense
    bias_table: Tensor  # ((2 wh - 1) * (2 ww - 1), heads)
    window: Size
    shift: Size
    scale: float | None = None
    rolls_first: bool = False
    drop_path: float = 0.0  # 0 outside training


def run_block(grid: Tensor, block: SwinView) -> Tensor:
    """Map (B, H, W, C) to the same shape."""
    batch, height, width, _ = map(int, grid.shape)
    tiling = Tiling((height, width), block.window, block.shift, block.rolls_first)
    tokens, bias = grid.flatten(1, 2), position_bias(block.bias_table, block.window)
    if not is_tuned_cpu(grid) or block.drop_path:
        return _transform(tokens, block, whole_grid(tiling, grid.device), bias).view(grid.shape)
    # Windows are independent, so a few go through the whole block while they are in cache.
    tokens = tokens.contiguous()
    result = torch.empty_like(tokens)
    for part in grid_parts(tiling, max(1, PIECE_ROWS // batch)):
        piece = _transform(take_rows(tokens, part.tokens), block, part.windows, bias)
        result.index_copy_(1, part.tokens, piece)
    return result.view(grid.shape)


def run_span(grid: Tensor, blocks: Sequence[SwinView], span: Span) -> Tensor:
    """Shrink `grid` (B, H, W, C), run `blocks` on what remains, and restore it."""
    with reduction_work():
        injection = inject_windows(grid, blocks[0].window, span.r, span.rp)
    reduced = injection.tokens
    for block in blocks:
        reduced = run_block(reduced, _with_window(block, injection.window))
    with reduction_work():
        return eject_windows(reduced, injection, span.eject_threshold)


def _transform(tokens: Tensor, block: SwinView, windows: Windows, bias: Tensor) -> Tensor:
    qkv = linear(block.norm1(tokens), block.qkv)
    attended = window_attention(qkv, block.qkv.bias, windows, bias, block.scale)
    tokens = tokens + _drop_path(linear(attended, block.projection), block.drop_path)
    hidden = linear(block.norm2(tokens), block.fc1, "gelu")
    return tokens + _drop_path(linear(hidden, block.fc2), block.drop_path)


def _drop_path(update: Tensor, rate: float) -> Tensor:
    return update * F.dropout(update.new_ones(len(update), 1, 1), rate) if rate else update


def _with_window(block: SwinView, window: Size) -> SwinView:
    """Give `block` a smaller window, half of it as the shift, and a resized bias table."""
    if window == block.window:
        return block
    table = block.bias_table.t().reshape(1, -1, 2 * block.window[0] - 1, 2 * block.window[1] - 1)
    table = F.interpolate(table.float(), (2 * window[0] - 1, 2 * window[1] - 1), mode="bilinear")
    shift = window[0] // 2 if block.shift[0] else 0, window[1] // 2 if block.shift[1] else 0
    return replace(block, bias_table=table[0].flatten(1).t(), window=window, shift=shift)
