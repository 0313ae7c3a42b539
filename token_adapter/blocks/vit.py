"""The one implementation of a plain ViT's block.

Tokens are (B, P + h * w, C): P prefix tokens, which are never reduced, and then the grid.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from token_adapter.blocks.view import View
from token_adapter.ops.global_attention import attend, by_head
from token_adapter.ops.rows import take_rows
from token_adapter.ops.windows import Size
from token_adapter.reduction.groups import Groups

MOST_ASKING = 256  # the queries whose attention calibration follows


@dataclass(frozen=True, kw_only=True)
class VitView(View):
    heads: int
    rotary: Tensor | None = None  # (1, N, 2 D): the cosines and sines that turn queries and keys

    def on_grid(
        self, tokens: Tensor, size: Size, window: Size | None = None, cells: Tensor | None = None
    ) -> Tensor:
        return self.among(tokens, self._turns(cells))

    def on_groups(self, tokens: Tensor, size: Size, groups: Groups) -> Tensor:
        prefixed = int(tokens.shape[1]) - int(groups.sizes.shape[1])
        log_sizes, turns = F.pad(groups.sizes[..., 0].log(), (prefixed, 0)), None
        if self.rotary is not None:
            turns = groups.mean(self.rotary.expand(tokens.shape[0], -1, -1))
        return self.among(tokens, turns, log_sizes)

    def on_chosen(
        self, tokens: Tensor, size: Size, cells: Tensor, others: Sequence[Tensor]
    ) -> Tensor:
        qkv = self.before_attention(tokens)
        width, count = int(qkv.shape[2]) // 3, int(cells.shape[1])
        chosen = count - sum(int(other.shape[1]) for other in others)
        table = torch.cat([qkv[..., width:], *[other.to(qkv.dtype) for other in others]], dim=1)
        (q,), (k, v) = by_head(qkv[..., :width], 1, self.heads), by_head(table, 2, self.heads)
        q, k = _turned(q, self._turns(cells[:, :chosen])), _turned(k, self._turns(cells))
        return self.finish(tokens, attend(q, k, v, None, self.scale))

    def attention_paid(self, tokens: Tensor, shares: Tensor) -> Tensor:
        count = shares.shape[1]
        q, k, _ = by_head(self.before_attention(tokens).float(), 3, self.heads)
        q, k = _turned(q, self.rotary)[:, :, -count:], _turned(k, self.rotary)
        shares, asking = shares.topk(min(count, MOST_ASKING), dim=1)
        q = q.gather(2, asking[:, None, :, None].expand(-1, self.heads, -1, q.shape[3]))
        weights = (q @ k.transpose(2, 3) * (self.scale or q.shape[3] ** -0.5)).softmax(dim=3)
        return (shares[:, None] @ weights.mean(dim=1))[:, 0, -count:]

    def among(
        self, tokens: Tensor, turns: Tensor | None, log_sizes: Tensor | None = None
    ) -> Tensor:
        """Run the block on `tokens` that attend to each other alone."""
        q, k, v = by_head(self.before_attention(tokens), 3, self.heads)
        attended = attend(_turned(q, turns), _turned(k, turns), v, log_sizes, self.scale)
        return self.finish(tokens, attended)

    def _turns(self, cells: Tensor | None) -> Tensor | None:
        if self.rotary is None or cells is None:
            return self.rotary
        return take_rows(self.rotary.expand(cells.shape[0], -1, -1), cells)


def run_block(tokens: Tensor, block: VitView, log_sizes: Tensor | None = None) -> Tensor:
    """Map (B, T, C) to the same shape. A token of size n is attended to like n equal tokens."""
    return block.among(tokens, block.rotary, log_sizes)


def _turned(vectors: Tensor, turns: Tensor | None) -> Tensor:
    """Rotate the last M of (B, heads, T, D) by `turns` (B, M, 2 D). Each half pairs the other."""
    if turns is None:
        return vectors
    prefixed = int(vectors.shape[2]) - int(turns.shape[1])
    cos, sin = turns[:, None].to(vectors.dtype).chunk(2, dim=3)
    grid = vectors[:, :, prefixed:]
    first, second = grid.chunk(2, dim=3)
    grid = grid * cos + torch.cat([-second, first], dim=3) * sin
    return torch.cat([vectors[:, :, :prefixed], grid], dim=2)
