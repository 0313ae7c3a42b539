"""The one implementation of a Swin block, and of a reduced span of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.hosts.block import BlockView
from token_adapter.ops.backend import is_tuned_cpu, note, reduction_work
from token_adapter.ops.linear import PIECE_ROWS, in_pieces
from token_adapter.ops.rows import take_rows
from token_adapter.ops.window_attention import WindowAttention
from token_adapter.ops.windows import Size, Tiling, grid_parts
from token_adapter.reduction.groups import Groups
from token_adapter.reduction.methods import group_tokens
from token_adapter.reduction.windowed import eject_windows, inject_windows
from token_adapter.settings import Span


@dataclass(frozen=True, kw_only=True)
class SwinView(BlockView):
    """A Swin block, with the windows that it uses on the current grid."""

    bias_table: Tensor  # ((2 wh - 1) * (2 ww - 1), heads)
    window: Size
    shift: Size
    rolls_first: bool = False

    def attention(self, grid: Size) -> WindowAttention:
        tiling = Tiling(grid, self.window, self.shift, self.rolls_first)
        return WindowAttention(tiling, self.bias_table, self.qkv.bias, self.scale)


def run_block(grid: Tensor, block: SwinView) -> Tensor:
    """Map (B, H, W, C) to the same shape."""
    batch, height, width, _ = map(int, grid.shape)
    tokens, attention = grid.flatten(1, 2), block.attention((height, width))
    if not is_tuned_cpu(grid) or block.drop_path:
        attended = attention(block.before_attention(tokens))
        return block.after_attention(tokens, attended).view(grid.shape)
    # Windows are independent, so a few go through the whole block while they are in cache.
    note("window attention", "PyTorch")
    tokens, bias = tokens.contiguous(), attention.position_bias()
    result = torch.empty_like(tokens)
    for part in grid_parts(attention.tiling, max(1, PIECE_ROWS // batch)):
        piece = take_rows(tokens, part.tokens)
        attended = attention.within(part.windows, block.before_attention(piece), bias)
        result.index_copy_(1, part.tokens, block.after_attention(piece, attended))
    return result.view(grid.shape)


def run_span(grid: Tensor, blocks: Sequence[SwinView], span: Span) -> Tensor:
    """Shrink `grid` (B, H, W, C), run `blocks` on what remains, and restore it."""
    if span.method == "paper":
        with reduction_work():
            injection = inject_windows(grid, blocks[0].window, span.r, span.rp)
        reduced = injection.tokens
        for block in blocks:
            reduced = run_block(reduced, _with_window(block, injection.window))
        with reduction_work():
            return eject_windows(reduced, injection, span.eject_threshold)

    size = int(grid.shape[1]), int(grid.shape[2])
    grouped = group_tokens(grid.flatten(1, 2), size, span)
    means = grouped.means
    for block in blocks:
        means = _run_on_groups(means, grouped.groups, size, block)
    return grouped.restore(means).view(grid.shape)


def _run_on_groups(means: Tensor, groups: Groups, size: Size, block: SwinView) -> Tensor:
    """Run the linear layers on the groups (B, M, C), and attend in the windows as trained."""
    summed = block.attention(size).sum_over_groups(block.before_attention(means), groups.of_token)
    attended = (summed / groups.sizes).to(means.dtype)
    if block.drop_path:  # one draw must cover the whole image
        return block.after_attention(means, attended)
    return in_pieces(block.after_attention, means, attended)


def _with_window(block: SwinView, window: Size) -> SwinView:
    """Give `block` a smaller window, half of it as the shift, and a resized bias table."""
    if window == block.window:
        return block
    table = block.bias_table.t().reshape(1, -1, 2 * block.window[0] - 1, 2 * block.window[1] - 1)
    table = F.interpolate(table.float(), (2 * window[0] - 1, 2 * window[1] - 1), mode="bilinear")
    shift = window[0] // 2 if block.shift[0] else 0, window[1] // 2 if block.shift[1] else 0
    return replace(block, bias_table=table[0].flatten(1).t(), window=window, shift=shift)
