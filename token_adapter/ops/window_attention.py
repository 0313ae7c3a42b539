"""Attention within Swin's windows, on a flat table of tokens."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.ops.windows import Size, Windows, relative_position_index
from token_adapter.reduction.rows import take_rows


def position_bias(table: Tensor, window: Size) -> Tensor:
    """Expand a table ((2 wh - 1) * (2 ww - 1), heads) to (heads, S, S)."""
    index = relative_position_index(window, table.device)
    return table.t().contiguous().index_select(1, index.flatten()).view(-1, *index.shape)


def window_attention(
    qkv: Tensor, padding: Tensor | None, windows: Windows, bias: Tensor, scale: float | None
) -> Tensor:
    """Map `qkv` (B, T, 3 C) to (B, T, C), with a position `bias` (heads, S, S).

    A padding token is zero after the first norm, so its q, k and v are the projection's bias,
    `padding` (3 C,).
    """
    batch, tokens, width = qkv.shape
    heads, slots, _ = bias.shape
    if not windows.in_order:
        if windows.source.numel() > tokens:
            row = qkv.new_zeros(width) if padding is None else padding.to(qkv.dtype)
            qkv = torch.cat([qkv, row.expand(batch, 1, width)], dim=1)
        qkv = take_rows(qkv, windows.source.flatten())

    outputs = []
    pieces = qkv.split([run.windows * slots for run in windows.runs], dim=1)
    for run, piece in zip(windows.runs, pieces, strict=True):
        q, k, v = piece.reshape(batch * run.windows, slots, 3, heads, -1).permute(2, 0, 3, 1, 4)
        mask = (bias if run.mask is None else bias + run.mask).to(qkv.dtype)
        attended = F.scaled_dot_product_attention(q, k, v, mask[None], scale=scale)
        outputs.append(attended.transpose(1, 2).reshape(batch, run.windows * slots, -1))
    result = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
    return result if windows.in_order else take_rows(result, windows.slot)
