"""The one implementation of a Swin block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.blocks.view import View, in_grid_order
from token_adapter.ops.backend import is_tuned_cpu, keep_freed_memory, note
from token_adapter.ops.linear import PIECE_ROWS
from token_adapter.ops.rows import take_rows
from token_adapter.ops.sizes import length
from token_adapter.ops.window_attention import WindowAttention
from token_adapter.ops.windows import Size, Tiling, grid_parts
from token_adapter.reduction.groups import Groups


@dataclass(frozen=True, kw_only=True)
class SwinView(View):
    """A Swin block, with the windows that it uses on the current grid."""

    bias_table: Tensor  # ((2 wh - 1) * (2 ww - 1), heads)
    window: Size
    shift: Size
    rolls_first: bool = False

    def attention(self, grid: Size) -> WindowAttention:
        tiling = Tiling(grid, self.window, self.shift, self.rolls_first)
        return WindowAttention(tiling, self.bias_table, self.qkv.bias, self.scale)

    @property
    def tile(self) -> Size:
        return self.window

    def on_grid(
        self, tokens: Tensor, size: Size, window: Size | None = None, cells: Tensor | None = None
    ) -> Tensor:
        block = _with_window(self, window or self.window)
        return run_block(tokens.unflatten(1, size), block).flatten(1, 2)

    def on_groups(self, tokens: Tensor, size: Size, groups: Groups) -> Tensor:
        """The linear layers run on the groups, and attention in the windows as trained."""
        qkv = self.before_attention(tokens)
        summed = self.attention(size).sum_over_groups(qkv, groups.of_token)
        return self.finish(tokens, (summed / groups.sizes).to(tokens.dtype))

    def on_chosen(
        self, tokens: Tensor, size: Size, cells: Tensor, others: Sequence[Tensor]
    ) -> Tensor:
        attended = self.attention(size)(in_grid_order(self.before_attention(tokens), cells, others))
        return self.finish(tokens, take_rows(attended, cells[:, : tokens.shape[1]]))


def run_block(grid: Tensor, block: SwinView) -> Tensor:
    """Map (B, H, W, C) to the same shape."""
    batch, height, width, _ = map(length, grid.shape)
    tokens, attention = grid.flatten(1, 2), block.attention((height, width))
    if not is_tuned_cpu(grid) or not block.divisible:
        attended = attention(block.before_attention(tokens))
        return block.after_attention(tokens, attended).view(grid.shape)
    # Windows are independent, so a few go through the whole block while they are in cache.
    note("window attention", "PyTorch")
    keep_freed_memory()
    tokens = tokens.contiguous()
    result = torch.empty_like(tokens)
    for part in grid_parts(attention.tiling, max(1, PIECE_ROWS // batch)):
        piece = take_rows(tokens, part.tokens)
        attended = attention.in_part(part.runs, block.before_attention(piece))
        result.index_copy_(1, part.tokens, block.after_attention(piece, attended))
    return result.view(grid.shape)


def _with_window(block: SwinView, window: Size) -> SwinView:
    """Give `block` a smaller window, half of it as the shift, and a resized bias table."""
    if window == block.window:
        return block
    table = block.bias_table.t().reshape(1, -1, 2 * block.window[0] - 1, 2 * block.window[1] - 1)
    table = F.interpolate(table.float(), (2 * window[0] - 1, 2 * window[1] - 1), mode="bilinear")
    shift = window[0] // 2 if block.shift[0] else 0, window[1] // 2 if block.shift[1] else 0
    return replace(block, bias_table=table[0].flatten(1).t(), window=window, shift=shift)
