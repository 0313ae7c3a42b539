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

MOST_QUERIES = 256  # the queries whose attention calibration follows


@dataclass(frozen=True, kw_only=True)
class VitView(View):
    heads: int
    rotary: Tensor | None = None  # (1, N, 2 D): the cosines and sines that rotate queries and keys

    def on_grid(
        self, tokens: Tensor, size: Size, window: Size | None = None, cells: Tensor | None = None
    ) -> Tensor:
        return self.attend_among(tokens, self._rotary_of(cells))

    def on_groups(self, tokens: Tensor, size: Size, groups: Groups) -> Tensor:
        prefix_length = int(tokens.shape[1]) - int(groups.sizes.shape[1])
        log_sizes, rotary = F.pad(groups.sizes[..., 0].log(), (prefix_length, 0)), None
        if self.rotary is not None:
            rotary = groups.mean(self.rotary.expand(tokens.shape[0], -1, -1))
        return self.attend_among(tokens, rotary, log_sizes)

    def on_chosen(
        self, tokens: Tensor, size: Size, cells: Tensor, others: Sequence[Tensor]
    ) -> Tensor:
        qkv = self.before_attention(tokens)
        width, count = int(qkv.shape[2]) // 3, int(cells.shape[1])
        chosen = count - sum(int(other.shape[1]) for other in others)
        table = torch.cat([qkv[..., width:], *[other.to(qkv.dtype) for other in others]], dim=1)
        (q,), (k, v) = by_head(qkv[..., :width], 1, self.heads), by_head(table, 2, self.heads)
        q = _with_rotary(q, self._rotary_of(cells[:, :chosen]))
        k = _with_rotary(k, self._rotary_of(cells))
        return self.finish(tokens, attend(q, k, v, None, self.scale))

    def attention_paid(self, tokens: Tensor, shares: Tensor) -> Tensor:
        count = shares.shape[1]
        q, k, _ = by_head(self.before_attention(tokens).float(), 3, self.heads)
        q, k = _with_rotary(q, self.rotary)[:, :, -count:], _with_rotary(k, self.rotary)
        shares, queries = shares.topk(min(count, MOST_QUERIES), dim=1)
        q = q.gather(2, queries[:, None, :, None].expand(-1, self.heads, -1, q.shape[3]))
        weights = (q @ k.transpose(2, 3) * (self.scale or q.shape[3] ** -0.5)).softmax(dim=3)
        return (shares[:, None] @ weights.mean(dim=1))[:, 0, -count:]

    def attend_among(
        self, tokens: Tensor, rotary: Tensor | None = None, log_sizes: Tensor | None = None
    ) -> Tensor:
        """Run the block on (B, T, C). A token of size n is attended to like n equal tokens."""
        q, k, v = by_head(self.before_attention(tokens), 3, self.heads)
        q, k = _with_rotary(q, rotary), _with_rotary(k, rotary)
        return self.finish(tokens, attend(q, k, v, log_sizes, self.scale))

    def _rotary_of(self, cells: Tensor | None) -> Tensor | None:
        if self.rotary is None or cells is None:
            return self.rotary
        return take_rows(self.rotary.expand(cells.shape[0], -1, -1), cells)


def _with_rotary(vectors: Tensor, rotary: Tensor | None) -> Tensor:
    """Rotate the last M of (B, heads, T, D) by `rotary` (B, M, 2 D). Each half pairs the other."""
    if rotary is None:
        return vectors
    prefix_length = int(vectors.shape[2]) - int(rotary.shape[1])
    cos, sin = rotary[:, None].to(vectors.dtype).chunk(2, dim=3)
    grid = vectors[:, :, prefix_length:]
    first, second = grid.chunk(2, dim=3)
    grid = grid * cos + torch.cat([-second, first], dim=3) * sin
    return torch.cat([vectors[:, :, :prefix_length], grid], dim=2)
